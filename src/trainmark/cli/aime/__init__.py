"""`trainmark aime`: the flags of aime-team/pytorch-benchmarks, translated to native commands."""

from trainmark.cli.aime.command import COMMANDS

__all__ = ["COMMANDS"]
