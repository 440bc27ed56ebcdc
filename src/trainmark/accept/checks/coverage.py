"""Checks that all that was asked for was measured, on the real models. Less is no pass."""

from collections.abc import Iterator

from trainmark.accept.checks.promises import check_baseline, check_promises
from trainmark.accept.checks.stragglers import check_stragglers
from trainmark.accept.evidence import OTHER_MODEL, ClusterEvidence, Judgement, name_of_work
from trainmark.records.acceptance import CheckResult
from trainmark.wording import counted, format_throughput

REAL_MODELS = "real models"
#: The checks that hold a throughput against something.
_COMPARISONS = (check_promises, check_baseline, check_stragglers)


def check_real_models(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Find a rehearsal, and each benchmark that ran only with a smaller model."""
    if reasons := evidence.rehearsal_because:
        yield Judgement("inconclusive", "; ".join(reasons)).as_result(REAL_MODELS)
        return
    figures = evidence.figures
    real = {figure.benchmark for figure in figures if OTHER_MODEL not in figure.settings}
    largest = {figure.benchmark: figure for figure in figures if figure.benchmark not in real}
    for benchmark, figure in largest.items():
        detail = f"it did not fit {figure.size}, so {figure.settings['model']} stood in"
        was_named = benchmark in evidence.terms.named_benchmarks
        judgement = Judgement("inconclusive" if was_named else "not checked", detail)
        yield judgement.as_result(f"{benchmark} at full size")


def check_speed_was_judged(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require that at least one throughput had something to be held against."""
    if any(result.ratio for check in _COMPARISONS for result in check(evidence)):
        return
    if evidence.figures:
        why = "no throughput had a peer, promise or baseline"
    else:
        why = "no throughput was measured"
    yield Judgement("inconclusive", f"it was not judged, since {why}").as_result("speed")


def check_pairs_ran(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require that two nodes worked together, if `--each` names pairs."""
    if evidence.terms.wants_pairs and not any(figure.nodes > 1 for figure in evidence.figures):
        missing = Judgement("inconclusive", "--each asks for them, but no two nodes ran together")
        yield missing.as_result("pairs of nodes")


def check_sweep_ran(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require that each size of the sweep ran. It has no peers that could call it slow."""
    for work in evidence.works_at("sweep"):
        for group, attempts in evidence.by_group("sweep", work).items():
            name = f"{name_of_work(work)} on {counted(len(group.hosts), 'node')}"
            last = attempts[-1]
            if last.failure:
                yield Judgement("failed", last.failure).as_result(name)
            else:
                ran = Judgement(
                    "passed", f"it ran, at {format_throughput(last.throughput)} {last.unit}"
                )
                yield ran.as_result(name, value=last.throughput, unit=last.unit)
