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


class KernelTimes(NamedTuple):
    """Summed over a step's calls."""

    eager_s: float = 0
    fused_s: float = 0


@dataclass
class KernelCheck:
    #: Why it was not tried.
    skip_reason: str = ""
    #: What it raised.
    failure: str = ""
    traceback: str = ""
    #: As a share of what is allowed, so above 1 is wrong.
    error: float = 0
    #: By shape.
    times: dict[str, KernelTimes] = field(default_factory=dict)
    #: Names the operators that compute the same thing, of which only one can be used.
    alternative_to: str = ""

    @property
    def is_right(self) -> bool:
        return not (self.skip_reason or self.failure or self.error > 1)

    @property
    def total(self) -> KernelTimes:
        return KernelTimes(*map(sum, zip(*self.times.values(), strict=True)))

    def add_times(self, shape: str, more: KernelTimes) -> None:
        before = self.times.get(shape, KernelTimes())
        self.times[shape] = KernelTimes(
            before.eager_s + more.eager_s, before.fused_s + more.fused_s
        )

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
        if self.skip_reason:
            return {"verdict": "not tried", "why": self.skip_reason}
        if self.failure:
            return {"verdict": "failed", "why": self.failure, "traceback": self.traceback}
        return {"verdict": "right", "error": self.error}

    def describe_times(self) -> list[dict[str, Any]]:
        return [
            {"shape": shape, "plain_s": times.eager_s, "tuned_s": times.fused_s}
            for shape, times in self.times.items()
        ]


def worst_of(by_rank: Sequence[KernelCheck]) -> KernelCheck:
    """Join the ranks' evidence: any rank's objection stands, and the slowest rank's times count."""
    times: dict[str, KernelTimes] = {}
    for check in by_rank:
        for shape, found in check.times.items():
            times[shape] = KernelTimes(*map(max, times.get(shape, found), found))
    return KernelCheck(
        skip_reason=next(filter(None, (check.skip_reason for check in by_rank)), ""),
        failure=next(filter(None, (check.failure for check in by_rank)), ""),
        traceback=next(filter(None, (check.traceback for check in by_rank)), ""),
        error=max(check.error for check in by_rank),
        times=times,
        alternative_to=by_rank[0].alternative_to,
    )
