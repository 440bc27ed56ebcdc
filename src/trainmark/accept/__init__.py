"""The acceptance test of a server or cluster."""
