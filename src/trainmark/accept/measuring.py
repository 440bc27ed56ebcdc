"""Does one job on one rank, with the same code as `throughput` and `doctor`."""

import os
import threading
import time
from contextlib import ExitStack
from typing import Self

import torch

from trainmark.accept.evidence import (
    ALL_REDUCE,
    OTHER_MODEL,
    SURVEY,
    AllReduceTiming,
    Job,
    JobResult,
    NewError,
)
from trainmark.accept.request import Request
from trainmark.errors import InputError, RunError
from trainmark.hardware.affinity import core_shares, move_to, pci_address
from trainmark.hardware.device import claim_device
from trainmark.hardware.fabric import read_ports
from trainmark.hardware.health import GpuHealth
from trainmark.hardware.system import describe_node, versions
from trainmark.launch.inventory import describe_transport
from trainmark.launch.ranks import JoinedRanks, join
from trainmark.masking import masked, masked_values
from trainmark.measure import probes
from trainmark.measure.machine_checks import check_fabric
from trainmark.measure.sweep import Pace
from trainmark.measure.throughput import measure_plan
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan
from trainmark.plan.weak_scaling import plan_for
from trainmark.records.acceptance import Device, Node
from trainmark.records.measurement import Measurement
from trainmark.wording import counted, format_value

_REPEATS, _REPEAT_S, _QUICK_REPEAT_S = 5, 2.0, 0.4
_WARMUP_STEPS = {"cuda": 20, "cpu": 2}
# A step of a model that is large enough to be sharded takes about a second.
_LARGE_MODEL_WARMUP_STEPS = 4
_FEWEST_BURN_IN_REPEATS, _LONGEST_BURN_IN_REPEAT_S = 12, 30
_MESSAGE_BYTES = {
    "cuda": [4**power for power in range(6, 16)],
    "cpu": [4**power for power in range(6, 12)],
}
#: Seeded steps run twice, to tell a device that is wrong from steps that never repeat.
_SEEDED_RUNS = 2
_READ_ERRORS_EVERY_S = 5
#: A GPU's index, or None for a port; and what is counted.
_ErrorCounter = tuple[int | None, str]


def do_job(request: Request, job: Job, placement: Placement) -> JobResult:
    """Do this rank's part of a job. The result of rank 0 is the one that counts."""
    locator = request.benchmarks.get(job.work) or request.benchmarks[request.heaviest]
    plan = plan_for(locator, request.options, placement.nodes, placement.local_size)
    if job.work == SURVEY:
        return _survey(job, plan, request.options.devices)
    with join(plan, placement) as ranks:
        if job.work == ALL_REDUCE:
            result = _time_all_reduce(job, ranks)
        else:
            result = _time_training(job, plan, ranks, request.options.quick)
        faults = [check for check in check_fabric(plan, ranks) if check.status == "failed"]
        return result.replace(
            device_count=plan.device_count,
            transport=describe_transport(ranks, plan.nodes),
            transport_fault=f"{faults[0].detail}. {faults[0].fix}" if faults else "",
        )


def _time_all_reduce(job: Job, ranks: JoinedRanks) -> JobResult:
    sizes = _MESSAGE_BYTES[ranks.device.type]
    largest = sizes[-1]
    by_size = {size: probes.all_reduce_bandwidth(ranks, size) / 1e9 for size in sizes}
    repeats = [probes.all_reduce_bandwidth(ranks, largest, 3) / 1e9 for _ in range(_REPEATS)]
    return job.result(
        all_reduce=AllReduceTiming(repeats=tuple(repeats), by_size=by_size),
        settings={"message": f"{largest >> 20:,} MiB"},
    )


def _time_training(job: Job, plan: Plan, ranks: JoinedRanks, quick: bool) -> JobResult:
    errors: dict[_ErrorCounter, NewError] = {}
    with ExitStack() as stack:
        if job.duration_s and ranks.is_main:
            gpu_count = plan.devices if ranks.device.type == "cuda" else 0
            errors = stack.enter_context(ErrorWatch(gpu_count)).errors
        measurement = measure_plan(plan, ranks, _pace(job, plan, ranks.device, quick))
    ends_s = measurement.repeat_ends_s
    if measurement.status != "success" or not ends_s or ends_s[-1] < (job.duration_s or 0):
        raise RunError(measurement.message or "A signal stopped it.")
    # No check reads the rows of the ranks, and thousands of them would swell the message.
    kept = masked_values(measurement.model_dump(mode="json", exclude={"ranks"}))
    return job.result(
        measurement=Measurement.model_validate(kept),
        settings=_settings(plan, kept["model"]),
        new_errors=tuple(errors.values()),
    )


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


def _survey(job: Job, plan: Plan, asked_devices: int | None) -> JobResult:
    """Describe this node: its devices, their health and arithmetic, and its ports."""
    device, _ = claim_device(plan, Placement())
    machine = describe_node()
    is_cpu = device.type == "cpu"
    wanted, uuids = asked_devices, []
    if is_cpu:
        devices = _survey_shares_of_cores(wanted or 1, machine["cpu"])
    else:
        if not wanted and plan.options.platform:
            wanted = plan.platform.devices
        found = torch.cuda.device_count()
        shares = core_shares(min(found, wanted or found), near_gpus=True)
        devices = [_survey_gpu(index, cores, plan) for index, cores in enumerate(shares)]
        uuids = [_uuid(gpu.index) for gpu in devices]
    node = Node(
        is_cpu=is_cpu,
        processor=machine["cpu"],
        memory_gb=machine["memory_gb"],
        versions={**versions(), "kernel": machine["kernel"]},
        devices=tuple(devices),
        wanted_devices=wanted,
        ports=tuple(read_ports()),
    )
    return job.result(node=node, gpu_uuids=tuple(uuids))


def _survey_shares_of_cores(count: int, processor: str) -> list[Device]:
    usable = len(os.sched_getaffinity(0))
    if count > usable:
        raise InputError(f"It has {counted(usable, 'core')} for {count} devices. Lower --devices.")
    # The order of a sum depends on the number of threads.
    torch.set_num_threads(1)
    cpu = torch.device("cpu")
    devices = []
    for index, cores in enumerate(core_shares(count, near_gpus=False)):
        move_to(cores)
        devices.append(
            Device(
                index=index,
                name=f"{counted(len(cores), 'core')} of {processor}",
                cores=tuple(sorted(cores)),
                multiplies_correctly=probes.multiplies_correctly(cpu),
                seeded_outcomes=tuple(
                    probes.seeded_outcome(cpu, "fp32") for _ in range(_SEEDED_RUNS)
                ),
            )
        )
    return devices


def _survey_gpu(index: int, cores: set[int], plan: Plan) -> Device:
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    precision = plan.platform.fastest_precision
    outcomes = [probes.seeded_outcome(device, precision) for _ in range(_SEEDED_RUNS)]
    return Device(
        index=index,
        name=torch.cuda.get_device_properties(index).name,
        cores=tuple(sorted(cores)),
        pci_address=pci_address(index),
        seeded_outcomes=tuple(outcomes),
        multiplies_correctly=probes.multiplies_correctly(device),
        # Straight after work, since an idle GPU may narrow its link to save power.
        **GpuHealth(_uuid(index)).readings(),
    )


def _uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


class ErrorWatch:
    """Notes when the error counters of this node's GPUs and ports rise during a burn-in."""

    def __init__(self, gpu_count: int) -> None:
        self._gpus = [GpuHealth(_uuid(index)) for index in range(gpu_count)]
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
