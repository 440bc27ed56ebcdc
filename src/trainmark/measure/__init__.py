"""Measurements outside a run: throughput, diagnose, doctor and selftest."""
