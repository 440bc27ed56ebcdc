"""Run folders and what is read from them. Internal; imports no torch."""
