"""Fit the expected time to other people's results, into platforms/gpus/calibration.json.

It prints how many results the range explains when their kind of GPU is left out of the fit.
Run it when the catalogue, the sets, the throughputs or a benchmark's work change. A test checks.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from trainmark.benchmarks.bert.recipe import EncoderRecipe
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.catalogue import GpuKind, find_kind
from trainmark.plan.options import Options
from trainmark.plan.recipe import Recipe, Work
from trainmark.plan.resolve import resolve
from trainmark.plan.yardsticks.expected import CALIBRATION_FILE, forecast_minutes
from trainmark.plan.yardsticks.outside_throughputs import OutsideThroughput, outside_throughputs
from trainmark.plan.yardsticks.published import PublishedSet, published_sets
from trainmark.plan.yardsticks.step_time import (
    OTHER_BENCHMARKS,
    Calibration,
    Code,
    Demands,
    Step,
    demands_of,
)
from trainmark.records.outlook import judge_throughput
from trainmark.report.score import mlperf_benchmarks

_USUAL_NODE = 8
#: No code beats the peak, and each other demand may be hidden behind the arithmetic.
_PEAK_WEIGHTS = Demands(tensor_core_s=1, plain_arithmetic_s=1, memory_s=0, launches=0, link_s=0)
#: Each end of the range lies a tenth beyond this quantile of its class of code. The slowest
#: portable results had loaders or layouts that trainmark does not use.
_FAST_END, _SLOW_END = (0.01, 0.9), (0.9, 1.1)
#: A result that is off by more than about this share pulls no harder on the fit.
_OUTLIER = 0.2
_LEAST_FOR_A_FACTOR = 20
#: These ran the reference's code, on DeepSpeed.
_PORTABLE_SETS = ("llama2_70b_lora", "JuniperNetworks")
#: Kinds that differ only in their memory vouch for each other, so the second test is the harder.
_GROUPINGS: dict[str, Callable[[GpuKind], object]] = {
    "One kind of GPU": lambda gpu: gpu.name,
    # AMD's GPUs have no compute capability. Only the later of their two generations has fp4.
    "One generation": lambda gpu: (int(gpu.compute_capability or 0), "fp4" in gpu.peak_tflops),
}


class Observation(NamedTuple):
    """A step that somebody ran, and its time."""

    benchmark: str
    step: Step
    seconds: float
    is_tuned: bool
    #: Whether it stands for a whole published set, with its evaluations and its luck.
    is_set: bool


def observed_throughputs() -> Iterator[Observation]:
    for row in outside_throughputs():
        step = Step(
            work=_work_of(row),
            gpu=find_kind(row.gpu),
            precision=row.precision,
            gpus=row.gpus,
            global_batch=row.batch * row.gpus,
            shard_size=_shard_size(row.benchmark, row.gpus),
        )
        seconds = step.global_batch / row.samples_per_s
        yield Observation(row.benchmark, step, seconds, row.is_tuned, is_set=False)


def _shard_size(benchmark: str, gpus: int) -> int:
    return min(gpus, _USUAL_NODE) if _official(benchmark).describe_sharding() else 1


def _work_of(row: OutsideThroughput) -> Work:
    recipe = _official(row.benchmark).replace(model=row.model)
    if isinstance(recipe, EncoderRecipe):
        # Others compute the padding too.
        work = recipe.describe_work_of(row.length)
    elif hasattr(recipe, "eval_resize"):
        work = recipe.replace(image_size=row.length, eval_resize=row.length).describe_work()
    else:
        work = recipe.describe_work()
    assert work, row
    return work


@cache
def _official(benchmark: str) -> Recipe:
    return find_benchmark(benchmark).recipe(quick=False)


def observed_sets() -> Iterator[Observation]:
    """Yield each set as the step time with which our forecast would equal its score."""
    for found in published_sets():
        if found.differs or not found.global_batch:
            continue
        name, gpu = mlperf_benchmarks()[found.benchmark].name, find_kind(found.gpu)
        step = Step(
            work=_official(name).describe_work(),
            gpu=gpu,
            precision=_precision_of(found, gpu),
            gpus=found.gpus,
            global_batch=found.global_batch,
            shard_size=_shard_size(name, found.gpus),
        )
        samples_per_s = _minutes_at_one_sample_a_second(name, found.global_batch) / found.minutes
        is_tuned = (found.benchmark, found.submitter) != _PORTABLE_SETS
        yield Observation(name, step, step.global_batch / samples_per_s, is_tuned, is_set=True)


def _precision_of(found: PublishedSet, gpu: GpuKind) -> str:
    """Take a set that does not say to have the lowest precision that its round used."""
    peers = (
        s for s in published_sets() if (s.benchmark, s.round) == (found.benchmark, found.round)
    )
    used = {found.precision} if found.precision else {peer.precision for peer in peers}
    if not found.precision and found.benchmark == "llama2_70b_lora":
        used.discard("fp4")  # their losses are those of fp8
    return next(
        (name for name in ("fp4", "fp8") if name in used and name in gpu.peak_tflops), "fp16"
    )


@cache
def _minutes_at_one_sample_a_second(benchmark: str, global_batch: int) -> float:
    options = Options(platform="DGXH100", devices=1, global_batch_size=global_batch)
    return forecast_minutes(resolve(benchmark, options), samples_per_s=1)


def fit(observations: Sequence[Observation]) -> Calibration:
    tuned = [each for each in observations if each.is_tuned]
    portable = [each for each in observations if not each.is_tuned]
    fast = _fit_code(tuned, _PEAK_WEIGHTS, *_FAST_END)
    # Or a demand that the portable results leave open could cross the two ends over.
    return Calibration(tuned=fast, portable=_fit_code(portable, fast.weights, *_SLOW_END))


def _fit_code(
    observations: Sequence[Observation], least: Demands, quantile: float, margin: float
) -> Code:
    """Fit the weights to the logarithms of the times, and the factors to what is left over."""
    demands = np.array([demands_of(each.step) for each in observations])
    seconds = np.array([each.seconds for each in observations])
    is_amd = np.array([each.step.gpu.vendor == "AMD" for each in observations])

    def log_errors(weights: np.ndarray) -> np.ndarray:
        return np.log(seconds / (demands @ weights))[~is_amd]

    # A weight that no result bears on stays where it starts, at its least.
    found = least_squares(
        log_errors, least, bounds=(least, np.inf), method="dogbox", loss="soft_l1", f_scale=_OUTLIER
    )
    ratios = seconds / (demands @ found.x)
    amd_factor = np.median(ratios[is_amd]) if is_amd.any() else 1
    ratios[is_amd] /= amd_factor

    benchmarks = np.array([each.benchmark for each in observations])
    groups = {name: ratios[benchmarks == name] for name in sorted(set(benchmarks))}
    groups = {name: group for name, group in groups.items() if len(group) >= _LEAST_FOR_A_FACTOR}
    groups[OTHER_BENCHMARKS] = ratios
    return Code(
        weights=Demands(*map(_rounded, found.x)),
        amd_factor=_rounded(amd_factor),
        factors={
            name: _rounded(margin * np.quantile(group, quantile)) for name, group in groups.items()
        },
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def all_observations() -> list[Observation]:
    return [each for each in (*observed_sets(), *observed_throughputs()) if demands_of(each.step)]


def held_out_verdicts(
    observations: Sequence[Observation], group_of: Callable[[GpuKind], object]
) -> dict[str, Counter[str]]:
    """Judge each result by a fit that has seen no GPU of its group, and count the verdicts."""
    counts: dict[str, Counter[str]] = {"sets": Counter(), "throughputs": Counter()}
    for group in {group_of(each.step.gpu) for each in observations}:
        calibration = fit([each for each in observations if group_of(each.step.gpu) != group])
        for each in (each for each in observations if group_of(each.step.gpu) == group):
            least, greatest = calibration.step_seconds(each.benchmark, each.step)
            verdict, _ = judge_throughput(1 / each.seconds, (1 / greatest, 1 / least))
            counts["sets" if each.is_set else "throughputs"][verdict] += 1
    return counts


def held_out_table(observations: Sequence[Observation]) -> str:
    """Return the table that docs/yardsticks.md shows."""
    rows = [
        "| Left out | Results | Count | In the range | Faster | Slower |",
        "|---|---|--:|--:|--:|--:|",
    ]
    for left_out, group_of in _GROUPINGS.items():
        for results, counts in held_out_verdicts(observations, group_of).items():
            share = f"{counts['as_expected'] / counts.total():.0%}"
            cells = (
                left_out,
                f"Published {results}",
                counts.total(),
                share,
                counts["faster"],
                counts["slower"],
            )
            rows.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(rows)


if __name__ == "__main__":
    observed = all_observations()
    CALIBRATION_FILE.write_text(json.dumps(fit(observed).model_dump(), indent=2) + "\n")
    print(held_out_table(observed))
