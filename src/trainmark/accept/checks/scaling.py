"""The median member's rate at each size, and what growing costs."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from trainmark.accept.evidence import ALL_REDUCE, Evidence, Measurement
from trainmark.accept.verdicts import WHOLE_CLUSTER, Finding
from trainmark.records.acceptance import CheckResult, Figure, Level
from trainmark.wording import counted, format_rate

_LEVELS: tuple[Level, ...] = ("gpu", "node", "pair", "sweep")


def figures_of(evidence: Evidence) -> list[Figure]:
    """For each kind of work, from the smallest size to the largest."""
    by_work: dict[str, dict[int, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for own in evidence.measurements:
        if own.level in _LEVELS and not own.failure:
            by_work[own.work][own.device_count].append(own)
    figures = []
    for work, sizes in by_work.items():
        plain = [_figure(sizes[count]) for count in sorted(sizes)]
        figures += plain if work == ALL_REDUCE else [_with_ratios(own, plain) for own in plain]
    return figures


def _figure(measurements: list[Measurement]) -> Figure:
    repeats: dict[tuple[int, int], list[float]] = defaultdict(list)
    for own in measurements:
        for number, rate in enumerate(own.rates):
            repeats[own.attempt, number].append(rate)
    medians, first = [*map(statistics.median_high, repeats.values())], measurements[0]
    return Figure(
        level=first.level,
        benchmark=first.work,
        nodes=len(first.hosts),
        device_count=first.device_count,
        rate=statistics.median(medians),
        unit=first.unit,
        repeats=tuple(medians),
        settings=first.settings | ({"transport": first.transport} if first.transport else {}),
        bandwidths={
            size: statistics.median_high(own.bandwidths[size] for own in measurements)
            for size in first.bandwidths
        },
    )


def _with_ratios(figure: Figure, sizes: list[Figure]) -> Figure:
    def share_of(base: Figure | None) -> float | None:
        if base is None or base is figure or base.settings["model"] != figure.settings["model"]:
            return None
        return (figure.rate / figure.device_count) / (base.rate / base.device_count)

    alone = next((own for own in sizes if own.device_count == 1), None)
    node = next((own for own in reversed(sizes) if own.nodes == 1), None)
    kept = share_of(alone)
    return figure.replace(
        scaling_efficiency=kept if figure.nodes == 1 else share_of(node),
        communication_share=None if kept is None else max(0, 1 - kept),
    )


def sweep_checks(evidence: Evidence) -> Iterator[CheckResult]:
    """A size has no peers, so only a promise can call it slow."""
    for work in evidence.works("sweep"):
        for member, (*_, last) in evidence.by_member("sweep", work).items():
            name = (
                f"{work.replace(ALL_REDUCE, 'all-reduce')} on {counted(len(member.hosts), 'node')}"
            )
            if last.failure:
                yield Finding("failed", last.failure).on(name, WHOLE_CLUSTER)
            else:
                ran = Finding("passed", f"it ran, at {format_rate(last.rate)} {last.unit}")
                yield ran.on(name, WHOLE_CLUSTER, value=last.rate, unit=last.unit)
    networks = {own.transport: own for own in evidence.measurements if own.transport_fault}
    for own in networks.values():
        yield Finding("failed", own.transport_fault).on("transport", WHOLE_CLUSTER)
