"""Hardware descriptions, one TOML file each."""
