"""Reads the sets that others have published in MLPerf, which are shown beside ours as context."""

import csv
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from trainmark.plan.catalogue import PLATFORMS_FOLDER
from trainmark.plan.departures import DepartureCode
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import named_systems
from trainmark.plan.rulesets import round_of
from trainmark.wording import counted, format_value

SETS_FILE = "gpus/sets.csv"
CITATION = (
    "These are MLPerf® Training results of the closed division, each of the version named. They "
    "were recomputed from the submitters' logs at github.com/mlcommons, retrieved on 2026-12-31, "
    "which carry no result IDs. Your own result is not verified by MLCommons Association. The "
    "MLPerf name and logo are trademarks of MLCommons Association."
)


class PublishedSet(NamedTuple):
    """One result of MLPerf's closed division: a row of `platforms/gpus/sets.csv`."""

    #: MLPerf's name.
    benchmark: str
    #: The name of a kind in the catalogue.
    gpu: str
    gpus: int
    nodes: int
    #: The score, which is scaled up if the runs converged sooner than the reference.
    minutes: float
    #: The first that it was submitted to.
    round: str
    submitter: str
    system: str
    #: The lowest of its matmuls, or empty if the submission does not say.
    precision: str = ""
    #: In sequences, also where several were packed into a row.
    global_batch: int | None = None
    #: To the target. This and the next two are means of the runs that count, and are not scaled.
    samples: int | None = None
    #: In total, while training. It includes the evaluations if the logs do not time them.
    samples_per_s: float | None = None
    #: For which training stood still, or `None` if the logs do not time their evaluations.
    evaluation_minutes: float | None = None
    #: How its work differs from that of our benchmark, in words.
    differs: str = ""

    @property
    def source(self) -> str:
        return f"{self.submitter}'s {self.system} in round {self.round}"


class PublishedRange(NamedTuple):
    """All published sets of one benchmark on one kind and number of GPUs, the fastest first."""

    gpu: str
    gpus: int
    sets: tuple[PublishedSet, ...]

    @property
    def like_sets(self) -> tuple[PublishedSet, ...]:
        """The sets that did the work of our benchmark."""
        return tuple(each for each in self.sets if not each.differs)

    @property
    def shown_sets(self) -> tuple[PublishedSet, ...]:
        """The sets that the figures describe. Other work counts only where there is no like set."""
        return self.like_sets or self.sets

    @property
    def minutes(self) -> tuple[float, float]:
        return self.shown_sets[0].minutes, self.shown_sets[-1].minutes

    @property
    def samples_per_s(self) -> tuple[float, float] | None:
        """The least and the greatest total throughput of the like sets whose logs give one."""
        known = [each.samples_per_s for each in self.like_sets if each.samples_per_s]
        return (min(known), max(known)) if known else None

    @property
    def median(self) -> PublishedSet:
        """The middle set, or the faster of the two in the middle."""
        return self.shown_sets[(len(self.shown_sets) - 1) // 2]

    @property
    def rounds(self) -> list[str]:
        return sorted({each.round for each in self.shown_sets}, key=round_of)

    @property
    def precisions(self) -> list[str]:
        return sorted({each.precision for each in self.shown_sets if each.precision})

    @property
    def differs(self) -> str:
        return " ".join(dict.fromkeys(each.differs for each in self.shown_sets)).strip()

    @property
    def hardware(self) -> str:
        return f"{self.gpus:,} x {self.gpu}"

    @property
    def description(self) -> str:
        """One line, such as `20.7 to 21.9 min: 3 sets of rounds 3.0 to 4.0, in fp16`."""
        rounds = "round" if len(self.rounds) == 1 else "rounds"
        line = (
            f"{_span(map(format_minutes, self.minutes))} min: "
            f"{counted(len(self.shown_sets), 'set')} of {rounds} {_span(self.rounds)}, "
            f"{self._describe_precisions()}"
        )
        return f"{line}. {self.differs}" if self.differs else line

    def _describe_precisions(self) -> str:
        if not self.precisions:
            return "precision not stated"
        is_whole = all(each.precision for each in self.shown_sets)
        return f"in {format_value(self.precisions)}{'' if is_whole else ' where stated'}"


def format_minutes(minutes: float) -> str:
    """Format a time to at least three digits."""
    return f"{minutes:,.0f}" if minutes >= 99.95 else f"{minutes:#.3g}"


def _span(ascending: Iterable[str]) -> str:
    first, *others = dict.fromkeys(ascending)
    return f"{first} to {others[-1]}" if others else first


@cache
def published_sets() -> tuple[PublishedSet, ...]:
    """Return every row of the table."""
    with (PLATFORMS_FOLDER / SETS_FILE).open(encoding="utf-8", newline="") as file:
        rows = [{key: text for key, text in row.items() if text} for row in csv.DictReader(file)]
    return TypeAdapter(tuple[PublishedSet, ...]).validate_python(rows)


def published_ranges(mlperf_name: str | None, gpu_name: str | None) -> list[PublishedRange]:
    """Return a range for each number of GPUs of exactly this kind, from the fewest GPUs up."""
    by_count: dict[int, list[PublishedSet]] = {}
    for each in sorted(published_sets(), key=lambda each: (each.gpus, each.minutes)):
        if (each.benchmark, each.gpu) == (mlperf_name, gpu_name):
            by_count.setdefault(each.gpus, []).append(each)
    return [PublishedRange(sets[0].gpu, gpus, tuple(sets)) for gpus, sets in by_count.items()]


def comparable_range(
    mlperf_name: str | None, gpu_name: str | None, gpus: int
) -> PublishedRange | None:
    """Return the range on exactly this kind and number of GPUs, if a set of it did our work."""
    ranges = published_ranges(mlperf_name, gpu_name)
    return next((found for found in ranges if found.gpus == gpus and found.like_sets), None)


def other_work(mlperf_name: str, ruleset: str) -> str:
    """Say how a round's work differs from ours, as MLPerf_Compatibility_Table.adoc has it."""
    is_early_bert = mlperf_name == "bert" and round_of(ruleset) < (1, 0)
    return "The target was 0.712, so this time is not comparable." if is_early_bert else ""


def does_published_work(plan: Plan) -> bool:
    """Return whether the recipe is MLPerf's. MLCommons allows no comparison with any other."""
    other_work = {
        DepartureCode.NOT_MLPERF,
        DepartureCode.QUICK_RECIPE,
        DepartureCode.CHANGED_RECIPE,
    }
    return other_work.isdisjoint(departure.code for departure in plan.departures)


def ranges_for(plan: Plan) -> list[PublishedRange]:
    """Return the ranges on a plan's kind of GPU, the nearest to its number of GPUs first."""
    gpu = plan.platform.gpu
    if gpu is None or not does_published_work(plan):
        return []
    ranges = published_ranges(plan.benchmark.manifest.mlperf_name, gpu.name)
    return nearest_first(ranges, plan.device_count)


def nearest_first(ranges: Iterable[PublishedRange], gpus: int) -> list[PublishedRange]:
    return sorted(ranges, key=lambda each: max(each.gpus / gpus, gpus / each.gpus))


def describe_sets(ranges: Iterable[PublishedRange]) -> list[dict[str, Any]]:
    """Return `published` of `plan --json`, in which a set also names a platform of its kind."""
    platforms = {system.gpu.name: system.name for system in named_systems() if system.gpu}
    sets = (each for found in ranges for each in found.sets)
    return [each._asdict() | {"platform": platforms.get(each.gpu)} for each in sets]
