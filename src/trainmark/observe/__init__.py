"""Observers of a run: they listen and never steer. Internal."""
