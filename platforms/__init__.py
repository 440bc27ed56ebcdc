"""Named systems, one TOML file each, and the catalogue of GPUs. See README.md."""
