"""Holds an acceptance's figures against those of an earlier one."""

from collections.abc import Iterator, Sequence

from trainmark.accept.verdicts import WHOLE_CLUSTER, Finding
from trainmark.errors import abridge
from trainmark.records.acceptance import Acceptance, CheckResult, Figure, Node, Status, subjects_of
from trainmark.records.statistics import (
    ComparisonProblem,
    compare_throughputs,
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
