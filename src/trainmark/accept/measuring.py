"""Does one job on one rank, with the same code as `throughput` and `doctor`."""

from contextlib import ExitStack
from typing import Any

from trainmark.accept.error_watch import ErrorWatch
from trainmark.accept.evidence import ALL_REDUCE, OTHER_MODEL, SURVEY, Measurement
from trainmark.accept.jobs import Job, Request
from trainmark.accept.survey import gpu_uuids, survey
from trainmark.errors import RunError
from trainmark.launch.inventory import describe_transport
from trainmark.launch.ranks import JoinedRanks, join
from trainmark.masking import masked
from trainmark.measure import probes
from trainmark.measure.machine_checks import check_fabric
from trainmark.measure.sweep import Pace
from trainmark.measure.throughput import measure_plan
from trainmark.measure.weak_scaling import plan_for
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan

_REPEATS, _REPEAT_S, _QUICK_REPEAT_S = 5, 2.0, 0.4
_WARMUP_STEPS = {"cuda": 20, "cpu": 2}
# Each takes about a second.
_LONG_WARMUP_STEPS = 4
_LEAST_SOAK_REPEATS, _LONGEST_SOAK_REPEAT_S = 12, 30
_MESSAGE_BYTES = {
    "cuda": [4**power for power in range(6, 16)],
    "cpu": [4**power for power in range(6, 12)],
}


def measure(request: Request, job: Job, placement: Placement) -> Measurement:
    locator = request.benchmarks.get(job.work) or request.benchmarks[request.heaviest]
    plan = plan_for(locator, request.options, placement.nodes, placement.local_size)
    if job.work == SURVEY:
        node = survey(plan, request.options.devices)
        return job.measurement(node=node, gpu_uuids=gpu_uuids(node))
    with join(plan, placement) as ranks:
        if job.work == ALL_REDUCE:
            values = _all_reduce(ranks)
        else:
            values = _training(plan, ranks, job, request.options.quick)
        faults = [own for own in check_fabric(plan, ranks) if own.status == "failed"]
        return job.measurement(
            **values,
            device_count=plan.device_count,
            transport=describe_transport(ranks, plan.nodes),
            transport_fault=f"{faults[0].detail}. {faults[0].fix}" if faults else "",
        )


def _all_reduce(ranks: JoinedRanks) -> dict[str, Any]:
    sizes = _MESSAGE_BYTES[ranks.device.type]
    bandwidths = {size: probes.all_reduce_bandwidth(ranks, size) / 1e9 for size in sizes}
    rates = [probes.all_reduce_bandwidth(ranks, sizes[-1], 3) / 1e9 for _ in range(_REPEATS)]
    settings = {"message": f"{sizes[-1] >> 20:,} MiB"}
    return {"rates": rates, "unit": "GB/s", "bandwidths": bandwidths, "settings": settings}


def _training(plan: Plan, ranks: JoinedRanks, job: Job, quick: bool) -> dict[str, Any]:
    warmup_steps = _WARMUP_STEPS[ranks.device.type]
    if plan.layout.is_shardable:
        warmup_steps = min(warmup_steps, _LONG_WARMUP_STEPS)
    is_other = not plan.options.quick and plan.recipe.model != plan.benchmark.recipe(False).model
    pace = Pace(warmup_steps, 1, _REPEATS, _QUICK_REPEAT_S if quick else _REPEAT_S)
    with ExitStack() as stack:
        errors = {}
        if job.duration_s:
            repeat_s = min(job.duration_s / _LEAST_SOAK_REPEATS, _LONGEST_SOAK_REPEAT_S)
            pace = Pace(warmup_steps, 1, None, repeat_s, job.duration_s)
        if job.duration_s and ranks.is_main:
            gpu_count = plan.devices if ranks.device.type == "cuda" else 0
            errors = stack.enter_context(ErrorWatch(gpu_count)).errors
        result = measure_plan(plan, ranks, pace)
    ends_s = result.repeat_ends_s
    if result.status != "success" or not ends_s or ends_s[-1] < (job.duration_s or 0):
        raise RunError(result.message or "A signal stopped it.")
    return {
        "rates": result.repeat_samples_per_s,
        "rate_times_ms": result.repeat_ends_ms,
        "unit": result.unit,
        "settings": {
            "model": result.model + " (quick recipe)" * plan.options.quick,
            "batch": str(plan.batch_size),
            "precision": plan.precision,
            **({OTHER_MODEL: "yes"} if is_other else {}),
            **{key: masked(str(value)) for key, value in plan.options.settings.items()},
        },
        "tuned_kernels": result.tuned_kernels,
        "first_loss": result.first_loss,
        "readings": [gpu.model_dump() for gpu in result.typical_readings],
        "new_errors": list(errors.values()),
    }
