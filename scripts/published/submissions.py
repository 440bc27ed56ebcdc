"""Reads the closed division's sets from clones of mlcommons/training_results_v*."""

import ast
import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.errors import InputError
from trainmark.plan.rulesets import find_ruleset
from trainmark.records.reader import read_log
from trainmark.report.runs import Run
from trainmark.report.score import SCALING_FILE, mlperf_benchmarks

LORA = "llama2_70b_lora"
_ROUND = re.compile(r"training_results_v(\d+\.\d+)")
_SET_FILE = re.compile(
    rf"([^/]+)/results/([^/]+)/([^/]+)/(result_[^/]*\.txt|{re.escape(SCALING_FILE)})"
)


class Clone:
    """One round's repository at its HEAD. It needs no work tree."""

    def __init__(self, path: Path) -> None:
        rounds = _ROUND.findall(str(path.resolve()))
        if not rounds:
            raise InputError(
                f"The path {path} does not say which round it holds. "
                "Keep the repository's name, such as training_results_v5.1."
            )
        self.path = path
        self.round: str = rounds[-1]
        self.commit = self._git("rev-parse", "HEAD").decode().strip()
        entries = self._git("ls-tree", "-r", "-z", "HEAD").decode(errors="replace").split("\0")
        described = (entry.split("\t", 1) for entry in entries if entry)
        #: The object that holds each file.
        self.files = {name: description.split()[2] for description, name in described}

    def read(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return the contents of these files, without those whose object the clone lacks."""
        names = list(names)
        request = "".join(f"{self.files[name]}\n" for name in names).encode()
        answer = self._git("cat-file", "--batch", request=request)
        contents, position = {}, 0
        for name in names:
            start = answer.index(b"\n", position) + 1
            size = answer[position:start].split()[-1]
            position = start
            if size != b"missing":
                contents[name] = answer[start : start + int(size)]
                position += int(size) + 1
        return contents

    def _git(self, *arguments: str, request: bytes = b"") -> bytes:
        done = subprocess.run(
            ["git", "-C", str(self.path), *arguments], input=request, capture_output=True
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip()
            raise InputError(f"Cannot read {self.path}: {cause}. Name a git repository.")
        return done.stdout


@dataclass(frozen=True)
class Submission:
    """One set of the closed division, as it was submitted."""

    round: str
    submitter: str
    #: The name of the system's folder.
    system: str
    #: MLPerf's name.
    benchmark: str
    #: The system's file, which names the accelerator and counts it.
    description: dict[str, Any]
    runs: list[Run]
    #: Why the set cannot be read, in which case it has no runs.
    unreadable: str = ""

    @property
    def name(self) -> str:
        return f"{self.round} {self.submitter}/{self.system}/{self.benchmark}"

    @property
    def folder(self) -> str:
        """Where its logs lie in the round's repository."""
        return f"{self.submitter}/results/{self.system}/{self.benchmark}"


def submissions(clone: Clone, work_folder: Path) -> Iterator[Submission]:
    """Yield the closed division's sets of trainmark's MLPerf benchmarks, with their logs parsed.

    Each `scaling.json` stays in `work_folder`, where the scorer looks for it.
    """
    sets: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in clone.files:
        if (match := _SET_FILE.fullmatch(name)) and match[3] in mlperf_benchmarks():
            sets[match.groups()[:3]].append(name)

    for (submitter, system, benchmark), names in sorted(sets.items()):
        description, runs, unreadable = {}, [], ""
        try:
            description = _description(clone, f"{submitter}/systems/{system}.json")
            if str(description.get("division")).strip().lower() != "closed":
                continue
            runs = _runs(clone, names, work_folder / clone.round)
        except InputError as error:
            unreadable = str(error)
        yield Submission(clone.round, submitter, system, benchmark, description, runs, unreadable)


def _description(clone: Clone, name: str) -> dict[str, Any]:
    try:
        text = clone.read([name])[name].decode("utf-8-sig", errors="replace")
        return _early_description(text) if text.startswith("org: ") else dict(json.loads(text))
    except (KeyError, ValueError):
        raise InputError("Its system file is missing, or is not JSON.") from None


def _early_description(text: str) -> dict[str, Any]:
    """Read a system file of NVIDIA's in round 0.6, which has a log's event on each line."""
    lines = (line.split(": ", 1) for line in text.splitlines())
    values = {key: json.loads(event)["value"] for key, event in lines}
    entry = ast.literal_eval(values["entry"])
    nodes = ast.literal_eval(entry["nodes"])
    return {
        "division": values["division"],
        "framework": entry["framework"],
        "accelerator_model_name": nodes["accelerator"],
        "accelerators_per_node": nodes["num_accelerators"],
        "number_of_nodes": nodes["num_nodes"],
    }


def _runs(clone: Clone, names: list[str], folder: Path) -> list[Run]:
    contents = clone.read(names)
    if len(contents) < len(names):
        raise InputError("The clone lacks some of its logs.")
    runs = []
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        if path.name != SCALING_FILE:
            runs.append(Run(path, read_log(path, find_ruleset(clone.round))))
            path.unlink()
    if not runs:
        raise InputError("It has no logs.")
    return runs
