"""Moves finished files from a work folder into `--out`, and replaces no file of the user's.

A benchmark's code never writes to `--out` itself, so none can harm what the user keeps there.
"""

import itertools
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainmark.data.preparation.ledger import Ledger, sums_of
from trainmark.data.preparation.parallel_reads import in_threads
from trainmark.errors import abridge
from trainmark.files import refuse_to_replace

SET_ASIDE = ".trainmark-replaced"


def names_in(folder: Path) -> Iterator[str]:
    """Yield the relative names of all that is not a folder. A link counts as a file."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from (f"{entry.name}/{name}" for name in names_in(Path(entry)))
        else:
            yield entry.name


def is_same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def lend(out: Path, work: Path, names: Iterable[str]) -> list[str]:
    """Link files of `out` into `work`, where they need no room. Return those that were linked."""
    lent = []
    for name in names:
        # Where the file system has no hard links, the file is made again.
        with suppress(OSError):
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).hardlink_to(out / name)
            lent.append(name)
    return lent


def with_paths_in(out: Path, work: Path, outcome: dict[str, Any]) -> dict[str, Any]:
    """Return a report in which the paths of files are those that they have once delivered."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        return str(value).replace(str(work), str(out)) if isinstance(value, str | Path) else value

    return {key: moved(value) for key, value in outcome.items()}


class Delivery:
    """One move of a work folder's files into `--out`."""

    def __init__(self, work: Path, out: Path, earlier: Ledger, keeps_earlier: bool) -> None:
        """Plan the move, or refuse it. Nothing is changed yet.

        Unless it `keeps_earlier`, the files of `earlier` that were not made again will go.
        """
        self._work, self._out = work, out
        names, ours = set(names_in(work)), earlier.written()
        made = sums_of(work, sorted(names), "Recording checksums")
        taken = _existing(out, names)
        dropped = set() if keeps_earlier else _existing(out, ours - names)
        linked = {name for name in taken & made.keys() if is_same_file(work / name, out / name)}
        found = sums_of(out, sorted((taken - linked) | dropped), f"Comparing with {out}")
        found |= {name: made[name] for name in linked}
        self._same = {name for name in taken if name in made and found.get(name) == made[name]}
        refuse_to_replace(out / name for name in sorted(taken - self._same - ours))
        refuse_other_than_folders(out, (names - self._same) | dropped)
        leaving = (taken - self._same) | dropped
        self._changed = {name for name in leaving if found.get(name) != earlier.files[name]}
        self._dropped = dropped - self._changed
        kept = earlier.files if keeps_earlier else {}
        borrowed = (self._same - ours) | (kept.keys() - ours - names)
        #: What `out` will hold.
        self.ledger = Ledger(files={**kept, **made}, borrowed=tuple(sorted(borrowed)))

    def perform(self) -> None:
        if self._changed:
            self._set_changed_aside()
        for name in self._dropped:
            (self._out / name).unlink()
        self._move("")

    def _set_changed_aside(self) -> None:
        """Move changed files to a side folder, since damage cannot be told from an edit."""
        folders = (self._out / SET_ASIDE / str(number) for number in itertools.count())
        aside, names = next(path for path in folders if not path.exists()), sorted(self._changed)
        for name in names:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            (self._out / name).rename(aside / name)
        print(
            f"Moved the changed {abridge(names)} to {aside}. Delete that folder unless it holds "
            "an edit of yours.",
            file=sys.stderr,
        )

    def _move(self, prefix: str) -> None:
        """Move the files under `prefix`. A new folder moves whole, however many files it holds."""
        for source in list((self._work / prefix).iterdir()):
            name = f"{prefix}{source.name}"
            target = self._out / name
            if source.is_dir() and not source.is_symlink() and target.is_dir():
                self._move(f"{name}/")
            elif name not in self._same:
                source.replace(target)


def _existing(folder: Path, names: Collection[str]) -> set[str]:
    tops = {entry.name for entry in folder.iterdir()}
    likely = [name for name in names if name.partition("/")[0] in tops]
    exists = in_threads(lambda name: os.path.lexists(folder / name), likely)
    return {name for name, is_there in zip(likely, exists, strict=True) if is_there}


def _folders_of(names: Iterable[str]) -> set[Path]:
    parents = {Path(parent) for parent in {name.rpartition("/")[0] for name in names}}
    return {folder for parent in parents for folder in (parent, *parent.parents)} - {Path()}


def refuse_other_than_folders(out: Path, names: Iterable[str]) -> None:
    """Refuse a file or link where `names` need a folder.

    Through a link, they would land among the user's files.
    """
    folders = (out / folder for folder in sorted(_folders_of(names)))
    refuse_to_replace(folder for folder in folders if folder.is_symlink() or not folder.is_dir())
