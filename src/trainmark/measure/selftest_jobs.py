"""What a `selftest` does in each of its processes."""

import faulthandler
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from trainmark.files import write_json
from trainmark.hardware import toolchain
from trainmark.hardware.health import GpuHealth
from trainmark.hardware.system import describe_device, describe_node, versions
from trainmark.kernels.choice import KernelDispatcher
from trainmark.kernels.self_check import OUT_OF_TIME
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure import probes
from trainmark.measure.meter import Meter
from trainmark.measure.sweep import Pace
from trainmark.measure.throughput import measure_throughput
from trainmark.plan.plan import Plan
from trainmark.train.tensor_shards import keeping_weights
from trainmark.train.tuning.tuner import BUDGET_S, TuningOptions
from trainmark.train.tuning.whole_step import Implementation, WholeStep

#: These name the machine or its owner, so they stay out of a file that is meant to be sent.
_PRIVATE_KEYS = ("host", "rank", "cpus", "serial")
_KEPT_FIGURES = (
    *("samples_per_s", "sample_unit", "tokens_per_s", "spread", "step_time_s", "share_of_peak"),
    *("peak_memory_gb", "first_loss", "typical_readings", "throttled_by", "kernels"),
)
_REPEATS, _REPEAT_S = 3, {"cuda": 2.0, "cpu": 0.5}
_COSTLIEST_KERNELS, _KERNEL_NAME_CHARACTERS = 30, 200
# The last lap of the race may be a long compilation, and the timing comes after that.
_SHARE_FOR_THE_RACE = 1 / 3
_STACK_AHEAD_S = 1


@contextmanager
def leaving_a_stack(file: Path, deadline: float) -> Iterator[None]:
    """Write where the process was if it crashes, or just before it is killed at `deadline`."""
    main = threading.main_thread().ident
    with file.open("w") as stack:

        def write_stack() -> None:
            traceback.print_stack(sys._current_frames().get(main or 0), file=stack)
            stack.flush()

        # Not `dump_traceback_later`: it reads frames without the GIL, and can crash the process.
        timer = threading.Timer(deadline - _STACK_AHEAD_S - time.monotonic(), write_stack)
        timer.start()
        faulthandler.enable(stack, all_threads=False)
        try:
            yield
        finally:
            timer.cancel()
            faulthandler.enable(sys.stderr)


def describe_machine(plan: Plan, ranks: Ranks, out: Path) -> None:
    device, software = ranks.device, versions()
    with suppress(ImportError):
        software["triton"] = import_module("triton").__version__
    card = describe_device(ranks.rank, device)
    if device.type == "cuda" and not torch.version.hip:
        card |= GpuHealth(str(torch.cuda.get_device_properties(device).uuid)).readings()
    entry: dict[str, Any] = {
        "status": "measured",
        "versions": software,
        "node": _without_private(describe_node()),
        "device": _without_private(card),
        "compiler_lacks": toolchain.missing() or None,
        "matmul_tflops": {plan.precision: probes.matmul_flops(device, plan.precision) / 1e12},
        "copy_gb_per_s": probes.copy_bandwidth(device) / 1e9,
    }
    if not probes.multiplies_correctly(device):
        entry |= {"status": "wrong", "wrong": ["a matmul of whole numbers"]}
    write_json(out, entry)


def _without_private(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _PRIVATE_KEYS}


def measure_variant(plan: Plan, ranks: Ranks, out: Path, deadline: float) -> None:
    """Write the row again after each part, so that a crash or a time-out keeps the earlier ones."""
    started = time.monotonic()
    budget_s = min(BUDGET_S, (deadline - started) * _SHARE_FOR_THE_RACE)
    search = TuningOptions(None, budget_s, lambda kernels: write_json(out, _verdicts(kernels)))
    meter = Meter(plan, ranks, StopRequest(), search)
    if plan.compile:
        _compare_with_eager(meter)
    entry = _verdicts(meter.trainer.kernels)
    entry["set_up_s"] = round(time.monotonic() - started, 1)
    if plan.compile and (last := entry["implementations"][-1])["verdict"] != "right":
        # There is nothing to give way to, and the speed of wrong code means nothing.
        error = last.get("why") or "The compiled step gives other values than the eager one."
        write_json(out, entry | {"status": "wrong" if entry["wrong"] else "failed", "error": error})
        return
    write_json(out, entry)

    pace = Pace(meter.made_up.pool_size + 2, 1, _REPEATS, _REPEAT_S[ranks.device.type])
    result = measure_throughput(meter, pace, [])
    if result.status != "success":
        wrong = [*entry["wrong"], "the loss"]
        write_json(out, entry | {"status": "wrong", "wrong": wrong, "error": result.message})
        return
    entry |= result.model_dump(include={*_KEPT_FIGURES})
    write_json(out, entry)
    write_json(out, entry | {"costliest_kernels": _costliest_kernels(meter)})


def _verdicts(kernels: KernelDispatcher) -> dict[str, Any]:
    """Code that this GPU could run, but for the time or a compiler, is `unchecked`."""
    evidence = kernels.describe_checks()
    found = [*evidence["operators"], *evidence["implementations"]]
    wrong = [item["name"] for item in found if item["verdict"] == "wrong"]
    hindrances = OUT_OF_TIME, toolchain.missing()
    unchecked = [item["name"] for item in found if item.get("why") in hindrances]
    status = "wrong" if wrong else "partly checked" if unchecked else "measured"
    return {"status": status, "wrong": wrong, "unchecked": unchecked, **evidence}


def _compare_with_eager(meter: Meter) -> None:
    trainer = meter.trainer
    put_weights_back = keeping_weights(trainer.model)
    step = WholeStep(meter.workload, trainer.model, trainer.kernels.context)
    implementation = Implementation(trainer.model, {})
    with torch.compiler.set_stance("force_eager"):
        eager = step.examine("eager step", lambda: implementation)
    trainer.kernels.step_checks["eager"] = eager
    if eager.is_right:
        compiled = step.examine("compiled step", lambda: implementation)
        trainer.kernels.step_checks["compiled"] = compiled
    put_weights_back()


def _costliest_kernels(meter: Meter) -> list[dict[str, Any]]:
    """Of one step: the GPU's kernels, or on a CPU torch's operations."""
    batches = meter.made_up.train_batches(0)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # above all of the profiler's own messages
    with profile() as profiled:
        meter.time_steps(1, batches)
    events = profiled.key_averages()
    if meter.workload.device.type == "cuda":
        on_gpu = (event for event in events if event.device_type == DeviceType.CUDA)
        costs = [(event.self_device_time_total, event.key, event.count) for event in on_gpu]
    else:
        costs = [(event.self_cpu_time_total, event.key, event.count) for event in events]
    return [
        {
            "name": name[:_KERNEL_NAME_CHARACTERS],
            "ms": round(microseconds / 1000, 3),
            "calls": calls,
        }
        for microseconds, name, calls in sorted(costs, reverse=True)[:_COSTLIEST_KERNELS]
    ]
