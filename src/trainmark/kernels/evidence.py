"""What the check found out about one piece of tuned code."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import format_exception
from typing import Any, NamedTuple

import torch

from trainmark.errors import RunError

#: The shape of an operator that is chosen for all its shapes at once.
ANY_SHAPE = ""
OUT_OF_TIME = "the time for the check had run out"
_TRACEBACK_LINES = 100


class Times(NamedTuple):
    """Summed over a step's calls."""

    plain_s: float = 0
    tuned_s: float = 0


@dataclass
class Evidence:
    #: Why it was not tried.
    obstacle: str = ""
    #: What it raised.
    failure: str = ""
    traceback: str = ""
    #: As a share of what is allowed, so above 1 is wrong.
    error: float = 0
    #: By shape.
    times: dict[str, Times] = field(default_factory=dict)
    #: Names the operators that compute the same thing, of which only one can be used.
    rivalry: str = ""

    @property
    def is_right(self) -> bool:
        return not (self.obstacle or self.failure or self.error > 1)

    @property
    def total(self) -> Times:
        return Times(*map(sum, zip(*self.times.values(), strict=True)))

    def add_times(self, shape: str, more: Times) -> None:
        before = self.times.get(shape, Times())
        self.times[shape] = Times(before.plain_s + more.plain_s, before.tuned_s + more.tuned_s)

    def note_failure(self, name: str, error: Exception, device: torch.device) -> None:
        """Keep what the code `name` raised, or end the run if that has disabled the GPU.

        After a fault such as an illegal address, a process cannot use its GPU again.
        """
        lines = str(error).strip().splitlines() or [""]
        # Cut between words and lines, since part of a secret could not be recognised and masked.
        self.failure = f"{type(error).__name__}: {textwrap.shorten(lines[0], 200)}"
        whole = "".join(format_exception(error)).splitlines(keepends=True)
        self.traceback = "".join(whole[-_TRACEBACK_LINES:])
        try:
            torch.get_device_module(device).synchronize(device)
        except RuntimeError:
            raise RunError(
                f"The GPU failed while the tuned {name} was checked, with {self.failure}. "
                "Run again with --kernels plain; if that fails too, suspect the device."
            ) from error

    def describe(self) -> dict[str, Any]:
        if self.error > 1:
            return {"verdict": "wrong", "error": self.error}
        if self.obstacle:
            return {"verdict": "not tried", "why": self.obstacle}
        if self.failure:
            return {"verdict": "failed", "why": self.failure, "traceback": self.traceback}
        return {"verdict": "right", "error": self.error}

    def describe_times(self) -> list[dict[str, Any]]:
        return [{"shape": shape, **times._asdict()} for shape, times in self.times.items()]


def worst_of(by_rank: Sequence[Evidence]) -> Evidence:
    """Join the ranks' evidence: any rank's objection stands, and the slowest rank's times count."""
    times: dict[str, Times] = {}
    for evidence in by_rank:
        for shape, found in evidence.times.items():
            times[shape] = Times(*map(max, times.get(shape, found), found))
    return Evidence(
        obstacle=next(filter(None, (evidence.obstacle for evidence in by_rank)), ""),
        failure=next(filter(None, (evidence.failure for evidence in by_rank)), ""),
        traceback=next(filter(None, (evidence.traceback for evidence in by_rank)), ""),
        error=max(evidence.error for evidence in by_rank),
        times=times,
        rivalry=by_rank[0].rivalry,
    )
