"""Defines each option once, so that it means the same in every command."""

import argparse
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn, get_args

from trainmark.errors import InputError, suggest
from trainmark.plan.benchmarks import builtin_folders
from trainmark.plan.frozen import KernelMode, Loader, Precision, Scaling
from trainmark.plan.options import Options, parse_settings


def _number(help: str, metavar: str = "N") -> dict[str, Any]:
    return {"type": int, "metavar": metavar, "help": help}


def _text(metavar: str, help: str) -> dict[str, Any]:
    return {"metavar": metavar, "help": help}


def _choice(literal: Any, help: str) -> dict[str, Any]:
    return {"type": str.lower, "choices": get_args(literal), "help": help}


def _switch(help: str) -> dict[str, Any]:
    return {"action": "store_true", "help": help}


def names(text: str) -> list[str]:
    """Parse a list of names that commas separate."""
    if listed := [name.strip() for name in text.split(",") if name.strip()]:
        return listed
    raise argparse.ArgumentTypeError("it is empty")


def precision_name(text: str) -> str:
    """Parse the name of a precision, and say ours for mixed precision."""
    if re.search("amp|mixed|half|auto|float16|^16$", text, re.IGNORECASE):
        raise argparse.ArgumentTypeError(
            f"{text!r} names no precision. For automatic mixed precision (AMP), give bf16, or fp16 "
            "on a GPU older than the A100"
        )
    return text.lower()


def duration_s(text: str) -> float:
    """Parse a time such as 30m into seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|d)", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 30m, 12h or 2d")
    return float(match[1]) * {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}[match[2]]


def share(text: str) -> float:
    """Parse a fraction or a percentage that lies between 0 and 1."""
    with suppress(ValueError):
        value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < value < 1:
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a share between 0 and 1, such as 0.05 or 5%")


OPTIONS: dict[str, dict[str, Any]] = {
    "platform": _text(
        "NAME|FILE",
        "such as DGXH100, 8xH100-PCIe or CPU (see `trainmark platforms`); else detected",
    ),
    "quick": _switch("a small recipe and target, on data inside the package"),
    "data": _text("PATH", "the data set"),
    "out": _text("DIR", "where to write"),
    "nodes": _number("number of nodes"),
    "devices": _number("GPUs on each node; processes on a CPU"),
    "batch-size": _number("samples in one device's micro-batch"),
    "global-batch-size": _number("samples in one optimizer step"),
    "scaling": _choice(Scaling, "keep the global batch by gradient accumulation, or rescale"),
    "precision": {
        **_choice(
            Precision, "fp32 has TF32 off; fp16 and bf16 are mixed (AMP); fp8 needs a transformer"
        ),
        "type": precision_name,
    },
    "loader": _choice(Loader, "dali where it is installed"),
    "workers": _number("loader processes for each device"),
    "compile": {"action": argparse.BooleanOptionalAction, "help": "use torch.compile"},
    "kernels": _choice(KernelMode, "auto takes each tuned operator that proves right and faster"),
    "model": _text("NAME", "another model than the recipe's, such as timm/NAME or a config.json"),
    "weights": _text("SOURCE", "a file, a folder or a hub name"),
    "predictions": _text("FILE", "score this file instead of weights"),
    "seed": _number("of the first run; further runs count up (default: random)"),
    "runs": _number("how many runs, each with its own seed and folder"),
    "max-steps": _number("stop after this many optimizer steps"),
    "checkpoint-every": _number("save this often, as well as hourly; it is timed", "STEPS"),
    "resume": _text("FOLDER", "continue a run from its newest checkpoint, and then its set"),
    "clear-caches": _switch("empty the page cache before each run, as the rules ask"),
    "bind-cores": _switch("give each rank its own cores, near its GPU"),
    "telemetry": {"action": argparse.BooleanOptionalAction, "help": "sample the GPUs (default)"},
    "tensorboard": _switch("also write TensorBoard events"),
    "profile": _switch("write a PyTorch trace of a few steps; it slows them"),
    "org": _text("NAME", "the submitting organisation"),
    "ruleset": _text("X.Y.Z", "the round of the MLPerf rules (default: the benchmark's own)"),
    "set": {"action": "append", **_text("KEY=VALUE", "change a key of the recipe; repeatable")},
    "json": _switch("print one JSON object; progress goes to standard error"),
}
#: What `throughput` and `diagnose` both take.
MEASURING_OPTIONS = (
    "platform",
    "quick",
    "data",
    "nodes",
    "global-batch-size",
    "loader",
    "workers",
    "compile",
    "kernels",
    "model",
    "weights",
    "seed",
    "bind-cores",
    "ruleset",
    "set",
    "json",
)

#: The examples that close each `--help`, by the words that name the command.
EXAMPLES: dict[str, tuple[str, ...]] = {
    "trainmark": ("run resnet50 --quick", "throughput bert", "accept --out accepted"),
    "trainmark run": (
        "run resnet50 --quick",
        "run resnet50 --data /data/imagenet --runs 5 --clear-caches",
        "run resnet50 --resume results/run_2",
    ),
    "trainmark plan": (
        "plan bert --platform DGXH100 --nodes 4",
        "plan resnet50 --platform 8xH100-PCIe",
        "plan bert --platform DGXH100 --data /shared/bert --emit sbatch",
        "plan bert --platform 64xH100 --emit kubernetes --image example.com/trainmark:1",
    ),
    "trainmark evaluate": (
        "evaluate resnet50 --data /data/imagenet --weights timm/resnet50.a1_in1k",
    ),
    "trainmark data": (
        "data fetch maskrcnn --out /shared/coco",
        "data check maskrcnn --data /shared/coco",
    ),
    "trainmark data fetch": ("data fetch maskrcnn --out /shared/coco",),
    "trainmark data prepare": (
        "data prepare llama31_8b --data texts --tokenizer tokenizer.json --out tokens",
    ),
    "trainmark data check": ("data check maskrcnn --data /shared/coco",),
    "trainmark data stage": ("data stage maskrcnn --data /shared/coco --out /scratch/coco",),
    "trainmark throughput": (
        "throughput all",
        "throughput bert --repeats 5 --out before",
        "throughput resnet50 --devices 1,2,4,8 --precision fp32,bf16",
    ),
    "trainmark diagnose": ("diagnose resnet50", "diagnose resnet50 --data /data/imagenet"),
    "trainmark platforms": ("platforms", "platforms --json"),
    "trainmark doctor": ("doctor",),
    "trainmark selftest": ("selftest --minutes 30 --out selftest.json",),
    "trainmark accept": (
        "accept --out rehearsed --quick",
        "accept --out accepted --expect promised.toml",
        "accept --out again --baseline accepted --soak 12h",
        "accept --out reference --storage /shared/scratch --write-expect promised.toml",
    ),
    "trainmark health": ("health", "health --expect promised.toml"),
    "trainmark compare": ("compare before after",),
    "trainmark score": ("score results", "score logs --ruleset 5.1.0"),
    "trainmark package": (
        "package results --org Acme --out draft",
        "package results --org Acme --out final --system draft/system.toml",
    ),
    "trainmark report": ("report results --out report.html", "report march april may"),
    "trainmark aime": ("aime --num_gpus 2 --batch_size 192 -amp",),
}


def examples_of(command: str) -> str | None:
    lines = [f"  trainmark {words}" for words in EXAMPLES.get(command, ())]
    return "\n".join(["examples:", *lines]) if lines else None


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are `InputError`s with a cause and a fix."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**{"allow_abbrev": False, **keywords})
        self.epilog = examples_of(self.prog)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        """Refuse an unknown option within its command, where the right ones can be suggested."""
        namespace, unknown = super().parse_known_args(*arguments, **keywords)
        if unknown and unknown[0].startswith("--"):
            flag = unknown[0].partition("=")[0]
            known = [name for name in self._option_string_actions if name.startswith("--")]
            raise InputError(f"`{self.prog}` has no option {flag}. {suggest(flag, known)}")
        return namespace, unknown

    def add_benchmark(self) -> None:
        choices = ", ".join(builtin_folders())
        self.add_argument("benchmark", metavar="BENCH", help=f"{choices}, or a benchmark's folder")

    def add_options(self, wanted: Iterable[str]) -> None:
        for name in wanted:
            self.add_argument(f"--{name}", default=None, **OPTIONS[name])


def options_of(arguments: argparse.Namespace, **overrides: Any) -> Options:
    """Return the options that were given on the command line, validated."""
    values = {**vars(arguments), **overrides}
    given = {key: values[key] for key in Options.model_fields if values.get(key) is not None}
    if empty := [key for key, value in given.items() if value == ""]:
        raise InputError(f"--{empty[0].replace('_', '-')} is empty. Is a shell variable unset?")
    if values.get("set"):
        given["settings"] = parse_settings(values["set"])
    return Options.parse(given, "Options")
