"""`run`, `plan` and `evaluate`."""

import argparse
from typing import get_args

from trainmark import api
from trainmark.cli.arguments import OPTIONS, Parser, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.cli.emit import Launcher, launch_commands
from trainmark.cli.obstacles import look_at_files
from trainmark.cli.plan_text import alerts, describe_plan
from trainmark.plan.departures import (
    describe_departures,
)
from trainmark.plan.estimates import disk_gb, trial_minutes
from trainmark.plan.plan import Plan
from trainmark.plan.published import PublishedTime, published_times
from trainmark.records.result import Result
from trainmark.wording import (
    describe_kernels,
    describe_share,
    describe_tokens,
    format_duration,
    format_metrics,
    format_rate,
)

_RUN_OPTIONS = [name for name in OPTIONS if name != "predictions"]
_TRAINING_ONLY = (
    "runs",
    "max-steps",
    "checkpoint-every",
    "resume",
    "clear-caches",
    "org",
    "telemetry",
    "tensorboard",
    "profile",
    "kernels",
    "ruleset",
)


def _configure_run(parser: Parser) -> None:
    parser.add_benchmark()
    parser.add_options(_RUN_OPTIONS)


def _run(arguments: argparse.Namespace) -> Output:
    plan = api.make_plan(arguments.benchmark, options_of(arguments))
    results = api.run_plan(plan, ["trainmark", *arguments.words])
    worst = max(results, key=lambda result: result.exit_code)
    values = worst.model_dump()
    if plan.options.runs > 1:
        runs = [result.model_dump() for result in results]
        values = {key: values[key] for key in ("format_version", "benchmark", "status")}
        values["runs"] = runs
    text = "\n\n".join(describe_result(result) for result in results)
    return Output(values, text, worst.exit_code, worst.message if worst.exit_code else "")


def describe_result(result: Result) -> str:
    phases = (
        f"{name.replace('_', ' ')} {seconds / result.wall_s:.1%}"
        for name, seconds in result.phases_s.items()
    )
    timed = "time to train" if result.time_to_train_s else "wall time"
    reasons = "; ".join(result.not_submittable_because)
    rows = [
        ("status", result.status),
        (timed, f"{format_duration(result.wall_s)}, {result.steps:,} steps"),
        ("quality", format_metrics(result.metrics, result.targets) or "not evaluated"),
        (
            "rate",
            f"{format_rate(result.samples_per_s)} {result.sample_unit}/s total, "
            f"{format_rate(result.samples_per_s_per_device)} per device",
        ),
        ("in tokens", describe_tokens(result.tokens_per_s, result.tokens_per_s_per_device)),
        (
            "utilisation",
            result.share_of_peak and describe_share(result.share_of_peak, result.precision),
        ),
        ("kernels", describe_kernels(result.kernels)),
        ("network", result.transport),
        ("phases", ", ".join(phases)),
        ("energy", result.energy_j and _describe_energy(result.energy_j, result)),
        ("submittable", "yes" if result.submittable else f"no: {reasons}"),
        ("run folder", result.run_folder),
    ]
    return table(row for row in rows if row[1])


def _describe_energy(joules: float, result: Result) -> str:
    per_joule = format_rate(result.samples_trained / joules)
    return f"{joules / 3.6e6:.4g} kWh by the GPUs, {per_joule} {result.sample_unit} per joule"


def _configure_plan(parser: Parser) -> None:
    _configure_run(parser)
    parser.add_argument(
        "--emit", choices=get_args(Launcher), help="print the commands that launch this plan"
    )


def _plan(arguments: argparse.Namespace) -> Output:
    plan = api.make_plan(arguments.benchmark, options_of(arguments))
    api.check_model(plan)
    trials = arguments.runs or plan.benchmark.manifest.runs
    outlook, times = look_at_files(plan), _published_for(plan)
    values = plan.describe() | {
        "obstacles": outlook.obstacles,
        "notes": [*(f"Warning: {warning}" for warning in outlook.warnings), *plan.notes],
        **describe_departures([*outlook.departures, *plan.departures]),
        "memory_gb": plan.layout.memory_gb,
        "disk_gb": disk_gb(plan, trials),
        "walltime_minutes": trials * trial_minutes(plan),
        "published": [time._asdict() for time in times],
    }
    if arguments.emit:
        commands = launch_commands(plan, arguments.emit, trials)
        return Output(values | {"commands": commands}, commands, complaint=" ".join(alerts(values)))
    return Output(values, describe_plan(plan, values, trials, times))


def _published_for(plan: Plan) -> list[PublishedTime]:
    # MLCommons allows no comparison with other work than its own.
    if plan.options.quick:
        return []
    name, platform = plan.benchmark.manifest.mlperf_name, plan.platform
    return published_times(name, platform.name, platform.device_name)


def _configure_evaluate(parser: Parser) -> None:
    parser.add_benchmark()
    parser.add_options(name for name in OPTIONS if name not in _TRAINING_ONLY)


def _evaluate(arguments: argparse.Namespace) -> Output:
    values = api.evaluate(arguments.benchmark, options_of(arguments))
    rows = [(name, f"{value:.6f}") for name, value in values["metrics"].items()]
    return Output(values, table([*rows, ("samples", f"{values['eval_samples']:,}")]))


COMMANDS = (
    Command("run", "Train to the target, timed", _configure_run, _run),
    Command(
        "plan", "Print the resolved configuration; needs no data or GPU", _configure_plan, _plan
    ),
    Command("evaluate", "Score weights or predictions", _configure_evaluate, _evaluate),
)
