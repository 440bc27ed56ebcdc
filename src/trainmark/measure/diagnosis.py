"""Turns the times of a step's stages into a bottleneck, advice and a forecast."""

from trainmark.plan.estimates import steps_to_converge
from trainmark.plan.host_lists import compress_hosts
from trainmark.plan.plan import Plan
from trainmark.plan.yardsticks.expected import forecast_minutes
from trainmark.records.diagnosis import Diagnosis, Setup, Stage, StageTimes
from trainmark.records.system import System
from trainmark.wording import format_duration

#: Of equally slow stages, the first is named as the bottleneck.
_STAGES: tuple[Stage, ...] = ("compute", "communication", "input", "storage")
_WORTHWHILE_GAIN = 1.1
#: Storage is to blame when it takes this fraction of the loader's time.
_STORAGE_FRACTION = 0.6
_NOISE_FACTOR = 1.3
_LOOP_OVERHEAD_S = 0.005


def describe_setup(plan: Plan, system: System) -> Setup:
    """Record where a diagnosis ran and on what work, so that a report can set it among others."""
    return Setup(
        device_name=system.devices[0].name,
        device_count=plan.device_count,
        hosts=compress_hosts(node.host for node in system.nodes),
        model=plan.recipe.model,
        quick=plan.options.quick,
        settings=plan.options.settings,
        max_steps=plan.options.max_steps,
        precision=plan.precision,
        batch_size=plan.batch_size,
        accumulation=plan.accumulation,
        loader=plan.loader if plan.data or plan.options.quick else "synthetic",
        sample_unit=plan.benchmark.manifest.sample_unit,
        versions=system.versions,
    )


def diagnose(plan: Plan, times: StageTimes, wall_limit_s: float | None) -> Diagnosis:
    """Name the slowest stage, say what a change would gain, and forecast the time to train."""
    stage_s: dict[Stage, float] = {
        "storage": plan.accumulation * (times.storage_s or 0),
        "input": plan.accumulation * (times.loader_s or 0),
        "compute": plan.accumulation * times.compute_s + times.update_s,
        "communication": times.all_reduce_s,
    }
    step_s = _step_seconds(times, plan.accumulation)
    bottleneck = max(_STAGES, key=stage_s.__getitem__)
    if bottleneck == "input" and stage_s["storage"] > _STORAGE_FRACTION * stage_s["input"]:
        bottleneck = "storage"

    steps, basis = steps_to_converge(plan, times.train_samples)
    evaluations = plan.schedule(times.train_samples).evaluations_until(steps)
    global_batch = plan.recipe.global_batch_size
    if times.evaluation_s or times.open_s:
        forecast_s = times.open_s + steps * step_s + evaluations * times.evaluation_s
    else:
        forecast_s = 60 * forecast_minutes(plan, global_batch / step_s)

    if contradiction := _contradiction(times):
        advice = [
            f"The stages contradict each other: {contradiction}. So the bottleneck and the "
            "forecast are unsure. Stop other work on the machine, or raise --seconds."
        ]
    else:
        advice = [
            _remedy(bottleneck, stage_s, step_s, plan, times),
            *_advice_on_precision(stage_s, plan, times),
        ]
    manifest = plan.benchmark.manifest
    if times.loader_s is None and (manifest.needs_data or manifest.check_data):
        advice.append(
            "Storage, loading and evaluation were not measured: give --data to include them."
        )
    if wall_limit_s and forecast_s > wall_limit_s:
        advice.append(
            f"Warning: the forecast of {format_duration(forecast_s)} exceeds the wall time of "
            f"{format_duration(wall_limit_s)}. Ask for more: a resumed run is not submittable."
        )
    return Diagnosis(
        benchmark=plan.benchmark.name,
        bottleneck=bottleneck,
        is_consistent=not contradiction,
        forecast_s=forecast_s,
        forecast_basis=basis,
        forecast_steps=steps,
        advice=advice,
        samples_per_s=global_batch / step_s,
        stage_samples_per_s={
            stage: global_batch / seconds if seconds else None for stage, seconds in stage_s.items()
        },
        timings=times,
    )


def _step_seconds(times: StageTimes, accumulation: int) -> float:
    """Return the time of one step with gradient accumulation over so many micro-batches."""
    # Further micro-batches pay for neither the optimizer's step nor the all-reduce.
    further_s = max(
        times.together_s - times.update_s - times.all_reduce_s,
        times.loader_s or 0,
        min(times.compute_s, times.together_s),
    )
    return times.together_s + (accumulation - 1) * further_s


def _contradiction(times: StageTimes) -> str:
    """Say why the times are impossible: a step lies between its slowest stage and their sum."""
    alone_s = (times.compute_s + times.update_s, times.loader_s or 0, times.all_reduce_s)
    if times.together_s * _NOISE_FACTOR < max(alone_s):
        return "together they ran faster than one of them alone"
    if times.together_s > _NOISE_FACTOR * sum(alone_s) + _LOOP_OVERHEAD_S:
        return "together they took longer than one after another"
    return ""


def _remedy(
    bottleneck: Stage, stage_s: dict[Stage, float], step_s: float, plan: Plan, times: StageTimes
) -> str:
    if bottleneck == "compute":
        hint = "" if plan.compile or plan.platform.accelerator == "cpu" else " Try --compile."
        overhead = max(0, 1 - stage_s["compute"] / step_s)
        return f"The devices are the limit; all else together costs {overhead:.0%}.{hint}"
    next_limit_s = stage_s["compute"]
    if bottleneck == "storage":
        fix = (
            f"Cold storage gives {(times.storage_bytes_per_s or 0) / 1e6:,.1f} MB/s. Copy the "
            f"data to a local SSD, or raise --workers from {times.workers} to hide its latency"
        )
    elif bottleneck == "input":
        opening = "Use --loader dali, and give" if plan.loader == "torch" else "Give"
        fix = f"Decoding cannot keep up. {opening} each device more cores and --workers"
    else:
        next_limit_s = max(next_limit_s, stage_s["input"])
        fix = (
            "The all-reduce of the gradients takes longer than computing them. Raise "
            "--batch-size, and check the links with `trainmark doctor`"
        )
    return f"{fix}: up to {max(1, step_s / next_limit_s):.1f} times as fast."


def _advice_on_precision(stage_s: dict[Stage, float], plan: Plan, times: StageTimes) -> list[str]:
    if times.mixed_compute_s is None:
        return []
    mixed_s = plan.accumulation * times.mixed_compute_s + times.update_s
    other_stages_s = [seconds for stage, seconds in stage_s.items() if stage != "compute"]
    gain = max(stage_s.values()) / max(mixed_s, *other_stages_s)
    if gain >= _WORTHWHILE_GAIN:
        return [f"--precision {times.mixed_precision} would be up to {gain:.1f} times as fast."]
    computes_faster = stage_s["compute"] / mixed_s >= _WORTHWHILE_GAIN
    why = "until that is mended" if computes_faster else "on this device"
    return [f"Mixed precision would gain nothing {why}."]
