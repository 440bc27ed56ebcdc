"""The ranks' part of `throughput`: it times training steps, and makes a `Measurement` of them."""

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

from trainmark.errors import DoesNotFitError
from trainmark.hardware.device import autocast, peak_flops_of
from trainmark.launch.inventory import describe_system
from trainmark.launch.progress import note_progress, noting_progress
from trainmark.launch.ranks import JoinedRanks
from trainmark.launch.signals import StopRequest
from trainmark.launch.stall_guard import guarding
from trainmark.measure.meter import Meter, peak_memory_bytes, proc_bytes, reset_peak_memory
from trainmark.measure.sweep import Pace
from trainmark.measure.variants import Variant
from trainmark.plan.departures import Departure, DepartureCode
from trainmark.plan.plan import Plan
from trainmark.records.measurement import GpuReadings, Measurement, StepTimes
from trainmark.records.result import Status
from trainmark.records.statistics import SLOWDOWN_WINDOW, ratios_to_peers, slowdown, spread
from trainmark.train.clock import Clock
from trainmark.train.loop import Ending, Loop
from trainmark.train.observers.metrics import optional_observers
from trainmark.train.observers.telemetry import GpuTelemetry
from trainmark.train.out_of_memory import explain_out_of_memory, is_out_of_memory
from trainmark.train.state import RunState
from trainmark.train.summary import describe_rank, summarise
from trainmark.train.tuning.tuner import TuningOptions
from trainmark.wording import format_throughput

#: A repeat's line on the terminal mentions a slowdown of more than this fraction.
_NOTABLE_SLOWDOWN = 0.05
_LARGEST_BATCH = 4096
#: The fraction of the largest batch that `auto` uses. The rest is left for the loader's buffers,
#: and for batches with longer samples than those tried.
_USABLE_FRACTION = {"cuda": 0.9, "cpu": 0.4}
_NOT_TO_A_TARGET = Departure(
    DepartureCode.THROUGHPUT_ONLY, "a throughput measurement does not train to a target"
)


def time_variant(
    variant: Variant, ranks: JoinedRanks, pace: Pace, command: list[str]
) -> Measurement:
    """Build a variant's model on these ranks, and measure its throughput."""
    plan = variant.plan
    with guarding(ranks) as stop:
        if variant.finds_batch:
            # A batch that fits in eager code still fits if a fused kernel is turned down.
            eager = plan.replace(options=plan.options.replace(kernels="plain"))
            plan = plan.with_batch_size(largest_batch(_build_meter(eager, ranks, stop)))
            gc.collect()
            torch.cuda.empty_cache()
            note_progress()
        meter = _build_meter(plan, ranks, stop)
        measured = measure_throughput(meter, pace, command)
        if plan.options.quick or not measured.is_timed:
            return measured
        # The forecast needs it, since a run with gradient accumulation updates less often.
        return measured.replace(update_s=meter.time_update())


def _build_meter(plan: Plan, ranks: JoinedRanks, stop: StopRequest) -> Meter:
    try:
        return Meter(plan, ranks, stop)
    except Exception as error:
        if is_out_of_memory(error):
            raise explain_out_of_memory(error, plan, None) from None
        raise


def measure_plan(plan: Plan, ranks: JoinedRanks, pace: Pace, tuning: TuningOptions) -> Measurement:
    """Build the plan's model on these ranks, and measure its throughput."""
    with guarding(ranks) as stop:
        gc.collect()
        torch.cuda.empty_cache()
        return measure_throughput(Meter(plan, ranks, stop, tuning), pace, [])


def measure_throughput(meter: Meter, pace: Pace, command: list[str]) -> Measurement:
    """Time the meter's training steps, on the plan's data or else on synthetic data."""
    plan = meter.workload.plan
    source = meter.workload if plan.data else meter.synthetic
    try:
        with closing(meter.workload):
            timing = _Timing(meter, RunState(meter.workload.seed, 0, data=source.open_data()))
            with closing(source.train_batches(0)) as batches:
                return timing.run(noting_progress(batches), pace, command)
    except Exception as error:
        if is_out_of_memory(error):
            raise explain_out_of_memory(error, plan, meter.trainer) from None
        raise


class _Timing:
    """The warm-up and the timed repeats of one measurement."""

    def __init__(self, meter: Meter, state: RunState) -> None:
        self._meter = meter
        self._state = state
        self._plan = meter.workload.plan
        self._ranks = meter.workload.ranks
        self._clock = Clock(self._ranks.device)
        self._telemetry = GpuTelemetry(self._plan, self._ranks)
        self._throughputs: list[float] = []
        self._ends_s: list[float] = []

    def run(self, batches: Iterator[Any], pace: Pace, command: list[str]) -> Measurement:
        meter, plan, ranks, clock = self._meter, self._plan, self._ranks, self._clock
        flops_per_sample = meter.flops_per_sample(batches)
        _, ending = meter.time_steps(pace.warmup_steps, batches)
        if pace.repeat_s and not ending:
            pace = pace._replace(steps=meter.steps_that_take(pace.repeat_s, batches))
        reset_peak_memory(ranks.device)
        observers = optional_observers(plan, plan.options.out) if ranks.is_main else []
        loop = meter.loop(self._state, clock, observers)
        self._telemetry.start(lambda: clock.elapsed_s)
        ranks.barrier()
        clock.start()
        if not ending:
            ending = self._time_repeats(loop, batches, pace)
        clock.stop()
        for observer in observers:
            observer.close()
        status, message = ending or ("success", "")
        if status == "interrupted" and pace.repeats is None:
            status, message = "success", ""  # a signal is how a burn-in is meant to end
        return self._to_measurement(status, message, flops_per_sample, command)

    def _time_repeats(self, loop: Loop, batches: Iterator[Any], pace: Pace) -> Ending | None:
        """Note each repeat's throughput, and return the ending if training ended early."""
        clock = self._clock
        samples = pace.steps * self._plan.recipe.global_batch_size
        numbers = range(1, pace.repeats + 1) if pace.repeats else itertools.count(1)
        for number in numbers:
            before_s = clock.elapsed_s
            if ending := loop.train_until(number * pace.steps, batches):
                return ending
            self._throughputs.append(samples / (clock.elapsed_s - before_s))
            self._ends_s.append(clock.elapsed_s)
            if self._ranks.is_main and pace.repeats != 1:
                self._show_last_repeat()
            # By each rank's own record, or a burn-in could seem to have been cut short.
            if pace.duration_s and not self._ranks.sum([self._ends_s[-1] < pace.duration_s])[0]:
                break
        return None

    def _show_last_repeat(self) -> None:
        throughput = self._throughputs[-1]
        unit = self._plan.benchmark.manifest.sample_unit
        line = (
            f"after {self._clock.elapsed_s:,.0f} s: {format_throughput(throughput)} {unit}/s total"
        )
        shortfall = 1 - throughput / statistics.median(self._throughputs[:SLOWDOWN_WINDOW])
        if shortfall > _NOTABLE_SLOWDOWN:
            line += f", {shortfall:.0%} slower than at first"
        print(f"{line}\n{self._telemetry.view()}".strip(), file=sys.stderr, flush=True)

    def _to_measurement(
        self, status: Status, message: str, flops_per_sample: float, command: list[str]
    ) -> Measurement:
        plan, ranks, clock, state = self._plan, self._ranks, self._clock, self._state
        assert state.data is not None
        energy_j = self._telemetry.finish(None)
        rank_figures = describe_rank(plan, clock, state.step)
        rank_figures["peak_memory_gb"] = peak_memory_bytes(ranks.device) / 2**30
        per_rank = ranks.gather(rank_figures)
        system = describe_system(plan, ranks)
        peak_flops = peak_flops_of(ranks.device, plan.precision)
        result = summarise(
            plan.replace(recipe=plan.recipe.replace(targets={})),
            state,
            clock,
            status,
            [_NOT_TO_A_TARGET],
            energy_j,
            self._meter.trainer.kernels.describe(),
            flops_per_sample / peak_flops if peak_flops else None,
            message=message,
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
        if first_loss is not None and not math.isfinite(first_loss):
            first_loss = None
        loader = plan.loader if plan.data else "synthetic"
        return Measurement(
            **dict(result, loader=loader),
            device_name=system.devices[0].name,
            gpu=system.gpu_kind,
            step_time_s=_percentiles(clock.step_times_s),
            repeat_samples_per_s=tuple(self._throughputs),
            repeat_ends_s=tuple(self._ends_s),
            started_ms=clock.start_ms,
            first_loss=first_loss,
            settings=plan.options.settings,
            typical_readings=tuple(GpuReadings(**gpu) for gpu in self._telemetry.typical),
            spread=spread(self._throughputs),
            slowdown=slowdown(self._throughputs),
            throttled_by=tuple(self._telemetry.throttled_by),
            peak_memory_gb=max(rank["peak_memory_gb"] for rank in per_rank),
            flops_per_s=flops_per_sample * result.samples_per_s,
            slowest_rank=slowest_rank,
            slowest_rank_ratio=ratios[slowest_rank],
        )


def _percentiles(step_times_s: Sequence[float]) -> StepTimes:
    if not step_times_s:
        return StepTimes()
    p50, p90, p99, longest = np.percentile(step_times_s, [50, 90, 99, 100]).tolist()
    return StepTimes(p50=p50, p90=p90, p99=p99, max=longest)


def largest_batch(meter: Meter) -> int:
    """Return the largest batch size that fits on every rank with room to spare."""
    plan, ranks = meter.workload.plan, meter.workload.ranks
    if ranks.device.type == "cuda":
        size = largest_fitting(lambda size: all(ranks.gather(meter.trainer.fits(size))))
    else:
        # Linux kills a process that tries too much, so the limit is calculated.
        free_bytes = proc_bytes("/proc/meminfo", "MemAvailable") // plan.devices
        size = min(ranks.gather(free_bytes // _activation_bytes_per_sample(meter)))
    if not size:
        raise DoesNotFitError("Not even one sample fits. Stop whatever else uses the device.")
    size = min(_LARGEST_BATCH, int(size * _USABLE_FRACTION[ranks.device.type]))
    return size - size % 8 if size >= 16 else max(1, size)


def largest_fitting(fits: Callable[[int], bool]) -> int:
    """Find the largest size that fits, to within a thirtieth, by doubling and then bisecting."""
    good, bad = 0, 2
    while fits(bad):
        good, bad = bad, 2 * bad
        if good > _LARGEST_BATCH:
            return good
    while bad - good > max(1, good // 30):
        middle = (good + bad) // 2
        if fits(middle):
            good = middle
        else:
            bad = middle
    return good


def _activation_bytes_per_sample(meter: Meter) -> int:
    """Measure what the forward pass keeps for the backward pass."""
    workload, model = meter.workload, meter.trainer.model
    batch_size = 4
    bytes_by_address: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        bytes_by_address[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    saving = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with saving, autocast(workload.device, workload.plan.precision):
        workload.loss(model, workload.synthetic_batch(batch_size, 0))
    for parameter in model.parameters():
        bytes_by_address.pop(parameter.untyped_storage().data_ptr(), None)
    return max(1, sum(bytes_by_address.values()) // batch_size)
