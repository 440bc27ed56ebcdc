"""The loop and what it stands on. Internal: see docs/api.md for the public names."""
