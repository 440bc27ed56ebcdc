"""Finds a device that computes other numbers than its like."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from trainmark.accept.evidence import Evidence, Member
from trainmark.accept.verdicts import Finding
from trainmark.records.acceptance import CheckResult

# A benchmark's kernels may sum in any order on a GPU, and Mask R-CNN then samples other regions.
_LOSS_TOLERANCE_GPU, _LOSS_TOLERANCE_CPU = 0.05, 1e-3


def arithmetic_checks(evidence: Evidence) -> Iterator[CheckResult]:
    yield from _seeded_steps(evidence)
    for benchmark in evidence.works("gpu"):
        for member, finding in first_losses(evidence, benchmark).items():
            yield finding.on(f"{benchmark} loss", member)


def _seeded_steps(evidence: Evidence) -> Iterator[CheckResult]:
    """Bit for bit, which libraries promise only for one kind of device and one version."""
    groups: dict[object, dict[Member, list[str]]] = defaultdict(lambda: defaultdict(list))
    wrong = set()
    for host in evidence.like_hosts:
        for node in evidence.surveys[host]:
            for device in node.devices:
                member = Member((host,), device.index)
                kind = device.name, node.versions.get("torch"), node.versions.get("driver")
                groups[kind][member] += device.seeded_outcomes
                if not device.multiplies_correctly:
                    wrong.add(member)
    for group in groups.values():
        for member, finding in _compared(group).items():
            if member in wrong:
                finding = Finding("failed", "it multiplies whole numbers wrongly", "arithmetic")
            yield finding.on("arithmetic", member)


def _compared(outcomes: dict[Member, list[str]]) -> dict[Member, Finding]:
    steady = [own[0] for own in outcomes.values() if len(set(own)) == 1]
    if 2 * len(steady) < len(outcomes):
        unsteady = Finding("not checked", "the same steps do not repeat exactly on these devices")
        return dict.fromkeys(outcomes, unsteady)
    ((usual, votes),) = Counter(steady).most_common(1)
    if 2 * votes <= len(steady):
        return {
            member: Finding("inconclusive", f"it gives {own[0]}, and no outcome has a majority")
            for member, own in outcomes.items()
        }
    findings = {}
    for member, own in outcomes.items():
        if odd := [outcome for outcome in own if outcome != usual]:
            detail = f"in {len(odd)} of {len(own)} tries it gave {odd[0]}, and others give {usual}"
            findings[member] = Finding("failed", detail, "arithmetic")
        else:
            findings[member] = Finding("passed", usual)
    return findings


def first_losses(evidence: Evidence, benchmark: str) -> dict[Member, Finding]:
    """Of one seeded step. A device that has differed only once is `inconclusive`."""
    losses = {
        member: found
        for member, own in evidence.by_member("gpu", benchmark).items()
        if (found := [each.first_loss for each in own if each.first_loss is not None])
    }
    node = evidence.usual_node
    if len(losses) < 2 or node is None:
        return {}
    usual = statistics.median_low(own[0] for own in losses.values())
    allowed = abs(usual) * (_LOSS_TOLERANCE_CPU if node.is_cpu else _LOSS_TOLERANCE_GPU)
    findings = {}
    for member, own in losses.items():
        odd = [loss for loss in own if abs(loss - usual) > allowed]
        if not odd:
            findings[member] = Finding("passed", f"{own[0]:.6g}")
            continue
        is_certain = len(odd) > 1 and len(losses) > 2
        detail = f"{odd[0]:.6g} in {len(odd)} of {len(own)} tries, where others give {usual:.6g}"
        findings[member] = Finding("failed" if is_certain else "inconclusive", detail, "arithmetic")
    return findings
