"""`diagnose`."""

import argparse

from trainmark import api
from trainmark.cli.arguments import MEASURING_OPTIONS, Parser, options_of
from trainmark.cli.command import Command, Output, save_on_main, table
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.launch.job import execute
from trainmark.measure.diagnosis import diagnose
from trainmark.measure.tasks import Diagnose
from trainmark.plan.walltime import trial_limit_s
from trainmark.wording import format_duration, format_rate


def _configure(parser: Parser) -> None:
    parser.add_benchmark()
    parser.add_options(
        [*MEASURING_OPTIONS, "devices", "precision", "batch-size", "scaling", "max-steps", "out"]
    )
    parser.add_argument(
        "--seconds", type=float, default=12, metavar="S", help="for each stage (default: 12)"
    )
    parser.add_argument(
        "--walltime",
        type=float,
        metavar="MINUTES",
        help="of one trial; else from WALLTIME or Slurm",
    )


def _diagnose(arguments: argparse.Namespace) -> Output:
    plan = api.make_plan(arguments.benchmark, options_of(arguments))
    if plan.data:
        api.require_data(plan)
    if not 0 < arguments.seconds < 3600:
        raise InputError("--seconds must be above 0 and below 3,600.")
    if arguments.out:
        make_folder(plan.options.out)
    recipe = plan.recipe.replace(global_batch_size=plan.batch_size * plan.layout.data_parallel_size)
    timings = execute(Diagnose(arguments.seconds), plan.replace(accumulation=1, recipe=recipe))
    minutes, trials = arguments.walltime, plan.benchmark.manifest.runs
    found = diagnose(plan, timings, minutes * 60 if minutes else trial_limit_s(trials))
    unit = plan.benchmark.manifest.sample_unit
    stages = {f"{name} alone": rate for name, rate in found["stage_samples_per_s"].items() if rate}
    rows = [
        *(
            (name, f"{format_rate(rate)} {unit}/s total")
            for name, rate in (stages | {"together": found["samples_per_s"]}).items()
        ),
        ("bottleneck", found["bottleneck"]),
        (
            "forecast",
            format_duration(found["forecast_s"])
            + " for {forecast_steps:,} steps: {forecast_basis}".format(**found),
        ),
        *(("advice", line) for line in found["advice"]),
    ]
    values = {"format_version": 1, "benchmark": plan.benchmark.name, **found}
    if arguments.out:
        save_on_main(plan.options.out, "diagnose", values)
    return Output(values, table(rows))


COMMANDS = (
    Command(
        "diagnose", "Name the bottleneck, and forecast the time to train", _configure, _diagnose
    ),
)
