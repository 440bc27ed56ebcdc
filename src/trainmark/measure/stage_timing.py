"""The `diagnose` task: times each stage of a step alone, and then all of them together."""

import gc
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import torch
import torch.distributed as dist

from trainmark.data.extent import Extent
from trainmark.errors import RunError
from trainmark.files import evict
from trainmark.hardware.device import set_precision, synchronize
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure.diagnosis import Timings
from trainmark.measure.meter import Meter
from trainmark.plan.frozen import Precision
from trainmark.plan.plan import Plan


def read_cold(extents: Sequence[Extent], readers: int, seconds: float) -> tuple[float, float]:
    """Samples and bytes a second, with as many reads at once as the loader makes."""
    for path in {extent.path for extent in extents}:
        evict(path)
    started = time.perf_counter()

    def read(extent: Extent) -> tuple[float, int]:
        if time.perf_counter() - started > seconds:
            return 0, 0
        with open(extent.path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(extent.offset)
            return extent.samples, len(file.read(extent.length))

    with ThreadPoolExecutor(readers) as pool:
        samples, sizes = zip(*pool.map(read, extents), strict=True)
    elapsed = time.perf_counter() - started
    return sum(samples) / elapsed, sum(sizes) / elapsed


# Evaluating a sample takes about a third of the time of training on one.
_EVALUATION_SHARE = 1 / 3
_STORAGE_SAMPLES = 8192
_MOST_REDUCED = 2**29


def time_stages(plan: Plan, ranks: Ranks, seconds: float) -> Timings:
    """`plan` must not accumulate: that is added by calculation, since one real step can be long."""
    return _Stages(plan, ranks, seconds).measure()


class _Stages:
    def __init__(self, plan: Plan, ranks: Ranks, seconds: float) -> None:
        self._plan, self._ranks, self._seconds = plan, ranks, seconds

    def measure(self) -> Timings:
        plan = self._plan
        meter = Meter(plan, self._ranks, StopRequest())
        timings = Timings(train_samples=plan.recipe.train_samples)
        timings.compute_s, timings.update_s = self._compute(meter)
        timings.all_reduce_s = self._all_reduce(meter)
        with closing(meter.workload):
            if plan.data or plan.options.quick:
                self._with_data(meter, timings)
            else:
                timings.together_s = self._together(meter, meter.made_up.train_batches(0))
        del meter
        gc.collect()
        if mixed := self._mixed_precision():
            timings.mixed_precision = mixed
            timings.mixed_compute_s, _ = self._compute(
                Meter(plan.replace(precision=mixed), self._ranks, StopRequest())
            )
            set_precision(plan.precision)
        return timings

    def _with_data(self, meter: Meter, timings: Timings) -> None:
        workload, ranks = meter.workload, self._ranks
        started = time.perf_counter()
        data = workload.open_data()
        timings.open_s, timings.train_samples = time.perf_counter() - started, data.train_samples
        extents = workload.stored_samples(_STORAGE_SAMPLES)
        timings.workers = max(1, workload.loader_workers(6))
        self._announce("storage alone, cold")
        own = read_cold(extents, timings.workers, self._seconds) if extents else None
        if found := [rates for rates in ranks.gather(own) if rates and rates[0]]:
            timings.storage_s = self._plan.batch_size / min(samples for samples, _ in found)
            timings.storage_bytes_per_s = sum(size for _, size in found)
        with closing(workload.train_batches(0)) as batches:
            self._announce("loader alone")
            timings.loader_s = self._per_call(
                lambda count: deque(itertools.islice(batches, count), maxlen=0),
                warm=2 * timings.workers,
            )
            timings.together_s = self._together(meter, batches)
        per_sample_s = timings.compute_s * _EVALUATION_SHARE / self._plan.recipe.global_batch_size
        timings.evaluation_s = data.eval_samples * per_sample_s
        if timings.evaluation_s < 2 * self._seconds:
            self._announce("one evaluation")
            started = time.perf_counter()
            meter.trainer.evaluate()
            timings.evaluation_s, timings.evaluation_measured = time.perf_counter() - started, True

    def _compute(self, meter: Meter) -> tuple[float, float]:
        """Forward and backward without the exchange of gradients, and the optimizer's step."""
        trainer, batches = meter.trainer, meter.made_up.train_batches(0)
        self._announce(f"compute alone, in {meter.workload.plan.precision}")
        update_s = [0.0]

        def work(count: int) -> None:
            for _ in range(count):
                trainer.accumulate(next(batches), is_last=False)
            synchronize(self._ranks.device)
            started = time.perf_counter()
            trainer.update()
            synchronize(self._ranks.device)
            update_s[0] = time.perf_counter() - started

        return self._per_call(work, minus=lambda: update_s[0]), max(self._ranks.gather(update_s[0]))

    def _all_reduce(self, meter: Meter) -> float:
        if self._ranks.world_size == 1:
            return 0.0
        self._announce("all-reduce alone")
        size = sum(own.numel() for own in meter.trainer.model.parameters() if own.requires_grad)
        # A sharded model's gradient fits on no device, but it makes about as much traffic.
        gradients = torch.zeros(min(size, _MOST_REDUCED), device=self._ranks.device)
        seconds = self._per_call(
            lambda count: [dist.all_reduce(gradients) for _ in range(count)], share=0.25
        )
        return seconds * size / len(gradients)

    def _together(self, meter: Meter, batches: Iterator[Any]) -> float:
        def work(count: int) -> None:
            if ending := meter.time_steps(count, batches)[1]:
                raise RunError(ending[1])

        self._announce("everything together")
        return self._per_call(work, warm=2)

    def _per_call(
        self,
        work: Callable[[int], object],
        warm: int = 1,
        share: float = 1,
        minus: Callable[[], float] = lambda: 0.0,
    ) -> float:
        """Seconds for one unit of `work` on the slowest rank. All ranks do the same counts."""

        def timed(count: int) -> float:
            self._ranks.barrier()
            started = time.perf_counter()
            work(count)
            synchronize(self._ranks.device)
            return max(self._ranks.gather(time.perf_counter() - started - minus()))

        timed(warm if self._ranks.device.type == "cpu" else max(warm, 3))
        count, budget_s = 1, self._seconds * share
        # A loader's queue makes the first few look instant, so the count grows until time is spent.
        while (seconds := timed(count)) < budget_s / 2 and count < 100_000:
            to_fill_budget = count * budget_s * 0.7 / max(seconds, 1e-6)
            count = int(min(8 * count, max(2 * count, to_fill_budget)))
        return seconds / count

    def _mixed_precision(self) -> Precision | None:
        if self._plan.precision not in ("fp32", "tf32"):
            return None
        if self._ranks.device.type == "cuda":
            is_ampere = torch.cuda.is_bf16_supported(including_emulation=False)
            return "bf16" if is_ampere else "fp16"
        # Emulated, bf16 on a CPU can be a hundred times slower.
        is_native = all(self._ranks.gather(torch.cpu._is_avx512_bf16_supported()))
        return "bf16" if is_native else None

    def _announce(self, stage: str) -> None:
        if self._ranks.is_main:
            print(f"Timing {stage}.", file=sys.stderr, flush=True)
        self._ranks.barrier()
