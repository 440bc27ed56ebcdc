"""What `throughput` prints."""

import math

from trainmark.cli.command import table
from trainmark.measure.sweep import Sweep, SweepRow
from trainmark.records.measurement import FailedMeasurement, Measurement
from trainmark.wording import describe_kernels, describe_mfu, describe_tokens, format_throughput

_SWEEP_COLUMNS = (
    "devices",
    "precision",
    "batch",
    "total/s",
    "per device/s",
    "speed-up",
    "scaling efficiency",
    "published",
)


def describe_sweep(sweep: Sweep) -> str:
    """Describe one measurement in full, or several with a line for each."""
    first, *others = sweep.rows
    if others or not isinstance(first.measurement, Measurement):
        return table([_SWEEP_COLUMNS, *map(_sweep_line, sweep.rows)])
    published = [("published", line) for line in _published(first)]
    return table([*_details(first.measurement).items(), *published])


def _details(measured: Measurement) -> dict[str, str]:
    total = format_throughput(measured.samples_per_s)
    per_device = format_throughput(measured.samples_per_s_per_device)
    batch = _batch_per_device(measured)
    lines = {
        "measured": (
            f"{measured.model}, {measured.precision}, {measured.loader} input, "
            f"{measured.steps:,} steps"
        ),
        "devices": f"{measured.device_count} x {measured.device_name}, batch {batch} each",
        "throughput": f"{total} {measured.unit} total, {per_device} per device",
        "in tokens": describe_tokens(measured.tokens_per_s, measured.tokens_per_s_per_device),
        "step time": ", ".join(
            f"{name} {seconds * 1000:,.1f} ms" for name, seconds in measured.step_time_s if seconds
        ),
    }
    if measured.spread:
        lines["spread"] = f"{measured.spread:.1%} over {len(measured.repeat_ends_s)} repeats"
    if measured.slowdown is not None:
        lines["slowdown"] = f"{measured.slowdown:.1%} at worst"
    lines["throttled by"] = ", ".join(measured.throttled_by)
    lines["arithmetic"] = f"{measured.flops_per_s / 1e12:.3g} TFLOP/s total"
    if measured.share_of_peak:
        lines["MFU"] = describe_mfu(measured.share_of_peak, measured.precision)
    lines["kernels"] = describe_kernels(measured.kernels)
    lines["peak memory"] = f"{measured.peak_memory_gb:.1f} GiB per device"
    if measured.samples_per_joule:
        per_joule = format_throughput(measured.samples_per_joule)
        lines["energy"] = f"{per_joule} {measured.sample_unit} per joule"
    if measured.world_size > 1:
        lines["slowest rank"] = f"{measured.slowest_rank} on {measured.slowest_host}"
    return {label: text for label, text in lines.items() if text}


def _sweep_line(row: SweepRow) -> list[object]:
    measured = row.measurement
    size = [measured.device_count, measured.precision, _batch_per_device(measured)]
    if not (isinstance(measured, Measurement) and measured.is_timed):
        return [*size, measured.status, "", "", "", measured.message]
    return [
        *size,
        format_throughput(measured.samples_per_s),
        format_throughput(measured.samples_per_s_per_device),
        f"{row.speed_up:.2f}x",
        f"{row.scaling_efficiency:.0%}",
        "; ".join(_published(row)),
    ]


def _batch_per_device(measured: Measurement | FailedMeasurement) -> int:
    # Under DataParallel, one rank's batch is split over several devices.
    return math.ceil(measured.batch_size * measured.world_size / measured.device_count)


def _published(row: SweepRow) -> list[str]:
    return [
        f"{entry.samples_per_s:,} total on {entry.gpu} at batch {entry.batch_size} ({entry.source})"
        for entry in row.published or []
    ]
