"""`doctor`."""

import argparse
from contextlib import suppress

from trainmark import api
from trainmark.cli.arguments import Parser, options_of
from trainmark.cli.command import Command, Output, save_on_main, table
from trainmark.errors import InputError, RunError
from trainmark.launch.job import execute
from trainmark.measure.doctor import Finding
from trainmark.measure.tasks import Doctor
from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.frozen import Precision
from trainmark.plan.room import known_footprint, peak_bytes
from trainmark.wording import counted


def _configure(parser: Parser) -> None:
    parser.add_argument(
        "benchmark", nargs="?", metavar="BENCH", help="fail unless --out has room for its runs"
    )
    parser.add_options(
        ["platform", "nodes", "devices", "precision", "loader", "data", "out", "runs", "json"]
    )


def _disk_needs(named: str | None, runs: int | None, precision: Precision) -> dict[str, int]:
    """Of the full recipes: the named benchmark's, or else each one's."""
    needs = {}
    for benchmark in map(find_benchmark, [named] if named else builtin_folders()):
        if footprint := known_footprint(benchmark, benchmark.recipe(quick=False), precision):
            needs[benchmark.name] = peak_bytes(footprint, runs or benchmark.manifest.runs)
    return needs


def _perform(arguments: argparse.Namespace) -> Output:
    # Only the plan's hardware is used, so any benchmark serves.
    plan = api.make_plan("resnet50", options_of(arguments, quick=True))
    needs = _disk_needs(arguments.benchmark, arguments.runs, plan.base_precision)
    try:
        findings = execute(Doctor(needs, are_planned=bool(arguments.benchmark)), plan)
    except (InputError, RunError) as error:
        findings = [Finding("start", "failed", "", "the ranks could not start", str(error))]
    failed = [finding for finding in findings if finding.status == "failed"]
    lines = [table((item.status, item.check, item.where, item.detail) for item in findings)]
    lines += [f"\n{item.check}: {item.fix}" for item in findings if item.fix]
    values = {
        "format_version": 1,
        "status": "failed" if failed else "success",
        "findings": [finding._asdict() for finding in findings],
    }
    if arguments.out:
        with suppress(InputError, OSError):  # the check of the disk has said so
            save_on_main(plan.options.out, "doctor", values)
    complaint = f"{counted(len(failed), 'check')} failed. {failed[0].fix}" if failed else ""
    return Output(values, "\n".join(dict.fromkeys(lines)), int(bool(failed)), complaint)


COMMANDS = (Command("doctor", "Check the machine, or every node of a job", _configure, _perform),)
