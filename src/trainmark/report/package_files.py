"""Chooses the code that a submission publishes, and writes the submission's files."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Collection
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mlperf_logging.compliance_checker.mlp_parser.ruleset_310 import TOKEN

from trainmark.errors import InputError
from trainmark.files import decoded, safe_name, write_json
from trainmark.plan.rulesets import DEFAULT_RULESET
from trainmark.records.mllog import line_for
from trainmark.records.reader import read_table
from trainmark.records.run_config import RunConfig
from trainmark.records.run_folder import RunFolder
from trainmark.report.runs import Run
from trainmark.report.system_description import logged_status
from trainmark.source import (
    FILE_LIST,
    checksum_of,
    path_of,
    shipped_files,
    unlisted_entries,
    unlisted_imports,
)

#: Why a file of the installation is left out.
_UNLISTED = "not part of trainmark"
_LINKED = "a link"
_CHANGED = "changed since it was listed"
IMPLEMENTATION = "trainmark"
_README = """\
# {benchmark} on {system}

Measured with trainmark {version}, whose code is in `../{implementation}`. MLCommons has not
verified this result.

1. `./setup.sh` installs that code and its dependencies into `.venv`.
2. Get the data as `../{implementation}/trainmark/benchmarks/{name}/README.md` describes, set
   `DATADIR` to it, and check it with `./init_datasets.sh`.
3. `./run_and_time.sh` makes one run with the settings in `config.json`.{nodes}{weights}
"""
_SCRIPT = """\
#!/usr/bin/env bash
set -euo pipefail
# Relative paths are meant from where the script is called.
for name in DATADIR LOGDIR WEIGHTS; do
    if [[ -e ${{!name:-}} || ($name == LOGDIR && -n ${{LOGDIR:-}}) ]]; then
        export "$name=$(realpath -m -- "${{!name}}")"
    fi
done
cd "$(dirname "$0")"
export PYTHONPATH=$PWD/../{implementation}
"""


class Code(NamedTuple):
    """The files of this installation that a package publishes, by their names in the file list."""

    names: list[str]
    #: The reason for each path that is not published.
    left_out: dict[Path, str]


def choose_code(locators: Collection[str]) -> Code:
    """Choose the listed files, and refuse if these benchmarks would not run on them alone."""
    listed = shipped_files()
    _check_is_complete(locators, listed)
    # Every run on a GPU reads the catalogue, for its MFU.
    needed = ["data/", "platforms/gpus/catalogue.toml"]
    for name in locators:
        parts = ("benchmark.toml", "quick/", "quick_base/")
        needed += [f"benchmarks/{name}/{part}" for part in parts]
    names, left_out = [], {path_of(name): _UNLISTED for name in unlisted_entries()}
    for name, checksum in listed.items():
        if not os.path.lexists(path_of(name)):
            continue
        if not (reason := _why_left_out(name, checksum)):
            names.append(name)
        elif name.endswith(".py") or name.startswith(tuple(needed)):
            raise InputError(_describe_needed(name, reason))
        else:
            left_out[path_of(name)] = reason
    return Code(names, dict(sorted(left_out.items())))


def _copy_code(code: Code, target: Path) -> None:
    """Lay the package out as a wheel does, whether it runs from a wheel or from a checkout."""
    for name in code.names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path_of(name), target / name, follow_symlinks=False)


def _check_is_complete(locators: Collection[str], listed: Collection[str]) -> None:
    """Refuse if the code that made the runs is not all in the list of shipped files."""
    for name in listed:
        if name.startswith("/") or ".." in name.split("/"):
            raise InputError(f"{FILE_LIST} names {name}, which lies outside trainmark. Remove it.")
    for locator in locators:
        if f"benchmarks/{locator}/benchmark.toml" not in listed:
            raise InputError(
                f"A submission must hold the code that ran, but the benchmark {locator} is not "
                f"part of trainmark. Keep it in benchmarks/, list its files in {FILE_LIST} "
                "(`git add` them, then `make file-list`), and repeat the runs."
            )
    for name, importer in unlisted_imports().items():
        raise InputError(
            f"A submission must hold the code that ran, but {importer} imports {path_of(name)}, "
            f"which is not part of trainmark. If it may be published, add the line {name} to "
            f"{FILE_LIST}, as `make file-list` does for all that git tracks."
        )


def _why_left_out(name: str, checksum: str) -> str:
    """Return why a listed file is not published, or an empty string if it is."""
    path = path_of(name)
    if any(path_of(str(part)).is_symlink() for part in (name, *PurePosixPath(name).parents)):
        return _LINKED
    if not path.is_file():
        return _UNLISTED
    return _CHANGED if checksum and checksum != checksum_of(path) else ""


def _describe_needed(name: str, reason: str) -> str:
    opening = f"A submission cannot run without {path_of(name)}"
    if reason == _CHANGED:
        return (
            f"{opening}, which has been changed. Undo that or, if it may be published as it is, "
            f"remove the checksum from its line in {FILE_LIST}."
        )
    return f"{opening}, and `package` follows no link. Put the file itself in its place."


def write_tree(
    root: Path, system: str, description: dict[str, Any], sets: list[list[Run]], code: Code
) -> None:
    """Write the folders `systems`, `results` and `benchmarks` of a submission."""
    (root / "systems").mkdir(parents=True)
    write_json(root / "systems" / f"{system}.json", description)
    labels = {
        "submission_org": description["submitter"],
        "submission_division": description["division"],
        "submission_status": logged_status(description["status"]),
    }
    for runs in sets:
        benchmark = runs[0].benchmark
        results = root / "results" / system / benchmark
        results.mkdir(parents=True)
        for number, run in enumerate(runs):
            (results / f"result_{number}.txt").write_text(_labelled(run, labels), encoding="utf-8")
        implementations = root / "benchmarks" / benchmark / "implementations"
        _copy_code(code, implementations / IMPLEMENTATION / "trainmark")
        _write_recipe(implementations / system, next(run for run in runs if run.minutes), system)


def _labelled(run: Run, labels: dict[str, str]) -> str:
    """Return the run's whole log, with the submitter, division and status filled in."""
    if not run.log.events:
        return ""
    with run.log.path.open("rb") as file:
        lines = "".join(decoded(file, run.log.path, errors="replace")).split("\n")
    for event in run.log.events:
        if event.key in labels:
            values = json.loads(event.text.removeprefix(TOKEN))
            lines[event.line - 1] = line_for(json.dumps(values | {"value": labels[event.key]}))
    return "\n".join(lines)


def _write_recipe(folder: Path, run: Run, system: str) -> None:
    """Write the scripts and settings that repeat a run."""
    assert run.config and run.result  # noqa: PT018
    config, versions, name = run.config, run.result.versions, run.result.benchmark
    folder.mkdir()
    write_json(folder / "config.json", read_table(RunFolder(run.path).config))
    write_json(
        folder / f"{system}_{IMPLEMENTATION}.json",
        {"framework": f"PyTorch {versions['torch']}", "precision": config.precision},
    )
    (folder / "platform.toml").write_text(_platform_file(config), encoding="utf-8")
    (folder / "requirements.txt").write_text(_requirements(versions))
    options = config.options
    data = '--data "${DATADIR:?Name the data set.}"' if options.data else ""
    quick = "--quick" if options.quick else ""
    weights = '--weights "${WEIGHTS:?Name the starting weights.}"' if options.weights else ""
    rules = [f"--ruleset={run.log.ruleset}"] if run.log.ruleset != DEFAULT_RULESET else []
    trainmark = ".venv/bin/python -m trainmark"
    bench = shlex.quote(name)
    scripts = {
        "setup.sh": _set_up(versions),
        "init_datasets.sh": f"{trainmark} data check {bench} {quick} {data}" if data else "",
        "run_and_time.sh": (
            f"export BENCHMARK={bench}\nexec .venv/bin/python -m trainmark.cli.launch "
            f'{shlex.join([*_arguments(config), *rules])} {quick} {data} {weights} "$@"'
        ),
    }
    for file, body in scripts.items():
        (folder / file).write_text(f"{_SCRIPT.format(implementation=IMPLEMENTATION)}{body}\n")
        (folder / file).chmod(0o755)
    nodes = f"\n   Start it with `srun -N {config.nodes} --ntasks-per-node {config.devices}`."
    readme = _README.format(
        benchmark=run.benchmark,
        system=system,
        version=versions.get("trainmark", ""),
        implementation=IMPLEMENTATION,
        name=safe_name(name),
        nodes=nodes if config.nodes > 1 else "",
        weights="\n   Set `WEIGHTS` to the starting weights." if weights else "",
    )
    (folder / "README.md").write_text(readme)


def _arguments(config: RunConfig) -> list[str]:
    """Return the options that repeat a run. They spell out each value, so no default matters."""
    flags = ("nodes", "devices", "batch_size", "global_batch_size", "precision", "loader")
    recipe = {
        key: value
        for key, value in config.recipe.items()
        if key not in ("global_batch_size", "reference_points")
    }
    arguments = ["--platform=platform.toml"]
    arguments += [f"--{key.replace('_', '-')}={getattr(config, key)}" for key in flags]
    if not config.may_compile:
        arguments.append("--compile" if config.compile else "--no-compile")
    arguments.append(f"--kernels={config.options.kernels}")
    if config.options.max_steps:
        arguments.append(f"--max-steps={config.options.max_steps}")
    return arguments + [f"--set={key}={json.dumps(value)}" for key, value in recipe.items()]


def _platform_file(config: RunConfig) -> str:
    values = {key: value for key, value in config.platform.items() if value and key != "benchmarks"}
    return "".join(
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items()
    )


def _set_up(versions: dict[str, str]) -> str:
    """Return the commands that install the run's dependencies.

    PyPI has only one build of torch, which has no code for some GPUs. So the run's build is taken
    from PyTorch's index.
    """
    lines = ["python3 -m venv .venv"]
    release, _, build = versions["torch"].partition("+")
    if re.fullmatch(r"cpu|cu\d+|rocm[\d.]+", build):
        vision = versions.get("torchvision", "").partition("+")[0]
        wanted = [f"torch=={release}", f"torchvision=={vision}" if vision else "torchvision"]
        index = f'"${{TORCH_INDEX:-https://download.pytorch.org/whl/{build}}}"'
        lines.append(f".venv/bin/pip install --index-url {index} {shlex.join(wanted)}")
    return "\n".join([*lines, ".venv/bin/pip install -r requirements.txt"])


def _requirements(versions: dict[str, str]) -> str:
    """Return trainmark's requirements, pinned where the run recorded a version."""
    lines = []
    for requirement in metadata.requires("trainmark") or []:
        name = re.split(r"[^\w-]", requirement)[0]
        if "extra ==" not in requirement:
            used = versions.get(name, "").partition("+")[0]
            lines.append(f"{name}=={used}" if used else requirement)
    return "\n".join([*lines, ""])
