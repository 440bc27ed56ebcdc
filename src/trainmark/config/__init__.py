"""Resolves recipe, platform and options into one frozen plan. Internal; imports no torch."""
