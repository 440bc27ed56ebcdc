"""What `throughput` is asked to time. Imports no torch."""

from typing import NamedTuple

from trainmark.plan.plan import Plan


class Variant(NamedTuple):
    plan: Plan
    #: Use the largest batch that fits, instead of the plan's.
    finds_batch: bool


class Pace(NamedTuple):
    warmup_steps: int
    #: In each repeat.
    steps: int
    #: `None` goes on until a signal.
    repeats: int | None
    #: If set, each repeat has as many steps as take about this long, instead of `steps`.
    repeat_s: float | None = None
    #: If set, no repeat begins after this long.
    duration_s: float | None = None
