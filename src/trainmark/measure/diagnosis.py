"""From the times of a step's stages to a bottleneck, advice and a forecast."""

import bisect
from dataclasses import dataclass
from typing import Any

from trainmark.plan.forecast import steps_to_converge
from trainmark.plan.plan import Plan
from trainmark.wording import format_duration

_WORTHWHILE_GAIN = 1.1
# Storage is to blame when it takes this much of the loader's time.
_STORAGE_SHARE = 0.6
_NOISE_ALLOWANCE, _LOOP_ALLOWANCE_S = 1.3, 0.005


@dataclass
class Timings:
    """Seconds for one micro-batch, unless named otherwise. `None` was not measured."""

    train_samples: int
    compute_s: float = 0
    #: For each step.
    update_s: float = 0
    all_reduce_s: float = 0
    storage_s: float | None = None
    storage_bytes_per_s: float | None = None
    loader_s: float | None = None
    workers: int = 1
    #: A whole step of one micro-batch.
    together_s: float = 0
    mixed_precision: str | None = None
    mixed_compute_s: float | None = None
    open_s: float = 0
    evaluation_s: float = 0
    evaluation_measured: bool = False


def diagnose(plan: Plan, timings: Timings, wall_limit_s: float | None) -> dict[str, Any]:
    many, batch = plan.accumulation, plan.recipe.global_batch_size
    stages = {
        "storage": many * (timings.storage_s or 0),
        "input": many * (timings.loader_s or 0),
        "compute": many * timings.compute_s + timings.update_s,
        "communication": timings.all_reduce_s,
    }
    # Further micro-batches pay for neither the update nor the exchange.
    further_s = max(
        timings.together_s - timings.update_s - timings.all_reduce_s,
        timings.loader_s or 0,
        min(timings.compute_s, timings.together_s),
    )
    step_s = timings.together_s + (many - 1) * further_s
    bottleneck = max(("compute", "communication", "input", "storage"), key=stages.__getitem__)
    if bottleneck == "input" and stages["storage"] > _STORAGE_SHARE * stages["input"]:
        bottleneck = "storage"

    steps, basis = steps_to_converge(plan, timings.train_samples)
    schedule = plan.schedule(timings.train_samples)
    evaluations = bisect.bisect_left(schedule.evaluation_steps, steps) + 1
    forecast_s = timings.open_s + steps * step_s + evaluations * timings.evaluation_s
    advice = [
        _remedy(bottleneck, stages, step_s, plan, timings),
        *_on_precision(stages, plan, timings),
    ]
    if contradiction := _contradiction(timings):
        advice = [
            f"The stages contradict each other: {contradiction}. So the bottleneck and the "
            "forecast are unsure. Stop other work on the machine, or raise --seconds."
        ]
    if timings.loader_s is None:
        advice.append(
            "Storage, loading and evaluation were not measured: give --data to include them."
        )
    if wall_limit_s and forecast_s > wall_limit_s:
        advice.append(
            f"Warning: the forecast of {format_duration(forecast_s)} exceeds the wall time of "
            f"{format_duration(wall_limit_s)}. Ask for more: a resumed run is not submittable."
        )
    return {
        "bottleneck": bottleneck,
        "is_consistent": not contradiction,
        "forecast_s": forecast_s,
        "forecast_basis": basis,
        "forecast_steps": steps,
        "advice": advice,
        "samples_per_s": batch / step_s,
        "stage_samples_per_s": {name: batch / own if own else None for name, own in stages.items()},
        "timings": vars(timings),
    }


def _contradiction(timings: Timings) -> str:
    """A whole step lies between its slowest stage and the sum of them all."""
    alone = (timings.compute_s + timings.update_s, timings.loader_s or 0, timings.all_reduce_s)
    if timings.together_s * _NOISE_ALLOWANCE < max(alone):
        return "together they ran faster than one of them alone"
    if timings.together_s > _NOISE_ALLOWANCE * sum(alone) + _LOOP_ALLOWANCE_S:
        return "together they took longer than one after another"
    return ""


def _remedy(
    bottleneck: str, stages: dict[str, float], step_s: float, plan: Plan, timings: Timings
) -> str:
    if bottleneck == "compute":
        usual = "" if plan.compile or plan.platform.accelerator == "cpu" else " Try --compile."
        overhead = max(0, 1 - stages["compute"] / step_s)
        return f"The devices are the limit; all else together costs {overhead:.0%}.{usual}"
    rest = {"storage": ("compute",), "input": ("compute",), "communication": ("compute", "input")}
    gain = max(1, step_s / max(stages[name] for name in rest[bottleneck]))
    fixes = {
        "storage": (
            f"Cold storage gives {(timings.storage_bytes_per_s or 0) / 1e6:,.1f} MB/s. Copy the "
            f"data to a local SSD, or raise --workers from {timings.workers} to hide its latency"
        ),
        "input": (
            "Decoding cannot keep up. "
            + ("Use --loader dali, and give" if plan.loader == "torch" else "Give")
            + " each device more cores and --workers"
        ),
        "communication": (
            "Exchanging gradients takes longer than computing them. Raise --batch-size, and check "
            "the links with `trainmark doctor`"
        ),
    }
    return f"{fixes[bottleneck]}: up to {gain:.1f} times as fast."


def _on_precision(stages: dict[str, float], plan: Plan, timings: Timings) -> list[str]:
    if timings.mixed_compute_s is None:
        return []
    mixed_s = plan.accumulation * timings.mixed_compute_s + timings.update_s
    gain = max(stages.values()) / max((stages | {"compute": mixed_s}).values())
    if gain >= _WORTHWHILE_GAIN:
        return [f"--precision {timings.mixed_precision} would be up to {gain:.1f} times as fast."]
    computes_faster = stages["compute"] / mixed_s >= _WORTHWHILE_GAIN
    why = "until that is mended" if computes_faster else "on this device"
    return [f"Mixed precision would gain nothing {why}."]
