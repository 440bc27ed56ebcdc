"""Runs the native command, and keeps the log that the flags ask for."""

import argparse
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainmark import api
from trainmark.cli.aime.flags import Flags, add_flags
from trainmark.cli.aime.translate import translate
from trainmark.cli.arguments import options_of
from trainmark.cli.command import Command, Output
from trainmark.cli.native import COMMANDS as NATIVE_COMMANDS
from trainmark.cli.native import parser_for
from trainmark.files import make_folder
from trainmark.masking import masked, masked_values
from trainmark.records.run_folder import RunFolder
from trainmark.records.statistics import throughput_after_warmup
from trainmark.wording import format_throughput


def _perform(arguments: argparse.Namespace) -> Output:
    flags = Flags(arguments)
    native = translate(flags, needs_gpu=not arguments.dry_run)
    words = native.words() + [f"--set={setting}" for setting in arguments.set or []]
    # Every flag that has an effect must be read before the others are listed.
    is_run = native.command == "run"
    wants_mean = is_run and not flags["no_benchmark"] and flags["mean_it_per_sec"]
    warmup_steps = flags["warm_up_steps"] if wants_mean else 0
    every = flags["calc_every"] if is_run and flags["log_benchmark"] else 0
    label = flags["data_name"]
    notes = flags.without_effect()
    if native.settings.get("engine.synthetic_samples") and not flags["synthetic_data"]:
        notes.append("No data was named or found, so the data is synthetic.")
    picture = native.benchmark == "classifier" and flags["pred_pic_label"]
    command = "" if picture else shlex.join(["trainmark", *words])
    shown = "\n".join(
        [*notes, f"The same natively: {command or 'no command classifies one picture'}"]
    )
    values: dict[str, Any] = {"native_command": command, "notes": notes}
    if arguments.dry_run:
        return Output(values, shown)
    print(shown, file=sys.stderr, flush=True)

    parsed = parser_for(NATIVE_COMMANDS).parse_args(words)
    parsed.words = masked_values(words)
    output = _classify(parsed, Path(picture)) if picture else parsed.perform(parsed)
    lines = output.text.splitlines()
    steps = _steps(output) if is_run else []
    if is_run and flags["no_benchmark"]:
        lines = [line for line in lines if not line.startswith(("throughput ", "phases "))]
    if wants_mean:
        result = output.values
        mean = throughput_after_warmup(
            steps, warmup_steps, result["global_batch_size"], result["data"]["train_samples"]
        )
        values["mean_samples_per_s"] = mean
        lines.append(_describe_mean(mean, result["sample_unit"]))
    progress = [
        "step {step}  epoch {epoch:.2f}  loss {loss}  after {elapsed_s} s".format(**step)
        for step in steps
        if every and step["step"] % every == 0
    ]
    heading = f"{shown}\nData: {label}" if label else shown
    _append_to_log(native.log_name, [heading, *progress, *lines])
    return replace(output, values=output.values | values, text="\n".join(lines))


def _classify(parsed: argparse.Namespace, picture: Path) -> Output:
    from trainmark.benchmarks.classifier.predict import predict

    name, probability = predict(api.make_plan(parsed.benchmark, options_of(parsed)), picture)
    return Output({"label": name, "probability": probability}, f"{name} ({probability:.1%})")


def _steps(output: Output) -> list[dict[str, Any]]:
    """Read the line that the run logged for each of its steps."""
    with RunFolder(Path(output.values["run_folder"])).metrics.open() as lines:
        return [line for line in map(json.loads, lines) if line["event"] == "train"]


def _describe_mean(throughput: float | None, unit: str) -> str:
    if throughput:
        return f"Mean after warm-up: {format_throughput(throughput)} {unit}/s total"
    return "No mean: no epoch is longer than --warm_up_steps."


def _append_to_log(name: str, lines: list[str]) -> None:
    make_folder(Path("log"))
    with Path("log", name).open("a", encoding="utf-8", errors="replace") as log:
        print(masked("\n".join([*lines, ""])), file=log)


COMMANDS = (Command("aime", "Take the flags of aime-team/pytorch-benchmarks", add_flags, _perform),)
