"""Turns an acceptance's evidence into checks. Imports no torch."""
