"""`data prepare`: runs a benchmark's function in a work folder, and delivers what it made."""

import hashlib
import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainmark.data.preparation.completion_marker import MOVING
from trainmark.data.preparation.delivery import Delivery, lend, names_in, with_paths_in
from trainmark.data.preparation.ledger import Ledger, sums_of
from trainmark.data.text.sources import JOB_LOG
from trainmark.errors import InputError, abridge
from trainmark.files import (
    is_hidden,
    make_folder,
    read_json,
    refuse_to_replace,
    safe_name,
    to_json,
    visible_entries,
    walk_files,
    write_json,
)
from trainmark.folder_lock import FolderLock
from trainmark.plan.plan import Plan

_PREFIX = ".trainmark-prepared"
_MOST_LISTED = 100
_BERT_MANIFEST = "prepared.json"
_SIDECAR_FILES = ("vocab.txt", "tokenizer.json", "tokenizer_config.json", "bert_config.json")


class Preparation:
    """One call of `data prepare`, which can be repeated, and goes on after an interruption."""

    def __init__(self, plan: Plan, prepare: Callable[[Plan, Path], dict[str, Any]]) -> None:
        self._plan, self._prepare, self._out = plan, prepare, plan.options.out
        self._converts_weights = bool(plan.options.weights) and not (
            plan.data or plan.options.quick
        )
        # One folder may hold both a data set and converted weights.
        kind = safe_name(plan.benchmark.name) + ("-weights" if self._converts_weights else "")
        self._ledger_file = self._out / f"{_PREFIX}-{kind}.json"
        self._scratch = self._out / f"{_PREFIX}-{kind}.partial"
        self._work, self._state_file = self._scratch / "work", self._scratch / "state.json"

    def perform(self) -> dict[str, Any]:
        """Prepare the data, or verify and mend what was prepared before.

        Verifying writes nothing, so many jobs may do it at once, also in a read-only folder.
        """
        stored = Ledger.read(self._ledger_file)
        if stored is None:
            make_folder(self._out)
        earlier = stored or self._bert_shards_of_a_release()
        self._refuse_taken_names(earlier)
        request = self._request(earlier)
        is_same_work = self._is_same_work(earlier, request)
        faults = earlier.faults_in(self._out) if is_same_work else []
        if is_same_work and not faults and earlier.outcome is not None:
            if self._scratch.exists():
                with FolderLock(self._out):
                    self._clear_up()
            return earlier.outcome
        if faults:
            print(f"Missing or damaged in {self._out}: {abridge(faults)}", file=sys.stderr)
        make_folder(self._out)
        with FolderLock(self._out):
            if Ledger.read(self._ledger_file) != stored:
                raise InputError(f"Another process has just written {self._out}. Run this again.")
            try:
                outcome = self._make(request, from_release=Ledger() if stored else earlier)
                self._deliver(earlier, request, outcome)
            except InputError as error:
                shutil.rmtree(self._scratch, ignore_errors=True)
                raise InputError(str(error).replace(str(self._work), str(self._out))) from None
        return {**outcome, "mended": faults[:_MOST_LISTED]} if faults else outcome

    def _make(self, request: dict[str, Any], from_release: Ledger) -> dict[str, Any]:
        """Go on with what an interrupted call for the same request left."""
        state = Ledger.read(self._state_file)
        if state is None or state.request != request:
            shutil.rmtree(self._scratch, ignore_errors=True)
            make_folder(self._work)
            if from_release.files:
                self._go_on_from_release(from_release)
            Ledger(request=request).write(self._state_file)
        elif state.outcome is not None:
            return state.outcome
        outcome = with_paths_in(self._out, self._work, self._prepare(self._plan, self._work))
        Ledger(request=request, outcome=outcome).write(self._state_file)
        return outcome

    def _deliver(self, earlier: Ledger, request: dict[str, Any], outcome: dict[str, Any]) -> None:
        delivery = Delivery(self._work, self._out, earlier, keeps_earlier=False)
        # From here on the work folder is not whole, and both sets of files are trainmark's.
        self._state_file.unlink()
        (self._out / MOVING).touch()
        both = {name: earlier.files[name] for name in earlier.written()} | delivery.ledger.files
        delivery.ledger.replace(files=both, request=request).write(self._ledger_file)
        delivery.perform()
        delivery.ledger.replace(request=request, outcome=outcome).write(self._ledger_file)
        self._clear_up()

    def _clear_up(self) -> None:
        (self._out / MOVING).unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _refuse_taken_names(self, earlier: Ledger) -> None:
        """Refuse, before hours of work, to replace the user's files of the declared names.

        Delivering refuses whatever a benchmark has not declared.
        """
        patterns = () if self._converts_weights else self._plan.benchmark.manifest.prepared_names
        known = {name.partition("/")[0] for name in earlier.files}
        for path in self._out.glob(f"{_PREFIX}-*-weights.json"):
            known |= (Ledger.read(path) or Ledger()).files.keys()
        others = (Path(entry) for entry in visible_entries(self._out) if entry.name not in known)
        taken = (path for path in others if _matches(path.name, patterns))
        try:
            refuse_to_replace(path for path in taken if not path.is_dir() or any(walk_files(path)))
        except InputError as error:
            raise InputError(
                f"{error} A set that 0.1.0 prepared cannot be told from your own files, but it "
                "needs no preparing again: `run --data` takes it as it is."
            ) from None

    def _is_same_work(self, earlier: Ledger, request: dict[str, Any]) -> bool:
        """Say whether the folder holds this request's work.

        Input that was edited is prepared again. Another data set is never replaced.
        """
        if not earlier.request or not any((self._out / name).exists() for name in earlier.files):
            return False
        before, now = earlier.request["options"], request["options"]
        other = [key for key in {**before, **now} if before.get(key) != now.get(key)]
        has_same_contents: bool = earlier.request["contents"] == request["contents"]
        if not has_same_contents and earlier.request["paths"] != request["paths"]:
            other.append("inputs")
        if other:
            raise InputError(
                f"{self._out} was prepared with other {', '.join(other)}. Choose another --out."
            )
        if not has_same_contents:
            print(f"The input has changed since {self._out} was prepared.", file=sys.stderr)
        return has_same_contents

    def _request(self, earlier: Ledger) -> dict[str, Any]:
        """Describe the options, and the places and contents of the files that they name."""
        plan = self._plan
        options = plan.options.model_dump(include={"quick", "model", "seed", "data", "weights"})
        options |= plan.options.settings
        named = {key: _sources_of(key, value) for key, value in options.items()}
        inputs = {key: sources for key, sources in named.items() if sources}
        paths = {key: options.pop(key) for key in inputs}
        if plan.locator != plan.benchmark.name:
            inputs["benchmark"] = sorted(plan.benchmark.folder.glob("*.py"))
            inputs["benchmark"].append(plan.benchmark.folder / "benchmark.toml")
        digest, made = hashlib.sha256(), {self._out.resolve() / name for name in earlier.written()}
        for _, sources in sorted(inputs.items()):
            for source in sources:
                digest.update(self._contents_of(source, made).encode())
        if plan.data and not (plan.data.is_dir() or plan.data.is_file()):
            # A pipe can be read only once, and gives something else each time.
            options["data"] = uuid.uuid4().hex
        request: dict[str, Any] = json.loads(to_json({"options": options, "paths": paths}))
        return request | {"contents": digest.hexdigest()}

    def _contents_of(self, source: Path, made: set[Path]) -> str:
        """Return the checksums of a file or folder, without the files that this command makes."""
        folder, out = (source if source.is_dir() else source.parent).resolve(), self._out.resolve()
        names = [source.name]
        if source.is_dir():
            inside = walk_files(folder, above=frozenset({out} - {folder}))
            names = sorted(name for name in inside if not any(map(is_hidden, name.split("/"))))
            # Or a job that is started again would never go on with its work.
            names = [name for name in names if not re.fullmatch(JOB_LOG, name.rpartition("/")[2])]
        # A file that cannot be read is left to the benchmark, which may not need it.
        names = [name for name in names if os.access(folder / name, os.R_OK)]
        names = [name for name in names if folder / name not in made]
        sums = sums_of(folder, names, f"Reading {source}")
        return repr(sums) if sums else ""

    def _bert_shards_of_a_release(self) -> Ledger:
        """List the files of a set without a ledger.

        Only BERT left a manifest, which shows who wrote its files.
        """
        path = self._out / _BERT_MANIFEST
        if self._plan.benchmark.name != "bert" or self._converts_weights or not path.is_file():
            return Ledger()
        manifest = None
        with suppress(InputError):
            manifest = read_json(path)
        if not isinstance(manifest, dict) or not {"inputs", "vocabulary"} <= manifest.keys():
            return Ledger()
        patterns = [_BERT_MANIFEST, "train/part_*.hdf5", "eval/part_eval.hdf5", ".held_out/*.hdf5"]
        if manifest.get("complete"):
            patterns += ["vocab.txt", "tokenizer_config.json"]
        names = [name for name in names_in(self._out) if _matches(name, patterns)]
        if manifest.get("complete"):
            return Ledger.of_unverified(names)
        return Ledger(files=sums_of(self._out, names, "Recording checksums"))

    def _go_on_from_release(self, ledger: Ledger) -> None:
        """Take over a release's unfinished work. Its finished shards were never verified."""
        manifest = read_json(self._out / _BERT_MANIFEST)
        write_json(self._work / _BERT_MANIFEST, manifest | {"complete": None})
        if not manifest.get("complete"):
            lend(self._out, self._work, [name for name in ledger.files if name.endswith(".hdf5")])


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _sources_of(option: str, value: object) -> list[Path]:
    """Return the files that an option names. Only `--data` is read with its subfolders."""
    if option == "model" or not isinstance(value, str | Path) or not str(value):
        return []
    path = Path(value).absolute()
    # Unlike Path's, these tests take a text that is too long for a path.
    if os.path.isdir(path):  # noqa: PTH112
        files = (Path(entry) for entry in visible_entries(path) if entry.is_file())
        return [path] if option == "data" else list(files)
    if option == "weights" and (path.is_file() or Path(f"{path}.index").is_file()):
        return _parts_of_weights(path)
    return [path] if os.path.isfile(path) else []  # noqa: PTH113


def _parts_of_weights(path: Path) -> list[Path]:
    """Return a file of weights, or those of a prefix, with the files that are read beside it."""
    beside = (Path(entry) for entry in visible_entries(path.parent) if entry.is_file())
    return [file for file in beside if path.stem in file.name or file.name in _SIDECAR_FILES]
