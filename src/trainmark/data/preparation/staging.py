"""Copies a data set to another disk, and verifies the copy by reading it back from that disk."""

import os
import stat
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.data.preparation.completion_marker import MARKER_FILE, CompletionMarker
from trainmark.data.preparation.delivery import SET_ASIDE, refuse_other_than_folders
from trainmark.data.preparation.ledger import Ledger
from trainmark.data.preparation.parallel_reads import blocks_of, crc_of, for_each_file, in_threads
from trainmark.errors import InputError, RunError, abridge
from trainmark.files import evict, free_bytes, make_folder, refuse_to_replace, walk_files
from trainmark.folder_lock import LOCK_FILE, FolderLock
from trainmark.wording import format_bytes

_LEDGER = ".trainmark-staged.json"
_BOOKKEEPING = (MARKER_FILE, _LEDGER, LOCK_FILE, f".{MARKER_FILE}.partial", f".{_LEDGER}.partial")


class _File(NamedTuple):
    size: int
    modified_ns: int


def stage(source: Path, target: Path) -> dict[str, Any]:
    """Copy the data set in `source` to `target`, and return a report.

    A copy gets its original's time only once it is verified, so a later call can skip it.
    """
    marker = CompletionMarker(command="data stage", source=str(source.resolve()))
    _check_target(source, target, marker)
    make_folder(target)
    with FolderLock(target):
        return _fill(source, target, marker)


def _fill(source: Path, target: Path, marker: CompletionMarker) -> dict[str, Any]:
    files, left_out = _originals(source, target.resolve())
    present = _copies(target)
    if foreign := present.keys() - files.keys():
        raise InputError(
            f"{target} holds {abridge(sorted(foreign))}, which {source} does not. "
            "Remove that, or choose another --out."
        )
    missing = {name: file.size for name, file in files.items() if present.get(name) != file}
    refuse_other_than_folders(target, missing)
    # A copy that a release made has no ledger, and could hold nothing but the source's names.
    if earlier := Ledger.read(target / _LEDGER):
        refuse_to_replace(target / name for name in sorted(missing.keys() - earlier.files.keys()))
    total = sum(file.size for file in files.values())
    needed = total - sum(file.size for file in present.values())
    if needed > (free := free_bytes(target)):
        raise InputError(
            f"The copy needs {format_bytes(needed)}, but {target} has {format_bytes(free)} free. "
            "Make room, or choose another --out."
        )
    marker.leave_in(target)
    Ledger.of_unverified(files).write(target / _LEDGER)
    for folder in {(target / name).parent for name in missing}:
        folder.mkdir(parents=True, exist_ok=True)
    sums = for_each_file(
        f"Copying to {target}", missing, lambda name: _copy(source / name, target / name)
    )
    os.sync()
    for_each_file(
        "Verifying the copy", missing, lambda name: _verify(target / name, files[name], sums[name])
    )
    outcome: dict[str, Any] = {"files": len(files), "bytes": total, "copied_files": len(missing)}
    outcome["left_out"] = left_out
    marker.replace(outcome=outcome).leave_in(target)
    return outcome


def _check_target(source: Path, target: Path, marker: CompletionMarker) -> None:
    if not source.is_dir():
        raise InputError(f"--data {source} is not a folder. Name the data set's folder.")
    if target.resolve().is_relative_to(source.resolve()):
        raise InputError(f"--out {target} lies inside the data set. Choose another.")
    earlier = CompletionMarker.found_in(target)
    is_a_copy = earlier is not None and earlier.is_for_the_work_of(marker)
    names = walk_files(target) if target.exists() and not is_a_copy else ()
    if any(name != LOCK_FILE for name in names):
        raise InputError(f"{target} holds other files. Choose a new or empty --out.")


def _originals(source: Path, target: Path) -> tuple[dict[str, _File], list[str]]:
    """Return the files to copy, and the names of special files and of links into the copy."""
    names = sorted(name for name in walk_files(source) if name not in _BOOKKEEPING)
    names = [name for name in names if not name.startswith(f"{SET_ASIDE}/")]
    folders = {name.rpartition("/")[0] for name in names}
    in_copy = {name for name in folders if (source / name).resolve().is_relative_to(target)}

    def describe(name: str) -> _File | None:
        path = source / name
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            if not path.exists():
                raise InputError(f"{path} is a link to nothing. Mend it, or remove it.")
            if path.resolve().is_relative_to(target):
                return None
            status = path.stat()
        return _File(status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None

    names = [name for name in names if name.rpartition("/")[0] not in in_copy]
    described = dict(zip(names, in_threads(describe, names), strict=True))
    left_out = [name for name, file in described.items() if not file]
    left_out += [name for name in in_copy if name.rpartition("/")[0] not in in_copy]
    return {name: file for name, file in described.items() if file}, sorted(left_out)


def _copies(target: Path) -> dict[str, _File]:
    def describe(name: str) -> _File:
        status = (target / name).lstat()
        return _File(status.st_size, status.st_mtime_ns)

    names = [name for name in walk_files(target) if name not in _BOOKKEEPING]
    return dict(zip(names, in_threads(describe, names), strict=True))


def _copy(source: Path, target: Path) -> int:
    checksum = 0
    # A new file, because the old one may share its bytes with a snapshot, or be a link.
    target.unlink(missing_ok=True)
    with target.open("xb") as file:
        for block in blocks_of(source):
            checksum = zlib.crc32(block, checksum)
            file.write(block)
    return checksum


def _verify(path: Path, original: _File, wanted: int) -> None:
    evict(path)
    if (crc_of(path), path.stat().st_size) != (wanted, original.size):
        raise RunError(
            f"{path} differs from its original. Either that changed meanwhile, or this disk is "
            "faulty. Run the command again, and look in dmesg if it recurs."
        )
    os.utime(path, ns=(original.modified_ns, original.modified_ns))
