"""Translates the flags of aime-team/pytorch-benchmarks into native commands, as `aime`."""

from trainmark.cli.aime.command import COMMANDS

__all__ = ["COMMANDS"]
