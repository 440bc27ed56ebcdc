"""Puts counts, throughputs, times and settings into words."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, whose plural must add an s."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_value(value: object) -> str:
    """Format a setting for readers, such as `true`, `60 and 80` or `box_ap 0.3 and mask_ap 0.2`."""
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Mapping):
        return _listed([f"{key} {_format_part(part)}" for key, part in value.items()])
    if isinstance(value, list | tuple):
        return _listed([_format_part(part) for part in value])
    return str(value)


def _format_part(value: object) -> str:
    is_nested = isinstance(value, Mapping | list | tuple) and bool(value)
    return f"({format_value(value)})" if is_nested else format_value(value)


def _listed(parts: Sequence[str]) -> str:
    if len(parts) < 2:
        return parts[0] if parts else "none"
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def format_duration(seconds: float) -> str:
    return format_durations([seconds])[0]


def format_durations(seconds: Sequence[float]) -> list[str]:
    """Format durations in one unit, chosen to suit the shortest."""
    shortest = min(seconds, default=0)
    if shortest >= 2 * 86400:
        return [f"{duration / 86400:,.1f} days" for duration in seconds]
    if shortest >= 600 or (shortest >= 60 and max(seconds) >= 600):
        return [f"{duration / 60:,.1f} min" for duration in seconds]
    return [f"{duration:,.1f} s" for duration in seconds]


def format_moment(time_ms: float) -> str:
    return f"{datetime.fromtimestamp(time_ms / 1000, UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_metrics(metrics: Mapping[str, float | None], targets: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {'not finite' if value is None else format(value, '.6g')}"
        + (f" (target {targets[name]:g})" if name in targets else "")
        for name, value in metrics.items()
    )


def describe_tokens(total: float | None, per_device: float | None) -> str:
    if not (total and per_device):
        return ""
    return f"{format_rate(total)} tokens/s total, {format_rate(per_device)} per device"


def describe_share(share_of_peak: float, precision: str) -> str:
    return f"{share_of_peak:.0%} of the device's peak rate in {precision}"


def describe_kernels(kernels: list[dict[str, str]]) -> str:
    """Name the implementation of the step, and then the form of each operator."""
    forms = {kernel["name"]: kernel["chosen"] for kernel in kernels}
    step = "compiled code" if forms.pop("compile", None) == "tuned" else "eager code"
    if forms.pop("cuda_graphs", None) == "tuned":
        step += " in CUDA graphs"
    by_form = {
        form: ", ".join(name for name, chosen in forms.items() if chosen == form)
        for form in ("tuned", "plain")
    }
    return "; ".join([step, *(f"{form}: {names}" for form, names in by_form.items() if names)])


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return counted(round(count), "byte")
