"""Checks that all that was asked for was measured, on the real models. Less is no pass."""

from collections.abc import Collection, Iterator, Sequence

from trainmark.accept.evidence import OTHER_MODEL
from trainmark.accept.verdicts import WHOLE_CLUSTER, Finding
from trainmark.records.acceptance import CheckResult, Figure

REAL_MODELS, SPEED = "real models", "speed"


def model_checks(
    rehearsal_because: Sequence[str], figures: Sequence[Figure], named: Collection[str]
) -> Iterator[CheckResult]:
    """`named` are the benchmarks that the user asked for, as opposed to the default ones."""
    if rehearsal_because:
        yield Finding("inconclusive", "; ".join(rehearsal_because)).on(REAL_MODELS, WHOLE_CLUSTER)
        return
    real = {figure.benchmark for figure in figures if OTHER_MODEL not in figure.settings}
    largest = {figure.benchmark: figure for figure in figures if figure.benchmark not in real}
    for benchmark, figure in largest.items():
        detail = f"it did not fit {figure.size}, so {figure.settings['model']} stood in"
        finding = Finding("inconclusive" if benchmark in named else "not checked", detail)
        yield finding.on(f"{benchmark} at full size", WHOLE_CLUSTER)


def speed_checks(
    comparisons: Sequence[CheckResult], figures: Sequence[Figure], wants_pairs: bool
) -> Iterator[CheckResult]:
    """`comparisons` are the checks against peers, promises and the baseline."""
    if not any(check.ratio for check in comparisons):
        why = "no rate had a peer, promise or baseline" if figures else "no rate was measured"
        yield Finding("inconclusive", f"it was not judged, since {why}").on(SPEED, WHOLE_CLUSTER)
    if wants_pairs and not any(figure.nodes > 1 for figure in figures):
        missing = Finding("inconclusive", "--each asks for them, but no two nodes ran together")
        yield missing.on("pairs of nodes", WHOLE_CLUSTER)
