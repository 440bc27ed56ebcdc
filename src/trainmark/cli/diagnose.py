"""The `diagnose` command."""

import argparse

from trainmark import api
from trainmark.cli.arguments import MEASURING_OPTIONS, Parser, options_of
from trainmark.cli.command import Command, Output, labelled_lines, save_on_main
from trainmark.cli.emit import add_emit_options, emit_measuring, wants_emit
from trainmark.cli.outlook_text import describe_expectation, format_times
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.measure.tasks import run_diagnosis
from trainmark.records.diagnosis import Diagnosis
from trainmark.wording import format_duration, format_throughput

#: The time limit of an emitted job: the set-up, which the rules give 30 minutes, and the stages.
_JOB_MINUTES = 45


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
    add_emit_options(parser)


def _diagnose(arguments: argparse.Namespace) -> Output:
    if wants_emit(arguments):
        plan = api.plan_at(None, arguments.benchmark, options_of(arguments))
        return emit_measuring(arguments, _JOB_MINUTES, [plan.recipe.model])
    plan = api.make_plan(arguments.benchmark, options_of(arguments))
    if plan.data:
        api.require_data(plan)
    if not 0 < arguments.seconds < 3600:
        raise InputError("--seconds must be above 0 and below 3,600.")
    if arguments.out:
        make_folder(plan.options.out)
    diagnosis = run_diagnosis(plan, arguments.seconds, arguments.walltime)
    if arguments.out:
        save_on_main(plan.options.out, "diagnose", diagnosis.to_json())
    return Output(diagnosis.to_json(), _describe(diagnosis, plan.benchmark.manifest.sample_unit))


def _describe(diagnosis: Diagnosis, sample_unit: str) -> str:
    rows = [
        (label, f"{format_throughput(throughput)} {sample_unit}/s total")
        for label, throughput in diagnosis.throughputs.items()
    ]
    rows.append(("bottleneck", diagnosis.bottleneck))
    rows += _forecasts(diagnosis).items()
    rows += describe_expectation(diagnosis, f"{sample_unit}/s").items()
    rows += [("advice", line) for line in diagnosis.advice]
    return labelled_lines(rows)


def _forecasts(diagnosis: Diagnosis) -> dict[str, str]:
    """Give the forecast that the expected range is comparable with, and any that data refined."""
    with_data = format_duration(diagnosis.forecast_s)
    forecast = format_times(diagnosis)[0] or with_data
    steps = f"{diagnosis.forecast_steps:,} steps: {diagnosis.forecast_basis}"
    lines = {"forecast": f"an estimated {forecast} for {steps}"}
    if diagnosis.forecast_minutes and diagnosis.timings.loader_s is not None:
        lines["with this data"] = (
            f"an estimated {with_data}, with this data's start-up and evaluation in place of "
            "the usual allowance"
        )
    return lines


COMMANDS = (
    Command(
        "diagnose", "Name the bottleneck, and forecast the time to train", _configure, _diagnose
    ),
)
