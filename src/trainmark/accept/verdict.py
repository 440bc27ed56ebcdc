"""From the evidence to a verdict, and the names of the suspects."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.accept.checks.arithmetic import arithmetic_checks
from trainmark.accept.checks.burn_in import lowest_curve, soak_checks
from trainmark.accept.checks.coverage import model_checks, speed_checks
from trainmark.accept.checks.health import health_checks
from trainmark.accept.checks.promises import Expectations, Extent, baseline_checks, promise_checks
from trainmark.accept.checks.scaling import figures_of, sweep_checks
from trainmark.accept.checks.stragglers import Race
from trainmark.accept.evidence import Evidence
from trainmark.plan.launcher import compress_hosts
from trainmark.records.acceptance import (
    Acceptance,
    CheckResult,
    Level,
    Node,
    Suspect,
    rehearsal_reasons,
)

PEER_LEVELS: tuple[Level, ...] = ("gpu", "node", "pair")
_TOLERANCE, _LOOSE_TOLERANCE = 0.05, 0.15


@dataclass(frozen=True)
class Terms:
    """What the cluster is held to."""

    expected: Expectations = field(default_factory=Expectations)
    baseline: Acceptance | None = None
    quick: bool = False
    #: The keys of the recipes that the user changed.
    changed_keys: tuple[str, ...] = ()
    #: What the user asked for by name. A default may leave out what the cluster cannot do.
    named_benchmarks: tuple[str, ...] = ()
    wants_pairs: bool = False

    def tolerance(self, evidence: Evidence) -> float:
        """CPUs also serve the operating system, and they set the pace of a GPU's quick models."""
        node = evidence.usual_node
        is_noisy = self.quick or (node is not None and node.is_cpu)
        return self.expected.tolerance or (_LOOSE_TOLERANCE if is_noisy else _TOLERANCE)


def judge(evidence: Evidence, terms: Terms, command: Sequence[str] = ()) -> Acceptance:
    tolerance, figures = terms.tolerance(evidence), figures_of(evidence)
    rehearsal_because = rehearsal_reasons(terms.quick, terms.changed_keys, evidence.nodes)
    node = evidence.usual_node
    whole = Extent(len(evidence.hosts), len(node.devices) if node else 0)
    of_terms = [*promise_checks(terms.expected, figures, tolerance, whole, bool(rehearsal_because))]
    if terms.baseline:
        of_terms += baseline_checks(terms.baseline, figures, evidence.nodes, tolerance)
    of_peers = [
        check
        for level in PEER_LEVELS
        for work in evidence.works(level)
        for check in Race(evidence, level, work, tolerance).checks()
    ]
    checks = [
        *model_checks(rehearsal_because, figures, terms.named_benchmarks),
        *speed_checks([*of_terms, *of_peers], figures, terms.wants_pairs),
        *of_terms,
        *health_checks(evidence),
        *arithmetic_checks(evidence),
        *of_peers,
        *sweep_checks(evidence),
        *soak_checks(evidence, tolerance),
    ]

    statuses, suspects = {check.status for check in checks}, _suspects(checks, evidence.nodes)
    is_unsure = "inconclusive" in statuses
    return Acceptance(
        verdict="fail" if "failed" in statuses else "inconclusive" if is_unsure else "pass",
        rehearsal_because=rehearsal_because,
        ended_ms=max(own.ended_ms for own in evidence.measurements),
        tolerance=tolerance,
        suspects=tuple(suspects),
        exclude=compress_hosts(own.host for own in suspects),
        figures=tuple(figures),
        checks=tuple(checks),
        hosts=tuple(evidence.hosts),
        nodes=evidence.nodes,
        soak=tuple(lowest_curve(evidence)),
        command=tuple(command),
    )


def _suspects(checks: list[CheckResult], nodes: dict[str, Node]) -> list[Suspect]:
    failures: dict[tuple[str, int | None], list[CheckResult]] = defaultdict(list)
    for check in checks:
        for host in check.hosts if check.cause else ():
            failures[host, check.device].append(check)
    # A node is slow for as long as one of its devices is, which needs no second entry.
    with_slow_device = {
        host
        for (host, index), own in failures.items()
        if index is not None and any(each.ratio for each in own)
    }
    suspects = []
    for (host, index), own in failures.items():
        if index is None and host in with_slow_device and all(each.ratio for each in own):
            continue
        device = None if index is None else nodes[host].devices[index]
        ratios = [each.ratio for each in own if each.ratio is not None]
        # Health comes first among the checks, and a bad reading explains a low rate.
        assert own[0].cause is not None
        suspects.append(
            Suspect(
                host=host,
                device=index,
                ratio=min(ratios, default=None),
                serial=device.serial if device else None,
                pci_address=device.pci_address if device else None,
                cause=own[0].cause,
                why=f"{own[0].name}: {own[0].detail}",
            )
        )
    return sorted(suspects, key=lambda own: own.ratio or 0)
