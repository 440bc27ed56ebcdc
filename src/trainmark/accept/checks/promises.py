"""Holds the measured figures against a vendor's promises."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from trainmark.accept.evidence import ALL_REDUCE, FULL_MESSAGE_BYTES, OTHER_MODEL
from trainmark.accept.verdicts import WHOLE_CLUSTER, Finding
from trainmark.errors import InputError, abridge, suggest
from trainmark.files import read_toml
from trainmark.plan.frozen import Record
from trainmark.records.acceptance import Acceptance, CheckResult, Figure, Node, Status, subjects_of
from trainmark.records.statistics import (
    ComparisonProblem,
    compare_throughputs,
    relative_error,
    unmatched,
)
from trainmark.wording import format_rate

BASELINE = "baseline"
_BY_VERDICT: dict[str, Status] = {"slower": "failed", "inconclusive": "inconclusive"}


def baseline_checks(
    earlier: Acceptance, figures: Sequence[Figure], nodes: dict[str, Node], tolerance: float
) -> Iterator[CheckResult]:
    old, new = subjects_of(earlier.figures, earlier.nodes), subjects_of(figures, nodes)
    rows = compare_throughputs(old, new, tolerance)
    if not rows:
        nothing = Finding("inconclusive", "it has no work in common at the same size")
        yield nothing.on(BASELINE, WHOLE_CLUSTER)
    # A faulty member leaves the median figures as they are, but a crash or a missed promise not.
    failures = (check for check in earlier.checks if check.status == "failed")
    if failed := [check.name for check in failures if not check.hosts]:
        unfit = Finding("inconclusive", f"it failed itself, at {abridge(dict.fromkeys(failed))}")
        yield unfit.on(BASELINE, WHOLE_CLUSTER)
    for row in rows:
        detail = f"earlier {format_rate(row.old)}, now {format_rate(row.new)} {row.unit}"
        if row.changed:
            detail += f"; changed: {'; '.join(row.changed)}"
        finding = Finding(_BY_VERDICT.get(row.verdict, "passed"), detail)
        name = f"{BASELINE}: {row.benchmark} on {row.size}"
        yield finding.on(name, WHOLE_CLUSTER, value=row.new, unit=row.unit, ratio=row.ratio)
    for problem in unmatched(old, new):
        name = f"{BASELINE}: {problem.benchmark} on {problem.size}"
        yield _without_match(problem).on(name, WHOLE_CLUSTER)


def _without_match(problem: ComparisonProblem) -> Finding:
    findings = {
        "new": Finding("inconclusive", "missing: the baseline has it, but it was not measured now"),
        "old": Finding("not checked", "the baseline does not have it"),
        "both": Finding("inconclusive", f"different work: {problem.detail}"),
    }
    return findings[problem.side]


PROMISE = "promise"
_Positive = Annotated[float, Field(gt=0, strict=True)]


class _Top(Record):
    tolerance: Annotated[float, Field(gt=0, lt=1, strict=True)] | None = None


class _OfBenchmark(Record):
    samples_per_s_per_device: _Positive | None = None
    scaling_efficiency: Annotated[float, Field(gt=0, le=1, strict=True)] | None = None


class _OfAllReduce(Record):
    bus_gb_per_s: _Positive | None = None


@dataclass(frozen=True)
class Expectations:
    tolerance: float | None = None
    #: By benchmark, then by key.
    promised: dict[str, dict[str, float]] = field(default_factory=dict)


class Extent(NamedTuple):
    nodes: int
    #: On each node.
    devices: int


def read_expectations(path: Path, benchmarks: Collection[str]) -> Expectations:
    values: dict[str, Any] = read_toml(path)
    promised, known = {}, [*benchmarks, ALL_REDUCE]
    top = _Top.parse({"tolerance": values.pop("tolerance", None)}, path)
    for name, table in values.items():
        if not isinstance(table, dict):
            raise InputError(
                f"{path}: {name} is not a table. Only tolerance stands alone; write each promise "
                "under the name of its benchmark, such as [bert]."
            )
        if name not in known:
            raise InputError(f"{path}: [{name}] is not a benchmark. {suggest(name, known)}")
        kind = _OfAllReduce if name == ALL_REDUCE else _OfBenchmark
        promised[name] = kind.parse(table, f"{path}, [{name}]").model_dump(exclude_none=True)
        if not promised[name]:
            raise InputError(
                f"{path}: [{name}] promises nothing. Add {' or '.join(kind.model_fields)}."
            )
    if not (promised or top.tolerance):
        raise InputError(f"{path} is empty, so nothing would be held to it. Write the promises in.")
    return Expectations(top.tolerance, promised)


def promise_checks(
    expected: Expectations,
    figures: Sequence[Figure],
    tolerance: float,
    whole: Extent,
    is_rehearsal: bool,
) -> Iterator[CheckResult]:
    for benchmark, table in expected.promised.items():
        sizes = [figure for figure in figures if figure.benchmark == benchmark]
        for key, promised in table.items():
            name = f"{PROMISE}: {benchmark}.{key}"
            wanted = whole._replace(nodes=1) if key == "samples_per_s_per_device" else whole
            reached = [figure for figure in sizes if figure.nodes <= wanted.nodes]
            if not reached or (measured := _measured(key, reached[-1])) is None:
                missing = Finding("inconclusive", f"{promised:g} was promised, but not measured")
                yield missing.on(name, WHOLE_CLUSTER)
                continue
            figure = reached[-1]
            detail = f"promised {promised:g}, measured {format_rate(measured)} on {figure.size}"
            if model := figure.settings.get("model"):
                detail += f", with {model}"
            if shortfalls := _shortfalls(figure, wanted, is_rehearsal):
                # It gets no ratio, since a share of the promise would be read as a result.
                unjudged = f"{detail}; not judged, since {' and '.join(shortfalls)}"
                yield Finding("inconclusive", unjudged).on(name, WHOLE_CLUSTER)
                continue
            ratio = measured / promised
            finding = Finding(_status(ratio, figure, tolerance), detail)
            yield finding.on(name, WHOLE_CLUSTER, value=measured, ratio=ratio)


def _measured(key: str, figure: Figure) -> float | None:
    values = {
        "samples_per_s_per_device": figure.rate / figure.device_count,
        "scaling_efficiency": figure.scaling_efficiency,
        "bus_gb_per_s": figure.rate,
    }
    return values[key]


def _shortfalls(figure: Figure, wanted: Extent, is_rehearsal: bool) -> list[str]:
    """How the measurement falls short of what a promise is about."""
    message_bytes = max(figure.bandwidths, default=FULL_MESSAGE_BYTES)
    is_smaller = figure.device_count < wanted.nodes * wanted.devices
    reasons = {
        "this is a rehearsal": is_rehearsal,
        "that is not the benchmark's model": OTHER_MODEL in figure.settings,
        f"the promise is for {wanted.nodes} x {wanted.devices} devices": is_smaller,
        "the messages were smaller than 1 GiB": message_bytes < FULL_MESSAGE_BYTES,
    }
    return [reason for reason, applies in reasons.items() if applies]


def _status(ratio: float, figure: Figure, tolerance: float) -> Status:
    if ratio >= 1 - tolerance:
        return "passed"
    is_sure = ratio * (1 + 3 * relative_error(figure.repeats)) < 1
    return "failed" if is_sure else "inconclusive"
