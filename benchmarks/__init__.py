"""One folder for each benchmark. Internal: see docs/api.md for the public names."""
