"""Does one job on one rank, with the same code as `throughput` and `doctor`."""

import os
import threading
import time
from contextlib import ExitStack
from typing import Any, Self

import torch

from trainmark.accept.evidence import ALL_REDUCE, OTHER_MODEL, SURVEY, Measurement, NewError
from trainmark.accept.jobs import Job, Request
from trainmark.errors import InputError, RunError
from trainmark.hardware.affinity import core_shares, move_to, pci_address
from trainmark.hardware.device import claim_device
from trainmark.hardware.health import GpuHealth, read_ports
from trainmark.hardware.system import describe_node, versions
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
from trainmark.records.acceptance import Device, Node
from trainmark.wording import counted

#: Twice, to tell a device that is wrong from steps that never repeat.
_SEEDED_RUNS = 2


def survey(plan: Plan, asked: int | None) -> Node:
    """`plan` is for one device, and `asked` is `--devices`."""
    device, _ = claim_device(plan, Placement())
    described, is_cpu = describe_node(), device.type == "cpu"
    if is_cpu:
        wanted, devices = asked, _cpu_shares(asked or 1, described["cpu"])
    else:
        wanted = asked or (plan.platform.devices if plan.options.platform else None)
        found = torch.cuda.device_count()
        shares = core_shares(min(found, wanted or found), near_gpus=True)
        devices = [_gpu(index, cores, plan) for index, cores in enumerate(shares)]
    return Node(
        is_cpu=is_cpu,
        processor=described["cpu"],
        memory_gb=described["memory_gb"],
        versions={**versions(), "kernel": described["kernel"]},
        devices=tuple(devices),
        wanted_devices=wanted,
        ports=tuple(read_ports()),
    )


def gpu_uuids(node: Node) -> tuple[str, ...]:
    gpus = () if node.is_cpu else node.devices
    return tuple(str(torch.cuda.get_device_properties(gpu.index).uuid) for gpu in gpus)


def _cpu_shares(count: int, processor: str) -> list[Device]:
    if count > (owned := len(os.sched_getaffinity(0))):
        raise InputError(f"It has {counted(owned, 'core')} for {count} devices. Lower --devices.")
    # The order of a sum depends on the number of threads.
    torch.set_num_threads(1)
    devices, cpu = [], torch.device("cpu")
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


def _gpu(index: int, cores: set[int], plan: Plan) -> Device:
    device, gpu = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    torch.cuda.set_device(device)
    precision = plan.platform.fastest_precision
    outcomes = [probes.seeded_outcome(device, precision) for _ in range(_SEEDED_RUNS)]
    return Device(
        index=index,
        name=gpu.name,
        cores=tuple(sorted(cores)),
        pci_address=pci_address(index),
        seeded_outcomes=tuple(outcomes),
        multiplies_correctly=probes.multiplies_correctly(device),
        # Straight after work, since an idle GPU may narrow its link to save power.
        **GpuHealth(str(gpu.uuid)).readings(),
    )


_EVERY_S = 5
#: A device's index, or None for a port; and what is counted.
_Counter = tuple[int | None, str]


class ErrorWatch:
    def __init__(self, gpu_count: int) -> None:
        uuids = (str(torch.cuda.get_device_properties(index).uuid) for index in range(gpu_count))
        self._gpus = [GpuHealth(uuid) for uuid in uuids]
        self._first, self._is_over = self._counts(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="errors", daemon=True)
        #: The first rise of each counter.
        self.errors: dict[_Counter, NewError] = {}

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._look()

    def _counts(self) -> dict[_Counter, int]:
        counts: dict[_Counter, int | None] = {}
        for index, gpu in enumerate(self._gpus):
            counts[index, "an uncorrected ECC error"] = gpu.ecc_errors()
        for port in read_ports():
            counts[None, f"a link error on {port.name}"] = port.link_errors
        return {counter: count for counter, count in counts.items() if count is not None}

    def _watch(self) -> None:
        while not self._is_over.wait(_EVERY_S):
            self._look()

    def _look(self) -> None:
        for (device, what), count in self._counts().items():
            if count > self._first.get((device, what), count):
                error = NewError(time_ms=int(time.time() * 1000), device=device, what=what)
                self.errors.setdefault((device, what), error)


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
