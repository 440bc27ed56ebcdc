"""Chooses among eager, compiled and fused implementations before the clock starts."""
