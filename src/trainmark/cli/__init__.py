"""Argument handling and printing. Internal."""
