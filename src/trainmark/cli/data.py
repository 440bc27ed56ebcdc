"""`data fetch`, `prepare`, `check` and `stage`."""

import argparse
import socket
import sys
from typing import Any

from trainmark import api
from trainmark.cli.arguments import Parser, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.config.benchmarks import find_benchmark
from trainmark.config.launcher import Placement, launched_placement
from trainmark.config.options import Options
from trainmark.config.plan import Plan
from trainmark.config.resolve import resolve
from trainmark.data.staging import stage
from trainmark.errors import InputError
from trainmark.files import make_folder
from trainmark.tasks.check import complete_check
from trainmark.tasks.fetch import Fetch
from trainmark.wording import counted, format_bytes

_ACTIONS = (
    "fetch downloads the official data; prepare builds data from raw files; check verifies it; "
    "stage copies it to this node's own disk"
)
_NAMES_SHOWN = 10


def _configure(parser: Parser) -> None:
    parser.add_argument("action", choices=["fetch", "prepare", "check", "stage"], help=_ACTIONS)
    parser.add_benchmark()
    parser.add_options(
        ["data", "out", "quick", "model", "weights", "seed", "workers", "set", "json"]
    )
    parser.add_argument(
        "--tokenizer", metavar="SOURCE", help="for llama31_8b: a tokenizer.json, folder or hub name"
    )
    parser.add_argument("--mirror", metavar="URL", help="fetch each file by its name from there")
    parser.add_argument("--dry-run", action="store_true", help="only list what fetch would get")


def _perform(arguments: argparse.Namespace) -> Output:
    options, action = options_of(arguments, platform="CPU"), arguments.action
    if action != "fetch" and (arguments.mirror or arguments.dry_run):
        raise InputError("--mirror and --dry-run belong to `data fetch`. Leave them out.")
    if action != "check" and arguments.out is None and not arguments.dry_run:
        raise InputError(f"`data {action}` needs --out, the folder to write.")
    if action == "fetch":
        return _fetch(arguments, options)
    if arguments.tokenizer:
        options = options.replace(settings={**options.settings, "tokenizer": arguments.tokenizer})
    plan = resolve(arguments.benchmark, options)
    report = {"prepare": _prepare, "check": _check, "stage": _stage}[action](plan)
    return _output(plan.benchmark.name, report)


def _fetch(arguments: argparse.Namespace, options: Options) -> Output:
    benchmark = find_benchmark(arguments.benchmark)
    owner = benchmark.manifest.data_of or arguments.benchmark
    fetch = Fetch(resolve(owner, options), arguments.mirror)
    listing = fetch.describe()
    if arguments.dry_run:
        return Output(_output(benchmark.name, listing).values, _describe_files(listing))
    print(_describe_files(listing), file=sys.stderr)
    output = _output(benchmark.name, {**fetch.perform(), "data": str(options.out)})
    return Output({**output.values, **listing}, output.text)


def _describe_files(listing: dict[str, Any]) -> str:
    rows = [("size", "checksum", "from")]
    for file in listing["files"]:
        size = format_bytes(file["bytes"]) if file["bytes"] else "not published"
        source = file["brought"] or file["url"]
        rows.append((size, file["checksum"] or "not published", source))
    logins = {file["login"] for file in listing["files"] if not file["brought"]} - {None}
    needed, free = format_bytes(listing["needed_bytes"]), format_bytes(listing["free_bytes"])
    lines = [f"The publisher asks for a login, at {page}" for page in logins]
    return "\n".join([table(rows), *lines, f"This needs about {needed}, and {free} are free."])


def _prepare(plan: Plan) -> dict[str, Any]:
    prepare = api.benchmark_tool(plan, "prepare_data", "data prepare")
    if plan.data or not plan.options.weights:
        api.require_data(plan)
    make_folder(plan.options.out)
    report: dict[str, Any] = prepare(plan, plan.options.out)
    return report


def _check(plan: Plan) -> dict[str, Any]:
    check = api.benchmark_tool(plan, "check_data", "data check")
    api.require_data(plan)
    return complete_check(plan, check(plan))


def _stage(plan: Plan) -> dict[str, Any]:
    if plan.data is None:
        raise InputError("`data stage` needs --data, the folder to copy.")
    api.require_data(plan)
    if (launched_placement() or Placement()).local_rank:
        return {}  # the node's first rank makes the copy
    return {"host": socket.gethostname(), **stage(plan.data, plan.options.out)}


def _output(benchmark: str, report: dict[str, Any]) -> Output:
    problems = report.get("problems", [])
    warnings = [f"Warning: {warning}" for warning in report.get("warnings", [])]
    status = "failed" if problems else "success"
    rows = [
        (key, ", ".join(map(str, value)) if isinstance(value, list) else value)
        for key, value in report.items()
        if key not in ("problems", "warnings", "inputs") and value not in ("", [])
    ]
    rows = [*map(_describe_inputs, report.get("inputs", [])), *rows]
    complaint = f"The check found {counted(len(problems), 'problem')}. Mend what is listed."
    return Output(
        {"format_version": 1, "benchmark": benchmark, "status": status, **report},
        "\n".join([*problems, *warnings, table([*rows, ("status", status)])]),
        exit_code=1 if problems else 0,
        complaint=complaint if problems else "",
    )


def _describe_inputs(group: dict[str, Any]) -> tuple[str, str]:
    names = ", ".join(group["names"][:_NAMES_SHOWN])
    if group["count"] > _NAMES_SHOWN:
        names += f" and {group['count'] - _NAMES_SHOWN:,} more"
    return group["use"], f"{names} ({group['reason']})" if group["reason"] else names


COMMANDS = (Command("data", "Fetch, prepare, check or stage a data set", _configure, _perform),)
