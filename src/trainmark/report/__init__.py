"""Scores, packages, compares and reports stored results. Imports no torch."""
