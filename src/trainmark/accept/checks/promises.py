"""Holds the measured figures against a vendor's promises, and against an earlier acceptance.

To add a kind of promise, give it an entry in `_PROMISE_KINDS`, and its key a field in the table
of the `--expect` file that may hold it.
"""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from trainmark.accept.evidence import (
    ALL_REDUCE,
    OTHER_MODEL,
    ClusterEvidence,
    Expectations,
    Judgement,
)
from trainmark.errors import InputError, abridge, suggest
from trainmark.files import read_toml
from trainmark.plan.frozen import Record
from trainmark.records.acceptance import CheckResult, Figure, Status, pooled_throughputs
from trainmark.records.statistics import (
    ComparisonProblem,
    compare_throughputs,
    relative_error,
    unmatched,
)
from trainmark.wording import format_throughput

#: How the names of the two checks' results begin.
PROMISE, BASELINE = "promise", "baseline"
#: The message for which an all-reduce's bandwidth is promised.
_FULL_MESSAGE_BYTES = 1 << 30
_STATUS_OF_CHANGE: dict[str, Status] = {"slower": "failed", "inconclusive": "inconclusive"}
_Positive = Annotated[float, Field(gt=0, strict=True)]


class _TopLevel(Record):
    tolerance: Annotated[float, Field(gt=0, lt=1, strict=True)] | None = None


class _BenchmarkTable(Record):
    samples_per_s_per_device: _Positive | None = None
    scaling_efficiency: Annotated[float, Field(gt=0, le=1, strict=True)] | None = None


class _AllReduceTable(Record):
    bus_gb_per_s: _Positive | None = None


#: The tables of the `--expect` file that are not a benchmark's.
_OTHER_TABLES: dict[str, type[Record]] = {ALL_REDUCE: _AllReduceTable}


class _PromiseKind(NamedTuple):
    #: Reads the promised quantity off a figure, or gives None if that does not have it.
    read: Callable[[Figure], float | None]
    #: Whether it is promised for all devices of one node, and not for the whole cluster.
    is_for_one_node: bool = False


_PROMISE_KINDS = {
    "samples_per_s_per_device": _PromiseKind(
        lambda figure: figure.rate_per_device, is_for_one_node=True
    ),
    "scaling_efficiency": _PromiseKind(lambda figure: figure.scaling_efficiency),
    "bus_gb_per_s": _PromiseKind(lambda figure: figure.rate),
}


def read_expectations(path: Path, benchmarks: Collection[str]) -> Expectations:
    """Read the `--expect` file, which may make promises for any of `benchmarks`."""
    values: dict[str, Any] = read_toml(path)
    tolerance = _TopLevel.parse({"tolerance": values.pop("tolerance", None)}, path).tolerance
    schemas = dict.fromkeys(benchmarks, _BenchmarkTable) | _OTHER_TABLES
    promised = {}
    for name, table in values.items():
        if not isinstance(table, dict):
            raise InputError(
                f"{path}: {name} is not a table. Only tolerance stands alone; write each promise "
                "under the name of its benchmark, such as [bert]."
            )
        if name not in schemas:
            raise InputError(f"{path}: [{name}] is not a benchmark. {suggest(name, schemas)}")
        schema = schemas[name]
        promised[name] = schema.parse(table, f"{path}, [{name}]").model_dump(exclude_none=True)
        if not promised[name]:
            raise InputError(
                f"{path}: [{name}] promises nothing. Add {' or '.join(schema.model_fields)}."
            )
    if not (promised or tolerance):
        raise InputError(f"{path} is empty, so nothing would be held to it. Write the promises in.")
    return Expectations(tolerance, promised)


def check_promises(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Judge each promise, but only on a measurement of just what was promised."""
    for work, table in evidence.terms.expected.promised.items():
        for key, promised in table.items():
            yield _check_promise(evidence, work, key, promised)


def _check_promise(evidence: ClusterEvidence, work: str, key: str, promised: float) -> CheckResult:
    name = f"{PROMISE}: {work}.{key}"
    kind = _PROMISE_KINDS[key]
    nodes = 1 if kind.is_for_one_node else len(evidence.hosts)
    sizes = [size for size in evidence.figures if size.benchmark == work and size.nodes <= nodes]
    measured = kind.read(sizes[-1]) if sizes else None
    if measured is None:
        missing = Judgement("inconclusive", f"{promised:g} was promised, but not measured")
        return missing.as_result(name)
    figure = sizes[-1]
    detail = f"promised {promised:g}, measured {format_throughput(measured)} on {figure.size}"
    if model := figure.settings.get("model"):
        detail += f", with {model}"
    if reasons := _reasons_not_to_judge(evidence, figure, nodes):
        # It gets no ratio, since a share of the promise would be read as a result.
        detail += f"; not judged, since {' and '.join(reasons)}"
        return Judgement("inconclusive", detail).as_result(name)
    ratio = measured / promised
    status = _status_of_promise(ratio, figure, evidence.tolerance)
    return Judgement(status, detail).as_result(name, value=measured, ratio=ratio)


def _reasons_not_to_judge(evidence: ClusterEvidence, figure: Figure, nodes: int) -> list[str]:
    """Say how a measurement falls short of what a promise for `nodes` nodes is about."""
    usual = evidence.usual_node
    devices = len(usual.devices) if usual else 0
    reasons = []
    if evidence.rehearsal_because:
        reasons.append("this is a rehearsal")
    if OTHER_MODEL in figure.settings:
        reasons.append("that is not the benchmark's model")
    if figure.device_count < nodes * devices:
        reasons.append(f"the promise is for {nodes} x {devices} devices")
    if figure.bandwidths and max(figure.bandwidths) < _FULL_MESSAGE_BYTES:
        reasons.append("the messages were smaller than 1 GiB")
    return reasons


def _status_of_promise(ratio: float, figure: Figure, tolerance: float) -> Status:
    if ratio >= 1 - tolerance:
        return "passed"
    is_sure = ratio * (1 + 3 * relative_error(figure.repeats)) < 1
    return "failed" if is_sure else "inconclusive"


def check_baseline(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Fail each figure that has fallen since the `--baseline`, as `compare` would judge it."""
    earlier = evidence.terms.baseline
    if earlier is None:
        return
    old = pooled_throughputs(earlier.figures, earlier.nodes)
    new = pooled_throughputs(evidence.figures, evidence.nodes)
    changes = compare_throughputs(old, new, evidence.tolerance)
    if not changes:
        nothing = Judgement("inconclusive", "it has no work in common at the same size")
        yield nothing.as_result(BASELINE)
    # A faulty node leaves the median figures as they are, but a crash or a missed promise not.
    failures = (check for check in earlier.checks if check.status == "failed")
    if failed := dict.fromkeys(check.name for check in failures if not check.hosts):
        unfit = Judgement("inconclusive", f"it failed itself, at {abridge(failed)}")
        yield unfit.as_result(BASELINE)
    for change in changes:
        before, now = format_throughput(change.old), format_throughput(change.new)
        detail = f"earlier {before}, now {now} {change.unit}"
        if change.changed:
            detail += f"; changed: {'; '.join(change.changed)}"
        judgement = Judgement(_STATUS_OF_CHANGE.get(change.verdict, "passed"), detail)
        name = f"{BASELINE}: {change.benchmark} on {change.size}"
        yield judgement.as_result(name, value=change.new, unit=change.unit, ratio=change.ratio)
    for problem in unmatched(old, new):
        name = f"{BASELINE}: {problem.benchmark} on {problem.size}"
        yield _judge_unmatched(problem).as_result(name)


def _judge_unmatched(problem: ComparisonProblem) -> Judgement:
    if problem.side == "old":
        return Judgement("not checked", "the baseline does not have it")
    if problem.side == "both":
        return Judgement("inconclusive", f"different work: {problem.detail}")
    return Judgement("inconclusive", "missing: the baseline has it, but it was not measured now")
