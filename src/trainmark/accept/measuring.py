"""Does one job on one rank, with the same code as `throughput` and `doctor`."""

import os
import statistics
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, get_args

import torch
import torch.distributed as dist
from filelock import FileLock

from trainmark.accept import works
from trainmark.accept.jobs import (
    OTHER_MODEL,
    AllReduceTiming,
    Job,
    JobResult,
    Kernels,
    NewError,
    Yardsticks,
)
from trainmark.accept.own_models import own_settings
from trainmark.accept.request import Request
from trainmark.accept.survey import survey, time_components
from trainmark.errors import InputError, RunError
from trainmark.files import file_system_of
from trainmark.hardware.device import kind_of
from trainmark.hardware.fabric import read_ports
from trainmark.hardware.health import health_of, uuid_of
from trainmark.kernels.choice import stored_selection
from trainmark.launch.inventory import describe_transport
from trainmark.launch.ranks import JoinedRanks, join
from trainmark.launch.store import open_store
from trainmark.masking import masked, masked_values
from trainmark.measure import components, probes
from trainmark.measure.forecast import Timing, outlook_of
from trainmark.measure.machine_checks import check_fabric
from trainmark.measure.storage import StorageTest
from trainmark.measure.sweep import Pace
from trainmark.measure.throughput import measure_plan
from trainmark.plan.frozen import Precision
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import Platform
from trainmark.plan.resolve import resolve
from trainmark.plan.yardsticks.expected import expect_on
from trainmark.records.measurement import Measurement
from trainmark.train.tuning.tuner import TuningOptions
from trainmark.wording import format_value

_REPEATS, _REPEAT_S, _QUICK_REPEAT_S = 5, 2.0, 0.4
_WARMUP_STEPS = {"cuda": 20, "cpu": 2}
# A step of a model that is large enough to be sharded takes about a second.
_LARGE_MODEL_WARMUP_STEPS = 4
_FEWEST_BURN_IN_REPEATS, _LONGEST_BURN_IN_REPEAT_S = 12, 30
_MESSAGE_BYTES = {
    "cuda": [4**power for power in range(6, 16)],
    "cpu": [4**power for power in range(6, 12)],
}
_STORAGE_REPEAT_S = 5
#: An all-to-all connects every rank to every other, which takes larger groups minutes.
_MOST_RANKS_ALL_TO_ALL = 256
_READ_ERRORS_EVERY_S = 5
#: A GPU's index, or None for a port; and what is counted.
_ErrorCounter = tuple[int | None, str]


def do_job(request: Request, job: Job, scratch: Path, placement: Placement) -> JobResult:
    """Do this rank's part of a job. The result of rank 0 is the one that counts.

    `scratch` is a folder that all jobs on this node share.
    """
    if job.work == works.STORAGE:
        return _time_storage(request, job, placement)
    name = job.work if job.work in request.benchmarks else request.heaviest
    options = request.options.replace(precision=job.precision or request.options.precision)
    plan = request.plan_of(name, job.precision, placement.nodes, placement.local_size)
    if job.work == works.SURVEY:
        node = survey(plan, options.devices)
        uuids = [] if node.is_cpu else [uuid_of(gpu.index) for gpu in node.devices]
        return job.result(node=node, gpu_uuids=uuids)
    if job.work == works.NETWORK_ALL_REDUCE:
        os.environ["NCCL_MNNVL_ENABLE"] = "0"
    with join(plan, placement) as ranks:
        if job.work == works.COMPONENTS:
            turn = FileLock(scratch / "copies.lock")
            rates = time_components(ranks.device, _precisions_of(plan.platform), _REPEATS, turn)
            return job.result(components=rates)
        if job.work in (works.ALL_REDUCE, works.NETWORK_ALL_REDUCE):
            result = _time_collectives(job, ranks)
        else:
            result = _time_training(job, plan, ranks, options, request.own_options.get(name))
        findings = {
            check.status: f"{check.detail}. {check.fix}" for check in check_fabric(plan, ranks)
        }
        return result.replace(
            device_count=plan.device_count,
            transport=describe_transport(ranks, plan.nodes),
            transport_fault=findings.get("failed", ""),
            transport_warning=findings.get("warning", ""),
        )


def _precisions_of(platform: Platform) -> list[Precision]:
    """List those in which the device can train. A CPU is spared fp16, which it only emulates."""
    supported = []
    for precision in get_args(Precision):
        with suppress(InputError):
            platform.check_supports(precision, compile=False)
            supported.append(precision)
    is_cpu = platform.accelerator == "cpu"
    return [precision for precision in supported if not (is_cpu and precision == "fp16")]


def _time_collectives(job: Job, ranks: JoinedRanks) -> JobResult:
    *smaller, largest = _MESSAGE_BYTES[ranks.device.type]
    by_size = {size: probes.all_reduce_bandwidth(ranks, size) / 1e9 for size in smaller}
    repeats = [probes.all_reduce_bandwidth(ranks, largest, 3) / 1e9 for _ in range(_REPEATS)]
    by_size[largest] = statistics.median(repeats)
    others = {}
    # The new pairs only show whether the first ones hid a slow node.
    if job.work == works.ALL_REDUCE and job.level != "swap":
        others[works.ALL_GATHER] = components.all_gather_rates(ranks, largest, _REPEATS)
        if ranks.world_size <= _MOST_RANKS_ALL_TO_ALL:
            others[works.ALL_TO_ALL] = components.all_to_all_rates(ranks, largest, _REPEATS)
    return job.result(
        all_reduce=AllReduceTiming(repeats=tuple(repeats), by_size=by_size),
        components=others,
        settings={"message": f"{largest >> 20:,} MiB"},
    )


def _time_storage(request: Request, job: Job, placement: Placement) -> JobResult:
    stem = request.storage_stem(job)
    store = open_store(placement) if placement.world_size > 1 else dist.HashStore()
    rates = StorageTest(stem, store, placement.rank, placement.world_size).run(_STORAGE_REPEAT_S)
    return job.result(
        components={works.STORAGE_READ: rates.read, works.STORAGE_WRITE: rates.write},
        device_count=placement.world_size,
        settings={"folder": str(stem.parent), "file system": file_system_of(stem.parent)},
    )


def _time_training(
    job: Job, plan: Plan, ranks: JoinedRanks, options: Options, own: Options | None
) -> JobResult:
    """Time a benchmark. `own` are its options if it trains the user's own model."""
    errors: dict[_ErrorCounter, NewError] = {}
    model, pace = plan.recipe.model, _pace(job, plan, ranks.device, options.quick)
    earlier = job.kernels.selection if job.kernels and job.kernels.model == model else None
    with ExitStack() as stack:
        if job.duration_s and ranks.is_main:
            gpu_count = plan.devices if ranks.device.type == "cuda" else 0
            errors = stack.enter_context(ErrorWatch(gpu_count)).errors
        measurement = measure_plan(plan, ranks, pace, TuningOptions(earlier))
    ends_s = measurement.repeat_ends_s
    if measurement.status != "success" or not ends_s or ends_s[-1] < (job.duration_s or 0):
        raise RunError(measurement.message or "A signal stopped it.")
    if not ranks.is_main:
        return job.result()
    # No check reads the rows of the ranks, and thousands of them would swell the message.
    kept = masked_values(measurement.model_dump(mode="json", exclude={"ranks"}))
    if own:
        # The expected ranges were fitted to other models, and must not fail a machine on this one.
        work = plan.recipe.describe_work()
        yardsticks = Yardsticks(parameters=work.parameters if work else None)
        settings = own_settings(plan, own)
    else:
        yardsticks = _yardsticks(plan, measurement, options, ranks.device)
        settings = _settings(plan, kept["model"])
    return job.result(
        measurement=Measurement.model_validate(kept),
        yardsticks=yardsticks,
        kernels=Kernels(model=model, selection=dict(stored_selection(measurement.kernels))),
        settings=settings,
        new_errors=tuple(errors.values()),
    )


def _yardsticks(
    plan: Plan, measured: Measurement, options: Options, device: torch.device
) -> Yardsticks:
    if plan.options.quick or (work := plan.recipe.describe_work()) is None:
        return Yardsticks()
    expected = expect_on(plan, gpu) if (gpu := kind_of(device)) else None
    return Yardsticks(
        parameters=work.parameters,
        expected_rate=expected.samples_per_s if expected else None,
        forecast_minutes=forecast_of(plan, measured, options),
    )


def forecast_of(plan: Plan, measured: Measurement, options: Options) -> float | None:
    """Estimate the minutes of `trainmark run` on as many devices, if it can run the same model."""
    size = {"nodes": plan.nodes, "devices": plan.devices, "precision": plan.precision}
    try:
        run_plan = resolve(plan.locator, options.replace(**size))
    except InputError:
        return None
    if run_plan.recipe.model != plan.recipe.model:
        return None
    train_samples = run_plan.recipe.train_samples
    timing = Timing(measured.samples_per_s, 0, train_samples, measured.device_name, measured.gpu)
    return outlook_of(timing, plan, run_plan).forecast_minutes


def _pace(job: Job, plan: Plan, device: torch.device, quick: bool) -> Pace:
    warmup_steps = _WARMUP_STEPS[device.type]
    if plan.layout.is_shardable:
        warmup_steps = min(warmup_steps, _LARGE_MODEL_WARMUP_STEPS)
    if job.duration_s:
        repeat_s = min(job.duration_s / _FEWEST_BURN_IN_REPEATS, _LONGEST_BURN_IN_REPEAT_S)
        return Pace(
            warmup_steps, steps=1, repeats=None, repeat_s=repeat_s, duration_s=job.duration_s
        )
    repeat_s = _QUICK_REPEAT_S if quick else _REPEAT_S
    return Pace(warmup_steps, steps=1, repeats=_REPEATS, repeat_s=repeat_s)


def _settings(plan: Plan, model: str) -> dict[str, str]:
    """Describe what was trained, for the report and for comparing with a baseline."""
    settings = {"model": model, "batch": str(plan.batch_size), "precision": plan.precision}
    if plan.options.quick:
        settings["model"] += " (quick recipe)"
    elif plan.recipe.model != plan.benchmark.recipe(False).model:
        settings[OTHER_MODEL] = "yes"
    return settings | {
        key: masked(format_value(value)) for key, value in plan.options.settings.items()
    }


class ErrorWatch:
    """Notes when the error counters of this node's GPUs and ports rise during a burn-in."""

    def __init__(self, gpu_count: int) -> None:
        self._gpus = [health_of(index) for index in range(gpu_count)]
        self._first_counts = self._counts()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="errors", daemon=True)
        #: The first rise of each counter.
        self.errors: dict[_ErrorCounter, NewError] = {}

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._note_rises()

    def _counts(self) -> dict[_ErrorCounter, int]:
        counts: dict[_ErrorCounter, int | None] = {}
        for index, gpu in enumerate(self._gpus):
            counts[index, "an uncorrected ECC error"] = gpu.ecc_errors()
        for port in read_ports():
            counts[None, f"a link error on {port.name}"] = port.link_errors
        return {counter: count for counter, count in counts.items() if count is not None}

    def _watch(self) -> None:
        while not self._is_over.wait(_READ_ERRORS_EVERY_S):
            self._note_rises()

    def _note_rises(self) -> None:
        for counter, count in self._counts().items():
            if count > self._first_counts.get(counter, count):
                device, what = counter
                error = NewError(time_ms=int(time.time() * 1000), device=device, what=what)
                self.errors.setdefault(counter, error)
