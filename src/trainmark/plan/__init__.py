"""Turns a benchmark, a platform and options into one frozen Plan. Imports no torch."""
