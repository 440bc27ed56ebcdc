"""The `throughput` task: timed steps, for each of several precisions and batches."""

import gc
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from trainmark.errors import RunError
from trainmark.hardware.device import autocast, peak_flops_of
from trainmark.launch.inventory import describe_system
from trainmark.launch.ranks import JoinedRanks, Ranks
from trainmark.launch.stall_guard import guarding
from trainmark.measure.meter import Meter, peak_memory_bytes, proc_bytes, reset_peak_memory
from trainmark.measure.sweep import Pace, Variant
from trainmark.plan.departures import (
    Departure,
    DepartureCode,
)
from trainmark.plan.plan import Plan
from trainmark.records.measurement import FailedMeasurement, GpuReadings, Measurement, StepTimes
from trainmark.records.statistics import SLOWDOWN_WINDOW, ratios_to_peers, slowdown, spread
from trainmark.train.clock import Clock
from trainmark.train.loop import Ending
from trainmark.train.observers.optional import optional_observers
from trainmark.train.observers.telemetry import GpuTelemetry
from trainmark.train.out_of_memory import explain_out_of_memory, is_out_of_memory
from trainmark.train.state import RunState
from trainmark.train.summary import describe_rank, summarise
from trainmark.wording import format_rate

_LARGEST = 4096
# For the loader's buffers, and for batches longer than the ones tried.
_HEADROOM = {"cuda": 0.9, "cpu": 0.4}


def largest_batch(meter: Meter, plan: Plan, ranks: Ranks) -> int:
    if ranks.device.type == "cuda":
        size = largest_fitting(lambda size: all(ranks.gather(meter.trainer.fits(size))))
    else:
        # Linux kills a process that tries too much, so the limit is calculated.
        free_bytes = proc_bytes("/proc/meminfo", "MemAvailable") // plan.devices
        size = min(ranks.gather(free_bytes // _bytes_per_sample(meter)))
    if not size:
        raise RunError("Not even one sample fits. Stop whatever else uses the device.")
    size = min(_LARGEST, int(size * _HEADROOM[ranks.device.type]))
    return size - size % 8 if size >= 16 else max(1, size)


def largest_fitting(fits: Callable[[int], bool]) -> int:
    """Doubles, then bisects to within a thirtieth."""
    good, bad = 0, 2
    while bad <= 2 * _LARGEST and fits(bad):
        good, bad = bad, 2 * bad
    while bad <= 2 * _LARGEST and bad - good > max(1, good // 30):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good


def _bytes_per_sample(meter: Meter) -> int:
    """What the forward pass keeps for the backward pass."""
    workload, model, kept = meter.workload, meter.trainer.model, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    saving = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with saving, autocast(workload.device, workload.plan.precision):
        workload.loss(model, workload.synthetic_batch(4, 0))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return max(1, sum(kept.values()) // 4)


_SLOWDOWN_FROM = 0.05


def time_variants(
    variants: list[Variant], ranks: JoinedRanks, pace: Pace, command: list[str]
) -> list[Measurement | FailedMeasurement]:
    """Measure one variant after another on these ranks, until a signal asks them to stop."""
    measurements: list[Measurement | FailedMeasurement] = []
    # A sweep goes on past a batch that is too large, so all ranks must agree that it is.
    checks_fit = len(variants) > 1 and ranks.device.type == "cuda"
    with guarding(ranks) as stop:
        for plan, finds_batch in variants:
            if finds_batch:
                # A batch that fits in eager code still fits if a fused kernel is turned down.
                eager = plan.replace(options=plan.options.replace(kernels="plain"))
                plan = _with_batch(plan, largest_batch(Meter(eager, ranks, stop), plan, ranks))
            gc.collect()
            torch.cuda.empty_cache()
            meter = Meter(plan, ranks, stop)
            if checks_fit and not all(ranks.gather(meter.trainer.fits(plan.batch_size))):
                measurements.append(_out_of_memory(plan))
            else:
                measurements.append(measure_throughput(meter, pace, command))
            del meter  # or the next variant would find this model still in memory
            if ranks.sum([stop.is_set])[0]:
                break
    return measurements


def measure_plan(plan: Plan, ranks: JoinedRanks, pace: Pace) -> Measurement:
    """Build the plan's model on these ranks, and measure its throughput."""
    with guarding(ranks) as stop:
        gc.collect()
        torch.cuda.empty_cache()
        return measure_throughput(Meter(plan, ranks, stop), pace, [])


def _out_of_memory(plan: Plan) -> FailedMeasurement:
    return FailedMeasurement(
        benchmark=plan.benchmark.name,
        status="failed",
        message="Out of memory.",
        world_size=plan.world_size,
        device_count=plan.device_count,
        precision=plan.precision,
        batch_size=plan.batch_size,
    )


def _with_batch(plan: Plan, size: int) -> Plan:
    return plan.replace(
        batch_size=size,
        accumulation=1,
        recipe=plan.recipe.rescaled(size * plan.layout.data_parallel_size),
    )


def measure_throughput(meter: Meter, pace: Pace, command: list[str]) -> Measurement:
    """Time the meter's training steps, on the plan's data or else on synthetic data."""
    plan = meter.workload.plan
    source = meter.workload if plan.data else meter.synthetic
    try:
        with closing(meter.workload):
            timing = _Timing(meter, RunState(meter.workload.seed, 0, data=source.open_data()))
            with closing(source.train_batches(0)) as batches:
                return timing.run(batches, pace, command)
    except Exception as error:
        if is_out_of_memory(error):
            raise explain_out_of_memory(error, plan, meter.trainer) from None
        raise


class _Timing:
    def __init__(self, meter: Meter, state: RunState) -> None:
        self._meter, self._state = meter, state
        self._plan, self._ranks = meter.workload.plan, meter.workload.ranks
        self._clock = Clock(self._ranks.device)
        self._telemetry = GpuTelemetry(self._plan, self._ranks)
        self._rates: list[float] = []
        self._ends_s: list[float] = []

    def run(self, batches: Iterator[Any], pace: Pace, command: list[str]) -> Measurement:
        steps, repeats = pace.steps, pace.repeats
        meter, plan, ranks, clock = self._meter, self._plan, self._ranks, self._clock
        flops = meter.flops_per_sample(batches)
        _, ending = meter.time_steps(pace.warmup_steps, batches)
        if pace.repeat_s and not ending:
            steps = meter.steps_that_take(pace.repeat_s, batches)
        reset_peak_memory(ranks.device)
        observers = optional_observers(plan, plan.options.out) if ranks.is_main else []
        loop = meter.loop(self._state, clock, observers)
        self._telemetry.start(lambda: clock.elapsed_s)
        ranks.barrier()
        clock.start()
        for repeat in range(1, repeats + 1) if repeats else itertools.count(1):
            before_s = clock.elapsed_s
            if ending := ending or loop.train_until(repeat * steps, batches):
                break
            self._rates.append(steps * plan.recipe.global_batch_size / (clock.elapsed_s - before_s))
            self._ends_s.append(clock.elapsed_s)
            if ranks.is_main and repeats != 1:
                self._show_rate()
            if pace.duration_s and ranks.sum([clock.elapsed_s >= pace.duration_s])[0]:
                break
        clock.stop()
        for observer in observers:
            observer.close()
        if not repeats and ending and ending[0] == "interrupted":
            ending = None
        return self._describe(ending or ("success", ""), flops, command)

    def _show_rate(self) -> None:
        unit, rate = self._plan.benchmark.manifest.sample_unit, self._rates[-1]
        slower = 1 - rate / statistics.median(self._rates[:SLOWDOWN_WINDOW])
        line = f"after {self._clock.elapsed_s:,.0f} s: {format_rate(rate)} {unit}/s total"
        if slower > _SLOWDOWN_FROM:
            line += f", {slower:.0%} slower than at first"
        print(f"{line}\n{self._telemetry.view()}".strip(), file=sys.stderr, flush=True)

    def _describe(self, ending: Ending, flops: float, command: list[str]) -> Measurement:
        plan, ranks, clock = self._plan, self._ranks, self._clock
        state, rates = self._state, self._rates
        assert state.data is not None
        energy_j = self._telemetry.finish(None)
        own = describe_rank(plan, clock, state.step)
        per_rank = ranks.gather(own | {"peak_memory_gb": peak_memory_bytes(ranks.device) / 2**30})
        system = describe_system(plan, ranks)
        result = summarise(
            plan.replace(recipe=plan.recipe.replace(targets={})),
            state,
            clock,
            ending[0],
            [
                Departure(
                    DepartureCode.THROUGHPUT_ONLY,
                    "a throughput measurement does not train to a target",
                )
            ],
            energy_j,
            self._meter.trainer.kernels.describe(),
            flops / peak if (peak := peak_flops_of(ranks.device, plan.precision)) else None,
            message=ending[1],
            model=self._meter.workload.model_name,
            ranks=per_rank,
            transport=system.transport,
            command=command,
            data=asdict(state.data),
        )
        speeds = {rank: row["forward_samples_per_s"] or 0 for rank, row in enumerate(per_rank)}
        ratios = ratios_to_peers(speeds)
        slowest_rank = min(ratios, key=ratios.__getitem__)
        first_loss = self._meter.first_loss.value
        return Measurement(
            **dict(result) | {"loader": plan.loader if plan.data else "synthetic"},
            device_name=system.devices[0].name,
            step_time_s=_percentiles(clock.step_times_s),
            repeat_samples_per_s=tuple(rates),
            repeat_ends_s=tuple(self._ends_s),
            started_ms=clock.start_ms,
            first_loss=first_loss if first_loss is None or math.isfinite(first_loss) else None,
            settings=plan.options.settings,
            typical_readings=tuple(GpuReadings(**gpu) for gpu in self._telemetry.typical),
            spread=spread(rates),
            slowdown=slowdown(rates),
            throttled_by=tuple(self._telemetry.throttled_by),
            peak_memory_gb=max(rank["peak_memory_gb"] for rank in per_rank),
            flops_per_s=flops * result.samples_per_s,
            slowest_rank=slowest_rank,
            slowest_rank_ratio=ratios[slowest_rank],
        )


def _percentiles(step_times_s: Sequence[float]) -> StepTimes:
    if not step_times_s:
        return StepTimes()
    p50, p90, p99, longest = np.percentile(step_times_s, [50, 90, 99, 100]).tolist()
    return StepTimes(p50=p50, p90=p90, p99=p99, max=longest)
