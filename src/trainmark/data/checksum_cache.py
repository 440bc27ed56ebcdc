"""Remembers which large files matched their checksums, so that a set of runs reads them once."""

import hashlib
import socket
from contextlib import suppress
from pathlib import Path

from trainmark.data.checksums import PublishedFile
from trainmark.files import cache_folder, file_system_of
from trainmark.progress_bar import ShowProgress

#: A smaller file takes a second or two, and is read every time.
LARGE_BYTES = 1 << 30
#: Nodes that were installed from one image can have the same inodes and times on these.
_LOCAL_FILE_SYSTEMS = (
    "ext2",
    "ext3",
    "ext4",
    "xfs",
    "btrfs",
    "zfs",
    "f2fs",
    "tmpfs",
    "ramfs",
    "overlay",
    "squashfs",
    "erofs",
    "",
)


def copy_identity(path: Path) -> str:
    """Return a text that changes with any write, and is the same on all nodes that share a copy."""
    status = path.stat()
    host = socket.gethostname() if file_system_of(path) in _LOCAL_FILE_SYSTEMS else "shared"
    # Unlike the time of modification, the time of change cannot be set back.
    return f"{host} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def is_large(file: PublishedFile) -> bool:
    return file.path.stat().st_size >= LARGE_BYTES and not file.compute_checksum


def was_verified(file: PublishedFile) -> bool:
    with suppress(OSError):
        return is_large(file) and _marker(file).exists()
    return False


def verify(file: PublishedFile, report: ShowProgress) -> bool:
    """Read the file, compare it with its checksum, and remember the verdict where possible."""
    marker = _marker(file)
    is_intact = file.is_intact(report)
    with suppress(OSError):
        if is_intact and is_large(file):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        else:
            marker.unlink()
    return is_intact


def _marker(file: PublishedFile) -> Path:
    verdict = f"{copy_identity(file.path)} {file.checksum}"
    return cache_folder() / "verified" / hashlib.sha256(verdict.encode()).hexdigest()
