"""Sums the results of many jobs up in one figure for each work and size."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainmark.accept.jobs import OTHER_MODEL, OWN_MODEL, PEER_LEVELS, JobResult
from trainmark.accept.works import ALL_REDUCE, COMPONENT_NAMED
from trainmark.plan.own_model import LAYERS
from trainmark.records.acceptance import Figure
from trainmark.records.statistics import scaling_efficiency
from trainmark.wording import counted


def figures_of(results: Iterable[JobResult], kind: str) -> list[Figure]:
    """Return the median of each benchmark and component at each size, from the smallest size up."""
    by_name: dict[str, dict[int, list[JobResult]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.level in (*PEER_LEVELS, "sweep", "storage"):
            for name in result.timed:
                by_name[name][result.device_count].append(result)
    figures = []
    for name, by_size in by_name.items():
        sizes = [_median_figure(name, by_size[count], kind) for count in sorted(by_size)]
        if name not in COMPONENT_NAMED:
            sizes = [_with_efficiency(figure, sizes) for figure in sizes]
        figures += sizes
    return figures


def is_component(figure: Figure) -> bool:
    """Say whether a figure is stored under `components`. The all-reduce is with the benchmarks."""
    return figure.benchmark in COMPONENT_NAMED and figure.benchmark != ALL_REDUCE


def model_of(figure: Figure) -> str:
    """Name a figure's model, with the size of its input if the user chose that."""
    settings, model = figure.settings, figure.settings.get("model", "")
    if LAYERS in settings and OWN_MODEL in settings and OTHER_MODEL not in settings:
        model += f" cut to {counted(int(settings[LAYERS]), 'layer')}"
    for key, unit in (("max_length", "tokens"), ("image_size", "pixels")):
        if OWN_MODEL in settings and key in settings:
            return f"{model} at {settings[key]} {unit}"
    return model


def _median_figure(name: str, results: Sequence[JobResult], kind: str) -> Figure:
    """Take the median over the groups in each repeat, and then the median over the repeats."""
    by_attempt: dict[int, list[tuple[float, ...]]] = defaultdict(list)
    for result in results:
        by_attempt[result.attempt].append(result.timed[name])
    medians = tuple(
        statistics.median_high(of_groups)
        for groups in by_attempt.values()
        for of_groups in zip(*groups, strict=True)
    )
    first, rate = results[0], statistics.median(medians)
    figure = Figure(
        level=first.level,
        benchmark=name,
        kind=kind,
        nodes=len(first.hosts),
        device_count=first.device_count,
        rate=rate,
        unit=COMPONENT_NAMED[name].unit if name in COMPONENT_NAMED else first.unit,
        repeats=medians,
        settings=first.settings | ({"transport": first.transport} if first.transport else {}),
    )
    if name == first.work and first.all_reduce:
        return figure.replace(
            bandwidths=_bandwidths(results) | {max(first.all_reduce.by_size): rate}
        )
    return _with_yardsticks(figure, results)


def _bandwidths(results: Iterable[JobResult]) -> dict[int, float]:
    by_message: dict[int, list[float]] = defaultdict(list)
    for timing in filter(None, (result.all_reduce for result in results)):
        for size, bandwidth in timing.by_size.items():
            by_message[size].append(bandwidth)
    return {size: statistics.median_high(found) for size, found in by_message.items()}


def _with_yardsticks(figure: Figure, results: Sequence[JobResult]) -> Figure:
    if not results[0].measurement:
        return figure
    nearest = min(results, key=lambda result: abs(result.throughput - figure.rate))
    measured, minutes = nearest.measurement, nearest.yardsticks.forecast_minutes
    assert measured
    return figure.replace(
        tokens_per_sample=measured.tokens_per_s and measured.tokens_per_s / measured.samples_per_s,
        # A forecast is for the samples over the wall time, which a hiccup lowers.
        forecast_minutes=minutes and minutes * measured.samples_per_s / figure.rate,
        expected_rate=nearest.yardsticks.expected_rate,
    )


def _with_efficiency(figure: Figure, sizes: Sequence[Figure]) -> Figure:
    def against(base: Figure | None) -> float | None:
        if base is None or base is figure or base.settings["model"] != figure.settings["model"]:
            return None
        return scaling_efficiency(figure.rate / base.rate, figure.device_count, base.device_count)

    one_device = next((size for size in sizes if size.device_count == 1), None)
    one_node = next((size for size in reversed(sizes) if size.nodes == 1), None)
    against_device = against(one_device)
    return figure.replace(
        scaling_efficiency=against_device if figure.nodes == 1 else against(one_node),
        communication_share=None if against_device is None else max(0, 1 - against_device),
    )
