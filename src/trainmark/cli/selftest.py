"""`selftest`."""

import argparse
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.cli.arguments import Parser, names, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.errors import InputError, abridge
from trainmark.measure.selftest import plan_rows, run_selftest
from trainmark.plan.launcher import Placement, launched_placement
from trainmark.wording import describe_kernels, format_rate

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
    deadline = time.monotonic() + 60 * arguments.minutes
    if (launched_placement() or Placement()).world_size > 1:
        raise InputError("selftest checks one GPU. Start a single process, as with `srun -n 1`.")
    options = options_of(arguments)
    rows = plan_rows(arguments.benchmarks, options)
    report = run_selftest(rows, arguments.minutes, deadline, options)
    complaint = _complaint(report, options.out)
    has_figures = any("samples_per_s" in row for row in report["rows"])
    exit_code = int(report["status"] == "failed" or not has_figures)
    return Output(report, _describe(report, options.out), exit_code, complaint)


def _describe(report: dict[str, Any], out: Path) -> str:
    shown = [("benchmark", "variant", "precision", "batch", "throughput", "values", "")]
    for row in report["rows"]:
        name = row["benchmark"] + " (quick)" * row["quick"]
        if "samples_per_s" in row:
            throughput = f"{format_rate(row['samples_per_s'])} {row['sample_unit']}/s"
            remark = describe_kernels(row["kernels"])
        else:
            throughput, remark = row["status"], row["error"].splitlines()[-1]
        outcome = throughput, _describe_values(row), remark
        shown.append((name, row["variant"], row["precision"], row["batch_size"], *outcome))
    device = report["machine"].get("device", {}).get("name", "unknown")
    closing = f"The device is {device}. All figures and any traceback are in {out}."
    return f"{table(shown)}\n\n{closing}"


def _describe_values(row: dict[str, Any]) -> str:
    if row.get("wrong"):
        return f"WRONG: {abridge(row['wrong'])}"
    if row.get("unchecked"):
        return f"not checked: {abridge(row['unchecked'])}"
    if row["status"] != "measured":
        return "not checked"
    # The first implementation is the reference, so it says nothing by being right.
    compared = [*row["operators"], *row["implementations"][1:]]
    verdict = "right" if any(item["verdict"] == "right" for item in compared) else "finite"
    failed = [item["name"] for item in compared if item["verdict"] == "failed"]
    return verdict + f"; did not run: {abridge(failed)}" * bool(failed)


def _complaint(report: dict[str, Any], out: Path) -> str:
    named = {"the machine's survey": report["machine"]}
    named |= {
        f"{row['benchmark']} {row['variant']} {row['precision']}": row for row in report["rows"]
    }

    def listed(*statuses: str) -> str:
        return abridge(name for name, entry in named.items() if entry["status"] in statuses)

    sentences = []
    if wrong := listed("wrong"):
        sentences.append(
            f"Values are wrong in {wrong}. Suspect the device, or report it with {out}."
        )
    if failed := listed("failed"):
        sentences.append(f"These failed, and {out} has their errors: {failed}.")
    if report["machine"]["status"] == "failed":
        sentences.append(report["machine"]["error"].splitlines()[-1])
    if missing := listed("timed out", "not run"):
        sentences.append(f"Time ran out for {missing}, so they are unchecked. Raise --minutes.")
    if partly := listed("partly checked"):
        lack = report["machine"].get("compiler_lacks")
        fix = f"On this machine, {lack}." if lack else "Raise --minutes."
        sentences.append(f"Some tuned code went unchecked in {partly}. {fix}")
    return " ".join(sentences)


COMMANDS = (
    Command(
        "selftest", "Check values and time the implementations on one GPU", _configure, _selftest
    ),
)
