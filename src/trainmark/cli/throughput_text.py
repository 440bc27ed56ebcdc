"""What `throughput` prints."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from trainmark.cli.command import labelled_lines, line_width, table, wrapped
from trainmark.cli.outlook_text import describe_expectation, format_times
from trainmark.measure.sweep import Sweep, SweepRow
from trainmark.plan.own_model import ARCHITECTURE, LAYERS
from trainmark.plan.yardsticks.published import CITATION, PublishedRange
from trainmark.records.measurement import FailedMeasurement, Measurement
from trainmark.wording import (
    counted,
    describe_kernels,
    describe_mfu,
    describe_tokens,
    format_span,
    format_throughput,
    format_value,
)

#: A column's two lines of heading.
_Heading = tuple[str, str]
_NAME_COLUMNS = [("", "benchmark"), ("devices", "x batch")]
_MEASURED_COLUMNS = [("total", "samples/s"), ("", "MFU"), ("peak", "GiB"), ("joules", "/sample")]
_OUTLOOK_COLUMNS = [("forecast", "time"), ("expected", "time"), ("", "verdict")]
_SCALING_COLUMNS = (
    "benchmark",
    "devices x batch",
    "per device/s",
    "speed-up",
    "scaling efficiency",
)
_CAUSES = {"does_not_fit": "does not fit", "unsupported": "not supported", "error": "failed"}
_UNKNOWN = "-"


def describe_sweep(sweep: Sweep) -> str:
    """Describe one measurement in full, or several with a row for each."""
    first, *others = sweep.rows
    if not others and isinstance(measured := first.measurement, Measurement):
        published = [("published", line) for line in _published(first)]
        if first.mlperf:
            published += [("MLPerf", _describe_mlperf(first.mlperf)), ("", CITATION)]
        return labelled_lines([*_details(measured).items(), *published])
    notes = "\n".join(map(wrapped, _notes(sweep)))
    parts = [*_main_tables(sweep), _scaling_table(sweep), notes, _others_figures(sweep)]
    return "\n\n".join(filter(None, parts))


def describe_failures(sweep: Sweep) -> str:
    """Say in one line what made the command fail."""
    if len(sweep.rows) == 1:
        return sweep.rows[0].measurement.message
    names: dict[str, list[str]] = defaultdict(list)
    for failed in sweep.failures:
        names[_fate(failed)].append(f"{failed.benchmark} at {_size(failed)}")
    return " ".join(f"{fate.capitalize()}: {format_value(rows)}." for fate, rows in names.items())


def _details(measured: Measurement) -> dict[str, str]:
    total = format_throughput(measured.samples_per_s)
    per_device = format_throughput(measured.samples_per_s_per_device)
    batch = _batch_per_device(measured)
    lines = {
        "measured": (
            f"{_model(measured)}, {measured.precision}, {measured.loader} input, "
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
    if measured.forecast_minutes:
        lines["forecast"] = (
            f"an estimated {format_times(measured)[0]} for one trial of `trainmark run` with "
            "these options"
        )
    lines |= describe_expectation(measured, measured.unit)
    return {label: text for label, text in lines.items() if text}


def _main_tables(sweep: Sweep) -> list[str]:
    """Return the table, or its two halves if the terminal is too narrow for it."""
    measurements = [row.measurement for row in sweep.rows]
    whole = _table(measurements, _MEASURED_COLUMNS + _OUTLOOK_COLUMNS)
    if max(map(len, whole.splitlines())) <= line_width():
        return [whole]
    outlooks = _table(sweep.timed, _OUTLOOK_COLUMNS) if sweep.timed else ""
    return [_table(measurements, _MEASURED_COLUMNS), outlooks]


def _table(measurements: Sequence[Measurement | FailedMeasurement], columns: list[_Heading]) -> str:
    """Return a table in which a row without a throughput has its reason across `columns`."""
    headings = list(zip(*_NAME_COLUMNS, *columns, strict=True))
    rows = []
    for measured in measurements:
        figures = _figures(measured)
        rows.append([measured.benchmark, _size(measured), *(figures[name] for name in columns)])
    upper, lower, *lines = table([*headings, *rows]).splitlines()
    indent = lower.index(columns[0][1])
    for number, measured in enumerate(measurements):
        if measured.status != "success":
            lines[number] = wrapped(_reason(measured), lines[number].ljust(indent))
    return "\n".join([upper, lower, *lines])


def _figures(measured: Measurement | FailedMeasurement) -> dict[_Heading, str]:
    columns = _MEASURED_COLUMNS + _OUTLOOK_COLUMNS
    if not (isinstance(measured, Measurement) and measured.is_timed):
        return dict.fromkeys(columns, "")
    mfu, per_joule = measured.share_of_peak, measured.samples_per_joule
    figures = [
        format_throughput(measured.samples_per_s),
        f"{mfu:.0%}" if mfu else "",
        f"{measured.peak_memory_gb:.1f}",
        format_throughput(1 / per_joule) if per_joule else "",
        *format_times(measured),
        measured.describe_verdict(),
    ]
    return {name: figure or _UNKNOWN for name, figure in zip(columns, figures, strict=True)}


def _fate(measured: Measurement | FailedMeasurement) -> str:
    if isinstance(measured, FailedMeasurement) and measured.status == "failed":
        return _CAUSES[measured.cause]
    return measured.status


def _reason(measured: Measurement | FailedMeasurement) -> str:
    if measured.status == "interrupted":
        return _fate(measured)
    # The progress has shown a crash's whole traceback, whose last line names the error.
    lines = measured.message.strip().splitlines()
    is_traceback = "Traceback (most recent call last)" in measured.message
    return f"{_fate(measured)}: {' '.join(lines[-1:] if is_traceback else lines)}"


def _scaling_table(sweep: Sweep) -> str:
    """Set the rows of each benchmark that has several beside each other."""
    counts = Counter(measured.benchmark for measured in sweep.timed)
    rows = [
        (
            measured.benchmark,
            _size(measured),
            format_throughput(measured.samples_per_s_per_device),
            f"{row.speed_up:.2f}x",
            f"{row.scaling_efficiency:.0%}",
        )
        for row in sweep.rows
        if isinstance(measured := row.measurement, Measurement)
        and measured.is_timed
        and counts[measured.benchmark] > 1
    ]
    return table([_SCALING_COLUMNS, *rows]) if rows else ""


def _notes(sweep: Sweep) -> Iterator[str]:
    """Yield the sentences below the tables."""
    if not (timed := sweep.timed):
        return
    devices = " and ".join(dict.fromkeys(measured.device_name for measured in timed))
    yield (
        f"Measured on {devices} with {timed[0].loader} input. The batch and the peak memory are "
        f"those of one device. {_describe_samples(timed)}"
    )
    if any(measured.forecast_minutes for measured in timed):
        yield (
            "Times are estimates for one trial of `trainmark run` with the same options: the "
            "forecast at the measured speed, and the expected range on a healthy machine."
        )
    if any(measured.expected for measured in timed):
        yield "The verdict compares the throughput with the nearer end of its expected range."
    yield from filter(None, dict.fromkeys(measured.no_yardstick for measured in timed))


def _others_figures(sweep: Sweep) -> str:
    """List the published figures, each once, although several rows may share it."""
    lines = []
    for row in sweep.rows:
        measured = row.measurement
        label = f"{measured.benchmark} on {measured.device_count}"
        lines += [(label, f"{measured.precision}: {line}") for line in _published(row)[:1]]
        if row.mlperf:
            lines.append((label, f"MLPerf: {_describe_mlperf(row.mlperf)}"))
    if not lines:
        return ""
    heading = "Published by others for as many GPUs of this kind, as context:"
    citation = [wrapped(CITATION)] if any(row.mlperf for row in sweep.rows) else []
    return "\n".join([heading, labelled_lines(dict.fromkeys(lines)), *citation])


def _describe_samples(timed: list[Measurement]) -> str:
    """Say what a sample is, for the benchmarks that name it."""
    names_by_unit: dict[str, list[str]] = defaultdict(list)
    for name, unit in {measured.benchmark: measured.sample_unit for measured in timed}.items():
        if unit != "samples":
            names_by_unit[unit].append(name)
    units = [f"{unit} for {format_value(names)}" for unit, names in names_by_unit.items()]
    return f"Samples are {'; '.join(units)}." if units else ""


def _size(measured: Measurement | FailedMeasurement) -> str:
    return f"{measured.device_count} x {_batch_per_device(measured)} {measured.precision}"


def _batch_per_device(measured: Measurement | FailedMeasurement) -> str:
    if measured.batch_size is None:
        return "?"
    # Under DataParallel, one rank's batch is split over several devices.
    return str(math.ceil(measured.batch_size * measured.world_size / measured.device_count))


def _describe_mlperf(published: PublishedRange) -> str:
    if not (span := format_span(published.samples_per_s)):
        return published.description
    return f"{published.description}; {span} total by their logs, in tuned code"


def _published(row: SweepRow) -> list[str]:
    return [
        f"{format_throughput(entry.samples_per_s)} total at batch {entry.batch_size} "
        f"({entry.source.partition('@')[0]}: {entry.code})"
        for entry in row.published or []
    ]


def _model(measured: Measurement) -> str:
    """Name the model, and for one of the user's also what its name does not say."""
    settings = measured.settings
    if not (ARCHITECTURE in settings and "max_length" in settings):
        return str(measured.model)
    cut = f", cut to {counted(settings[LAYERS], 'layer')}" if settings.get(LAYERS) else ""
    return f"{measured.model} ({settings[ARCHITECTURE]}{cut}) at {settings['max_length']:,} tokens"
