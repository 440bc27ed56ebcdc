"""Parses and prints for `data fetch`, `prepare`, `check` and `stage`."""

import argparse
import sys
from typing import Any

from trainmark import api
from trainmark.cli.arguments import OPTIONS, Parser, options_of
from trainmark.cli.command import Command, Output, table
from trainmark.errors import InputError
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.wording import counted, format_bytes

_SHARED_OPTIONS = ("data", "out", "quick", "model", "weights", "seed", "workers", "set", "json")
_OPTIONS = {
    **{name: OPTIONS[name] for name in _SHARED_OPTIONS},
    "tokenizer": {"metavar": "SOURCE"},
    "mirror": {"metavar": "URL"},
    "dry-run": {"action": "store_true"},
}
_WORKERS = "(default: one for each core)"
#: What each action does, and its options with what they mean there.
_ACTIONS = {
    "fetch": (
        "Download the official data and starting weights, or verify and mend an earlier download",
        {
            "out": "the folder for the data set",
            "data": "a folder with files that you have already downloaded",
            "mirror": "get each file by its name from this address instead of the publisher's",
            "weights": "for llama2_70b_lora: base weights that you have, so that only the data is "
            "fetched",
            "dry-run": "only list the files and the room that they need",
            "workers": f"processes that make bert's shards {_WORKERS}",
        },
    ),
    "prepare": (
        "Build a data set from raw files, or convert BERT's TensorFlow checkpoint",
        {
            "data": "the raw file, or a folder of them",
            "out": "the folder for the data set",
            "quick": "use the quick recipe, and without --data the data inside the package",
            "model": "for bert: the model whose vocabulary to use",
            "weights": "for bert: weights whose vocabulary to use; without --data, a TensorFlow "
            "checkpoint to convert",
            "tokenizer": "for llama31_8b: a tokenizer.json, folder or hub name",
            "seed": "for bert: the seed of the masks and sentence pairs",
            "workers": f"processes that make bert's shards {_WORKERS}",
            "set": OPTIONS["set"]["help"],
        },
    ),
    "check": (
        "Read every sample and the starting weights, and name whatever is damaged",
        {
            "data": "the data set",
            "quick": "check for the quick recipe, and without --data the data inside the package",
            "model": "the model that the data must fit, if it is not the recipe's",
            "weights": "the starting weights: a file, a folder or a hub name",
            "workers": f"processes or threads that read the samples {_WORKERS}",
            "set": OPTIONS["set"]["help"],
        },
    ),
    "stage": (
        "Copy a data set to this node's own disk, and verify the copy",
        {"data": "the folder to copy", "out": "a new or empty folder, or an earlier copy"},
    ),
}
_NAMES_SHOWN = 10


def _configure(parser: Parser) -> None:
    _add_options(parser, shown={}, default=None)
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, (summary, options) in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_benchmark()
        # Without a default, so that an option may also stand before the action.
        _add_options(action, options | {"json": OPTIONS["json"]["help"]}, argparse.SUPPRESS)


def _add_options(parser: Parser, shown: dict[str, str], default: object) -> None:
    """Add all options, so that a script can pass one list to each action. Help lists `shown`."""
    hidden = {name: argparse.SUPPRESS for name in _OPTIONS if name not in shown}
    for name, text in (shown | hidden).items():
        parser.add_argument(f"--{name}", **{**_OPTIONS[name], "help": text, "default": default})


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
    actions = {"prepare": api.prepare_data, "check": api.check_data, "stage": api.stage_data}
    return _output(plan.benchmark.name, actions[action](plan))


def _fetch(arguments: argparse.Namespace, options: Options) -> Output:
    benchmark = find_benchmark(arguments.benchmark)
    fetch = api.plan_fetch(arguments.benchmark, options, arguments.mirror)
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
        if estimated_gb := file["estimated_gb"]:
            size = f"about {format_bytes(estimated_gb * 1e9)}"
        source = file["brought"] or file["url"]
        rows.append((size, file["checksum"] or "not published", source))
    logins = {file["login"] for file in listing["files"] if not file["brought"]} - {None}
    needed, free = format_bytes(listing["needed_bytes"]), format_bytes(listing["free_bytes"])
    lines = [f"The publisher asks for a login, at {page}" for page in logins]
    lines += [listing["terms"]] if listing["terms"] else []
    return "\n".join([table(rows), *lines, f"This needs about {needed}, and {free} are free."])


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
