"""Describes a command that is to run on a cluster, with its nodes and the files that it needs."""

import argparse
import json
import math
import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.api import Preview
from trainmark.errors import InputError
from trainmark.files import with_home
from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark
from trainmark.plan.options import Options
from trainmark.plan.own_model import model_path
from trainmark.plan.plan import Plan
from trainmark.plan.platforms import Platform, find_platform
from trainmark.plan.resolve import nodes_and_devices

#: A job gives these itself, and clears the caches as the rules ask.
_JOB_OPTIONS = ("platform", "nodes", "devices", "data", "out", "seed", "runs", "clear_caches")
_NO_FLAGS = ("settings", "model_facts")
#: The options that a measuring command's words are stripped of, to be given again in full.
_REWRITTEN = (
    *("emit", "image", "volume", "platform", "nodes", "devices", "out", "data", "weights"),
    *("benchmarks", "expect", "baseline", "storage", "write-expect"),
)
#: A pod's name adds its index to the job's, and has at most 63 characters.
_LONGEST_SUBJECT = 32


@dataclass(frozen=True)
class ClusterJob:
    """A command for one process on each node, which starts that node's ranks."""

    #: It is new each time, and suits a DNS label.
    name: str
    command: str
    #: All arguments but those that the fields below give.
    words: tuple[str, ...]
    platform: Platform
    #: What `--platform` is given, unless `files` has it.
    platform_name: str
    nodes: int
    devices: int
    minutes: int
    #: None if the user has named none.
    out: Path | None
    data: Path | None = None
    needs_data: bool = False
    #: Small files of settings, by their options.
    files: tuple[tuple[str, Path], ...] = ()
    #: The other folders that it reads, and that it writes.
    inputs: tuple[Path, ...] = ()
    outputs: tuple[Path, ...] = ()

    @property
    def is_training(self) -> bool:
        return self.command == "run"

    @property
    def has_gpus(self) -> bool:
        return self.platform.accelerator == "cuda"

    @property
    def has_nvidia_gpus(self) -> bool:
        return self.has_gpus and self.platform.compute_capability is not None

    @property
    def results(self) -> Path | None:
        """The command's `--out`. Runs get a folder of their own, so that only they are resumed."""
        return self.out / self.name if self.out and self.is_training else self.out

    def arguments(self) -> list[str]:
        """Return all that follows `trainmark`."""
        options = {"platform": self.platform_name, **dict(self.files), "nodes": self.nodes}
        paths = {"data": self.data, "out": self.results}
        return [self.command, *self.words, *as_flags(options | paths)]

    def mounts(self) -> dict[Path, bool]:
        """Return each folder that a container needs, and whether it is written."""
        read = [*([folder_of(self.data)] if self.data else []), *self.inputs]
        written = [*([self.out] if self.out else []), *self.outputs]
        return dict.fromkeys(read, False) | dict.fromkeys(written, True)


def as_flags(values: dict[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def folder_of(path: Path) -> Path:
    """Return the folder to mount for a path, which may be missing here. A file needs its own."""
    is_file = path.is_file() if path.exists() else path.suffix[1:].isalpha()
    return path.parent if is_file else path


def refuse_unmountable(paths: Iterable[tuple[str, object]]) -> None:
    """Refuse a path with a separator that a list of mounts has no way to quote."""
    for owner, path in paths:
        if re.search("[,:\n]", str(path or "")):
            raise InputError(
                f"{owner} needs {path} mounted in the container, but the path of a mount cannot "
                "have a comma, a colon or a line break. Move or rename that."
            )


def training_job(preview: Preview, has_out: bool) -> ClusterJob:
    """Return the job of all of a plan's trials, which goes on with them if it is started again."""
    plan, options = preview.plan, preview.plan.options
    counts: dict[str, object] = {
        "devices": plan.devices,
        "runs": preview.trials,
        "seed": options.seed,
    }
    words = [plan.locator, *as_flags(counts), *other_options(options.replace(bind_cores=True))]
    return ClusterJob(
        name=_new_name(plan.benchmark.name),
        command="run",
        words=(*words, "--clear-caches", "--auto-resume"),
        platform=plan.platform,
        platform_name=str(options.platform),
        nodes=plan.nodes,
        devices=plan.devices,
        minutes=preview.walltime_minutes,
        out=_full(options.out) if has_out else None,
        data=plan.data and _full(plan.data),
        needs_data=plan.needs_data,
        files=_platform_file(str(options.platform)),
        inputs=(*_own_folders([plan.benchmark]), *input_folders(plan).values()),
    )


def other_options(options: Options) -> list[str]:
    """Return the options that a job does not give by itself, as words of a command."""
    words = []
    for key, value in options:
        flag = key.replace("_", "-")
        if key in (*_JOB_OPTIONS, *_NO_FLAGS) or value == Options.model_fields[key].default:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words.append(f"--{flag}={value}")
    settings = options.settings.items()
    return words + [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings]


def input_folders(plan: Plan) -> dict[str, Path]:
    """Return the folders of the model, the weights and the files of `--set`, by their options."""
    named = {"--weights": plan.options.weights}
    if path := model_path(plan.options.model):
        named |= zip(("--model", "The link in --model"), model_folders(path), strict=False)
    for key in sorted(plan.options.settings.keys() & plan.recipe.keys_naming_files):
        named[f"--set {key}"] = plan.options.settings[key]
    paths = {option: Path(str(value or "")) for option, value in named.items()}
    return {option: folder_of(_full(path)) for option, path in paths.items() if path.is_absolute()}


def measuring_job(
    arguments: argparse.Namespace, minutes: float, models: Sequence[str] = ()
) -> ClusterJob:
    """Return the job that runs a parsed `accept`, `throughput`, `diagnose` or `doctor`."""
    command, *words = _without_rewritten(arguments.words)
    given = {name: getattr(arguments, name.replace("-", "_"), None) for name in _REWRITTEN}
    benchmarks, words = _with_full_benchmarks(arguments, words)
    platform, _ = find_platform(arguments.platform, next(iter(benchmarks), find_benchmark("bert")))
    counts = given["devices"] if isinstance(given["devices"], list) else [given["devices"]]
    sizes = {"platform": arguments.platform, "nodes": given["nodes"], "devices": max(counts)}
    nodes, devices = nodes_and_devices(platform, Options.parse(sizes, "Options"), None)

    paths = {name: given[name] for name in ("weights", "baseline", "storage", "write-expect")}
    if paths["weights"] and not (Path(paths["weights"]).exists() or paths["weights"][0] in "/~"):
        words.append(f"--weights={paths.pop('weights')}")  # a name on the hub
    paths["storage"] = paths["storage"] or _promised_storage(given["expect"], benchmarks)
    full = {name: _full(path) for name, path in paths.items() if path}
    words += as_flags({"devices": ",".join(str(count or devices) for count in counts), **full})
    if command in ("throughput", "diagnose") and "--bind-cores" not in words:
        words.append("--bind-cores")
    read = [folder_of(full[name]) for name in ("weights", "baseline") if name in full]
    for path in filter(None, map(model_path, models)):
        read += model_folders(path)
        words = _with_full_model(words, path)
    written = [full.get("storage"), full["write-expect"].parent if "write-expect" in full else None]
    promises = (("expect", _full(given["expect"])),) if given["expect"] else ()
    return ClusterJob(
        name=_new_name(command),
        command=command,
        words=tuple(words),
        platform=platform,
        platform_name=arguments.platform,
        nodes=nodes,
        devices=devices,
        minutes=math.ceil(minutes),
        out=_full(given["out"]) if given["out"] else None,
        data=_full(given["data"]) if given["data"] else None,
        files=(*_platform_file(arguments.platform), *promises),
        inputs=(*_own_folders(benchmarks), *read),
        outputs=tuple(filter(None, written)),
    )


def model_folders(path: Path) -> list[Path]:
    """Return the folders to mount for a config. In the hub's cache it links to another folder."""
    file = path / "config.json" if path.is_dir() else path
    return [file.parent, file.resolve().parent] if file.is_symlink() else [file.parent]


def _with_full_model(words: list[str], path: Path) -> list[str]:
    """Put a model's full path in the place of any other way in which the words name it."""

    def rewritten(before: str, word: str) -> str:
        prefixes = {"--model": [""], "--set": ["model="]}.get(before, ["--model=", "--set=model="])
        for prefix in prefixes:
            if word.startswith(prefix) and _full(word.removeprefix(prefix).strip("\"'")) == path:
                return f"{prefix}{path}"
        return word

    return list(map(rewritten, ["", *words], words))


def _without_rewritten(words: list[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in _REWRITTEN:
        parser.add_argument(f"--{name}")
    parser.add_argument("--json", action="store_true")
    return parser.parse_known_args(words)[1]


def _with_full_benchmarks(
    arguments: argparse.Namespace, words: list[str]
) -> tuple[list[Benchmark], list[str]]:
    """Return the benchmarks that are named, and the words with each folder's full path."""
    from trainmark.measure.variants import select_benchmarks

    if names := getattr(arguments, "benchmarks", None):
        benchmarks = list(map(find_benchmark, names))
        return benchmarks, [*words, f"--benchmarks={_listed(benchmarks)}"]
    if not (text := getattr(arguments, "benchmark", None)):
        return [], words
    benchmarks, is_all = select_benchmarks(text)
    own = [benchmark for benchmark in benchmarks if not benchmark.is_built_in]
    full = ",".join(filter(None, ["all", _listed(own)])) if is_all else _listed(benchmarks)
    return benchmarks, [full if own and word == text else word for word in words]


def _listed(benchmarks: Iterable[Benchmark]) -> str:
    return ",".join(benchmark.locator for benchmark in benchmarks)


def _promised_storage(expect: Path | None, benchmarks: list[Benchmark]) -> Path | None:
    """Check the promises before the job waits in a queue, and return their folder to time."""
    if expect is None:
        return None
    from trainmark.accept.contract import read_contract

    known = {*builtin_folders(), *(benchmark.name for benchmark in benchmarks)}
    path = read_contract(expect, known).storage.path
    return expect.parent / path if path else None


def _own_folders(benchmarks: Iterable[Benchmark]) -> list[Path]:
    return [one.folder for one in benchmarks if not one.is_built_in]


def _platform_file(platform: str) -> tuple[tuple[str, Path], ...]:
    return (("platform", _full(platform)),) if Path(platform).is_file() else ()


def _full(path: str | Path) -> Path:
    """Make a path absolute and plain. Links stay, since they may lead elsewhere on the nodes."""
    return Path(os.path.normpath(with_home(path).absolute()))


def _new_name(subject: str) -> str:
    letters = re.sub("[^a-z0-9]+", "-", subject.lower())[:_LONGEST_SUBJECT].strip("-")
    return "-".join(filter(None, ["trainmark", letters, secrets.token_hex(3)]))
