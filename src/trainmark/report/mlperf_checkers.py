"""Calls mlperf-logging's checkers, on copies, and turns what they say into plain values."""

import logging
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mlperf_logging.benchmark_meta import get_result_file_counts
from mlperf_logging.compliance_checker import mlp_compliance
from mlperf_logging.compliance_checker.mlp_parser.ruleset_310 import string_to_logline

from trainmark.plan.departures import DepartureCode
from trainmark.plan.rulesets import benchmarks_of, round_of, usage_and_version
from trainmark.records.mllog import Log

# The checker builds a file name from each of these values, and executes that file's rules.
_NAMES_A_RULE_FILE = ("submission_benchmark", "submission_division", "opt_name")


class Convergence(NamedTuple):
    """The outcome of the official check against the reference convergence points (RCPs)."""

    passed: bool
    message: str
    scaling: float


def required_runs(benchmark: str, ruleset: str) -> int | None:
    """Return how many runs a set must have, or `None` if the ruleset lacks the benchmark."""
    usage, _ = usage_and_version(ruleset)
    is_known = benchmark in benchmarks_of(ruleset)
    return int(get_result_file_counts(usage)[benchmark]) if is_known else None


def compliance_objections(log: Log) -> list[str]:
    """Return what the official compliance checker finds wrong with a log, a line for each."""
    for key in _NAMES_A_RULE_FILE:
        for event in log.all(key):
            if not (isinstance(event.value, str) and re.fullmatch(r"\w+", event.value)):
                return [f"line {event.line}: {key} is not a plain name"]
    usage, version = usage_and_version(log.ruleset)
    checker = mlp_compliance.make_checker(usage=usage, ruleset=version, quiet=True, werror=False)
    lines = [string_to_logline(event.line, event.text) for event in log.events]
    if round_of(log.ruleset) == (0, 6):
        for line in lines:
            line.timestamp /= 1000  # its rules count in seconds
    try:
        with _silenced():
            checker.check_loglines(lines, f"{usage}_{version}/common.yaml")
    except (OSError, TypeError, KeyError) as error:
        checker.put_message(f"The checker could not finish: {error}")
    finally:
        mlp_compliance.enqueued_configs.clear()
    messages = [*checker.overwritable.values(), *checker.not_overwritable]
    return [_one_line(message) for message in messages]


def is_unmeetable(objection: str, log: Log) -> bool:
    """Return whether no honest run could avoid this objection.

    The open division's rules for both Llamas want a loss below 1.0. That is beyond Llama 3.1 8B,
    and beyond a quick recipe of Llama 2 70B LoRA that stops at a higher target.
    """
    if log.value("submission_division") != "open" or "v['value'] < 1.0" not in objection:
        return False
    benchmark = log.value("submission_benchmark")
    is_quick = any(departure.code == DepartureCode.QUICK_RECIPE for departure in log.departures)
    met_target = any(stop.metadata.get("status") == "success" for stop in log.all("run_stop"))
    return bool(
        benchmark == "llama31_8b" or (benchmark == "llama2_70b_lora" and is_quick and met_target)
    )


def has_convergence_points(ruleset: str) -> bool:
    return round_of(ruleset) >= (1, 0)


def _one_line(message: str) -> str:
    lines = message.splitlines()
    return " ".join([lines[0], *(line for line in lines if line.startswith("failed test"))])


def check_convergence(logs: Sequence[Log]) -> Convergence:
    """Check that a set did not converge faster than the reference allows."""
    from mlperf_logging.rcp_checker import rcp_checker

    with tempfile.TemporaryDirectory() as folder, _silenced():
        for number, log in enumerate(logs):
            Path(folder, f"result_{number}.txt").write_text(_lost_lines(log, logs) + log.text())
        try:
            passed, message, scaling = rcp_checker.check_directory(
                folder, *usage_and_version(logs[0].ruleset), False, False, rcp_pass="pruned_rcps"
            )
        except (LookupError, TypeError, ValueError, NameError, OSError) as error:
            return Convergence(False, f"the checker could not read the logs: {error}", 1.0)
    if not passed and message in ("RCP found", "RCP Interpolation"):
        message = f"converged faster than the reference allows ({message})"
    return Convergence(bool(passed), message, float(scaling) if passed else 1.0)


def _lost_lines(log: Log, logs: Sequence[Log]) -> str:
    """Return the events that a damaged log lacks, borrowed from the others of its set.

    Without them the checker gives up on the whole set.
    """
    lost = [key for key in ("submission_benchmark", "global_batch_size") if not log.all(key)]
    borrowed = {key: event for key in lost for other in logs for event in other.all(key)}
    return "".join(f"{event.text}\n" for event in borrowed.values())


def run_tool(tool: str, *arguments: str, cwd: Path) -> tuple[int, str]:
    """Run one of mlperf-logging's commands, and return its exit code and all that it printed.

    These commands write into `cwd`, and some exit with 0 although they have failed.
    """
    command = [sys.executable, "-P", "-m", f"mlperf_logging.{tool}", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    return done.returncode, done.stdout + done.stderr


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence the root logger, to which the checkers write, and keep their handler off it."""
    root, quiet = logging.getLogger(), logging.NullHandler()
    root.addHandler(quiet)
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        root.removeHandler(quiet)
