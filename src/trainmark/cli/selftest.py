"""The `selftest` command."""

import argparse
import math
from contextlib import suppress
from pathlib import Path

from trainmark.cli.arguments import Parser, names, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.errors import InputError, abridge
from trainmark.measure.selftest import run_selftest
from trainmark.plan.launcher import Placement, launched_placement
from trainmark.records.selftest_report import SelftestReport, SelftestRow, VariantOutcome
from trainmark.wording import describe_kernels, format_throughput

_MOST_MINUTES = 24 * 60


def _minutes(text: str) -> float:
    minutes = math.nan
    with suppress(ValueError):
        minutes = float(text)
    if not 0 < minutes <= _MOST_MINUTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, up to {_MOST_MINUTES}")
    return minutes


def _configure(parser: Parser) -> None:
    add = parser.add_argument
    add("--minutes", type=_minutes, default=30, metavar="N", help="end within (default: 30)")
    add("--out", default="selftest.json", metavar="FILE", help="default: selftest.json")
    add("--benchmarks", type=names, metavar="BENCH,...", help="default: those of MLPerf")
    parser.add_options(["quick", "platform", "precision", "json"])


def _selftest(arguments: argparse.Namespace) -> Output:
    if (launched_placement() or Placement()).world_size > 1:
        raise InputError("selftest checks one GPU. Start a single process, as with `srun -n 1`.")
    options = options_of(arguments)
    report = run_selftest(arguments.benchmarks, options, arguments.minutes)
    text = _describe(report, options.out)
    return Output(report.to_json(), text, report.exit_code, _complaint(report, options.out))


def _describe(report: SelftestReport, out: Path) -> str:
    heading = ("benchmark", "variant", "precision", "batch", "throughput", "values", "")
    device = report.machine.device.get("name", "unknown")
    closing = f"The device is {device}. All figures and any traceback are in {out}."
    return f"{table([heading, *map(_describe_row, report.rows)])}\n\n{closing}"


def _describe_row(row: SelftestRow) -> tuple[object, ...]:
    name = f"{row.benchmark} (quick)" if row.quick else row.benchmark
    if measurement := row.outcome.measurement:
        throughput = f"{format_throughput(measurement.samples_per_s)} {measurement.unit}"
        remark = describe_kernels(measurement.kernels)
    else:
        throughput = row.outcome.status
        remark = _last_line(row.outcome.error)
    values = _describe_values(row.outcome)
    return name, row.variant, row.precision, row.batch_size, throughput, values, remark


def _describe_values(outcome: VariantOutcome) -> str:
    if outcome.wrong:
        return f"WRONG: {abridge(outcome.wrong)}"
    if outcome.unchecked:
        return f"not checked: {abridge(outcome.unchecked)}"
    if outcome.status != "measured":
        return "not checked"
    verdict = "right" if outcome.compared("right") else "finite"
    if failed := outcome.compared("failed"):
        return f"{verdict}; did not run: {abridge(failed)}"
    return verdict


def _complaint(report: SelftestReport, out: Path) -> str:
    status_of = {"the machine's survey": report.machine.status}
    for row in report.rows:
        status_of[f"{row.benchmark} {row.variant} {row.precision}"] = row.outcome.status

    def listed(*statuses: str) -> str:
        return abridge(name for name, status in status_of.items() if status in statuses)

    sentences = []
    if wrong := listed("wrong"):
        sentences.append(
            f"Values are wrong in {wrong}. Suspect the device, or report it with {out}."
        )
    if failed := listed("failed"):
        sentences.append(f"These failed, and {out} has their errors: {failed}.")
    if report.machine.status == "failed":
        sentences.append(_last_line(report.machine.error))
    if missing := listed("timed out", "not run"):
        sentences.append(f"Time ran out for {missing}, so they are unchecked. Raise --minutes.")
    if partly := listed("partly checked"):
        lack = report.machine.compiler_lacks
        fix = f"On this machine, {lack}." if lack else "Raise --minutes."
        sentences.append(f"Some compiled or fused code went unchecked in {partly}. {fix}")
    return " ".join(sentences)


def _last_line(error: str) -> str:
    return error.rstrip().rpartition("\n")[2]


COMMANDS = (
    Command(
        "selftest", "Check values and time the implementations on one GPU", _configure, _selftest
    ),
)
