"""Holds an acceptance's figures against those of an earlier one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainmark.accept.checks.health import versions_of
from trainmark.accept.evidence import Node
from trainmark.accept.verdicts import (
    WHOLE_CLUSTER,
    Acceptance,
    Check,
    Figure,
    Finding,
    Status,
)
from trainmark.errors import abridge
from trainmark.plan.launcher import compress_hosts
from trainmark.records.likeness import work_among
from trainmark.records.statistics import (
    ComparisonProblem,
    PooledThroughput,
    compare_throughputs,
    unmatched,
)
from trainmark.wording import format_rate

BASELINE = "baseline"
_BY_VERDICT: dict[str, Status] = {"slower": "failed", "inconclusive": "inconclusive"}
#: These say how the work was done, and not what it was.
_WAYS_OF_RUNNING = ("batch", "precision", "transport")


def baseline_checks(
    earlier: Acceptance, figures: Sequence[Figure], nodes: dict[str, Node], tolerance: float
) -> Iterator[Check]:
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


def subjects_of(figures: Sequence[Figure], nodes: dict[str, Node]) -> list[PooledThroughput]:
    values: dict[str, set[str]] = defaultdict(set)
    for node in nodes.values():
        for name, value in {"device": node.kind[1], **versions_of(node)}.items():
            values[name].add(value)
    system = {name: ", ".join(sorted(found)) for name, found in values.items()}
    system["hosts"] = compress_hosts(nodes)
    return [_subject(figure, system) for figure in figures]


def _subject(figure: Figure, system: dict[str, str]) -> PooledThroughput:
    settings = {key: text for key, text in figure.settings.items() if key not in _WAYS_OF_RUNNING}
    return PooledThroughput(
        benchmark=figure.benchmark,
        size=figure.size,
        throughput=figure.rate,
        unit=figure.unit,
        repeats=figure.repeats,
        traits=system | figure.settings,
        work=work_among(figure.benchmark, settings),
    )
