"""Chooses the files of this installation that a submission publishes."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainmark.errors import InputError
from trainmark.source import (
    FILE_LIST,
    checksum_of,
    path_of,
    shipped_files,
    unlisted_entries,
    unlisted_imports,
)

_UNLISTED, _LINKED, _CHANGED = "not part of trainmark", "a link", "changed since it was listed"


class Code(NamedTuple):
    names: list[str]
    #: The reason for each path that is not published.
    left_out: dict[Path, str]


def choose_code(locators: Collection[str]) -> Code:
    """Choose the listed files, and refuse if these benchmarks would not run on them alone."""
    listed = shipped_files()
    _check_is_complete(locators, listed)
    needed = ["data/"]
    for name in locators:
        needed += [f"benchmarks/{name}/benchmark.toml", f"benchmarks/{name}/quick/"]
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


def copy_code(code: Code, target: Path) -> None:
    """Lay the package out as a wheel does, whether it runs from a wheel or from a checkout."""
    for name in code.names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path_of(name), target / name, follow_symlinks=False)


def _check_is_complete(locators: Collection[str], listed: Collection[str]) -> None:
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
