"""Starts ranks, brings them together, and sees that they end together."""
