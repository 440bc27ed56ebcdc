"""Derives the published curves from the logs of MLPerf's closed division."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from published.submissions import LORA, Submission
from trainmark.errors import InputError
from trainmark.plan.recipe import Recipe
from trainmark.plan.yardsticks.curves import (
    CURVES_FILE,
    SAME_POSITION,
    PublishedCurve,
    Scores,
    count_runs,
)
from trainmark.records.mllog import Log
from trainmark.report.score import mlperf_benchmarks
from trainmark.wording import counted

CURVES = Path(__file__).parents[2] / "platforms" / CURVES_FILE
#: A run that ended further than this share from the target has diverged. Others just missed it.
_NEAR_MISS = 0.02
_RESNET_EVALUATION_EPOCHS = 4
#: The rules never evaluate BERT before this many samples.
_BERT_FIRST_SAMPLES = 100_000


class UnusableLogError(Exception):
    """The log does not say for certain what was trained, or when it was evaluated."""


class PublishedRun(NamedTuple):
    """One run's hyperparameters and evaluations, in trainmark's terms."""

    benchmark: str
    recipe: dict[str, Any]
    samples: list[int]
    scores: list[dict[str, float]]
    round: str
    submitter: str
    has_diverged: bool


#: A run's hyperparameters, and the samples that it had trained on at each evaluation.
Reading = tuple[dict[str, Any], list[float]]


def _numbers(log: Log, **keys: str) -> dict[str, Any]:
    """Return the logged value of each recipe key, with the global batch."""
    values = {}
    for ours, theirs in {"global_batch_size": "global_batch_size", **keys}.items():
        value = log.value(theirs)
        if not isinstance(value, int | float):
            raise UnusableLogError(f"it has no number for {theirs}")
        # Some log a 32-bit float in full.
        values[ours] = int(value) if value == int(value) else float(f"{value:.6g}")
    return values


def _positions(log: Log, event: str = "eval_accuracy", key: str = "epoch_num") -> list[float]:
    return [float(each.metadata[key]) for each in log.all(event)]


def _resnet(log: Log, official: Recipe, framework: str) -> Reading:
    if log.value("opt_name") != "lars":
        raise UnusableLogError("it trains with SGD, whose learning rate each framework scales")
    recipe = _numbers(
        log,
        learning_rate="lars_opt_base_learning_rate",
        momentum="lars_opt_momentum",
        warmup_epochs="lars_opt_learning_rate_warmup_epochs",
        epochs="lars_opt_learning_rate_decay_steps",
    )
    # Most log epochs as their decay steps. Of those who log steps, MXNet includes the warm-up.
    if recipe["epochs"] > 200:
        epochs = recipe["epochs"] * recipe["global_batch_size"] / official.train_samples
        warmup = 0 if "mxnet" in framework.lower() else recipe["warmup_epochs"]
        recipe["epochs"] = round(epochs + warmup)

    epochs_at = _positions(log)
    if epochs_at[1] - epochs_at[0] != _RESNET_EVALUATION_EPOCHS:
        raise UnusableLogError("its epochs are not numbered evenly")
    # Of those who count blocks from 0, some number an evaluation by the epoch's index.
    first_block = log.all("block_start")[0].metadata if log.all("block_start") else {}
    if first_block.get("first_epoch_num") == 0:
        shift = first_block["epoch_count"] - epochs_at[0]
        epochs_at = [epoch + shift for epoch in epochs_at]
    return recipe | {"optimizer": "lars"}, [epoch * official.train_samples for epoch in epochs_at]


def _bert(log: Log, official: Recipe, framework: str) -> Reading:
    samples = _positions(log)
    if samples[0] < _BERT_FIRST_SAMPLES:
        raise UnusableLogError("its evaluations are not numbered by samples")
    recipe = _numbers(
        log,
        learning_rate="opt_base_learning_rate",
        training_steps="opt_learning_rate_training_steps",
        warmup_steps="opt_learning_rate_warmup_steps",
        start_warmup_step="start_warmup_step",
        beta_1="opt_lamb_beta_1",
    )
    return recipe, samples


def _maskrcnn(log: Log, official: Recipe, framework: str) -> Reading:
    recipe = _numbers(
        log,
        learning_rate="opt_base_learning_rate",
        warmup_steps="opt_learning_rate_warmup_steps",
        warmup_factor="opt_learning_rate_warmup_factor",
    )
    recipe["decay_steps"] = log.value("opt_learning_rate_decay_steps")
    return recipe, [epoch * official.train_samples for epoch in _positions(log)]


def _llama(log: Log, official: Recipe, framework: str) -> Reading:
    recipe = _numbers(
        log, learning_rate="opt_base_learning_rate", warmup_steps="opt_learning_rate_warmup_steps"
    )
    recipe["warmup_samples"] = recipe.pop("warmup_steps") * recipe["global_batch_size"]
    # AMD's `eval_accuracy` counts one batch too few, and its `eval_start` is right.
    return recipe, _positions(log, "eval_start", "samples_count")


def _lora(log: Log, official: Recipe, framework: str) -> Reading:
    recipe = _numbers(
        log,
        learning_rate="opt_base_learning_rate",
        training_steps="opt_learning_rate_training_steps",
        warmup_share="opt_learning_rate_warmup_factor",
    )
    return recipe, _positions(log, key="samples_count")


_READERS: dict[str, Callable[[Log, Recipe, str], Reading]] = {
    "resnet": _resnet,
    "bert": _bert,
    "maskrcnn": _maskrcnn,
    "llama31_8b": _llama,
    LORA: _lora,
}


def read_run(log: Log, submission: Submission) -> PublishedRun:
    """Translate one log of a submission, or raise `UnusableLogError`."""
    benchmark = mlperf_benchmarks()[submission.benchmark]
    official, names = benchmark.recipe(quick=False), benchmark.manifest.logged_metrics
    values = [event.value for event in log.all("eval_accuracy")]
    if len(values) < 2:
        raise UnusableLogError("it has under two evaluations")
    framework = str(submission.description.get("framework"))
    recipe, samples = _READERS[submission.benchmark](log, official, framework)
    try:
        official.replace(**recipe)
    except InputError:
        raise UnusableLogError("it logs impossible hyperparameters") from None
    if samples != sorted(set(samples)) or len(samples) != len(values):
        raise UnusableLogError("its evaluations are out of order")

    scores = [
        {name: value[key] if len(names) > 1 else value for key, name in names.items()}
        for value in values
    ]
    has_diverged = not any(_is_near_targets(each, official) for each in scores)
    return PublishedRun(
        benchmark.name,
        recipe,
        [round(each) for each in samples],
        scores,
        submission.round,
        submission.submitter,
        has_diverged,
    )


def _is_near_targets(scores: dict[str, float], official: Recipe) -> bool:
    targets = official.targets.items()
    return all(abs(scores[metric] / target - 1) <= _NEAR_MISS for metric, target in targets)


def read_runs(submission: Submission, precision: str) -> list[PublishedRun]:
    """Return the runs of a submission in this precision, and print why any is left out."""
    if submission.benchmark not in _READERS:
        return []
    if submission.benchmark == LORA and "fp4" in precision:
        # Their loss lies about 0.015 higher until they switch to fp8, just before the target.
        print(f"  No curve from {submission.name}: its frozen weights are in fp4.")
        return []
    runs, reasons = [], Counter[str]()
    for run in submission.runs:
        try:
            runs.append(read_run(run.log, submission))
        except UnusableLogError as reason:
            reasons[str(reason)] += 1
    for words, count in reasons.items():
        print(f"  No curve from {counted(count, 'log')} of {submission.name}: {words}.")
    return runs


def distinct(runs: Iterable[PublishedRun]) -> list[PublishedRun]:
    """Keep the first of runs that were submitted more than once."""
    by_scores: dict[str, PublishedRun] = {}
    for run in runs:
        by_scores.setdefault(repr(run.scores), run)
    return list(by_scores.values())


def group_runs(runs: Iterable[PublishedRun]) -> list[list[PublishedRun]]:
    """Group the healthy runs that share a recipe and a schedule of evaluations."""
    by_recipe: dict[str, list[list[PublishedRun]]] = {}
    for run in runs:
        if run.has_diverged:
            continue
        groups = by_recipe.setdefault(repr((run.benchmark, run.recipe)), [])
        alike = (group for group in groups if _evaluate_alike(run, group[0]))
        if group := next(alike, None):
            group.append(run)
        else:
            groups.append([run])
    groups = [group for groups in by_recipe.values() for group in groups]
    return sorted(groups, key=lambda runs: (runs[0].benchmark, runs[0].recipe["global_batch_size"]))


def _evaluate_alike(one: PublishedRun, other: PublishedRun) -> bool:
    pairs = zip(one.samples, other.samples, strict=False)
    return all(max(pair) <= min(pair) * SAME_POSITION for pair in pairs)


def curve_of(runs: Sequence[PublishedRun]) -> PublishedCurve:
    samples, counts = [], []
    scores = {metric: Scores([], [], []) for metric in runs[0].scores[0]}
    for number in range(max(len(run.samples) for run in runs)):
        remaining = [run for run in runs if number < len(run.samples)]
        samples.append(statistics.median_low(run.samples[number] for run in remaining))
        counts.append(len(remaining))
        for metric, columns in scores.items():
            values = [run.scores[number][metric] for run in remaining]
            for column, summary in zip(columns, (min, statistics.median, max), strict=True):
                column.append(round(summary(values), 4))
    return PublishedCurve(
        benchmark=runs[0].benchmark,
        recipe=runs[0].recipe,
        rounds=sorted({run.round for run in runs}),
        submitters=sorted({run.submitter for run in runs}),
        samples=samples,
        runs=counts,
        scores=scores,
    )


def write_curves(runs: Iterable[PublishedRun]) -> None:
    curves = [curve_of(group) for group in group_runs(runs)]
    CURVES.write_text("".join(f"{curve.to_line()}\n" for curve in curves), encoding="utf-8")
    print(f"{CURVES} has {len(curves)} curves of {count_runs(curves):,} runs.")
