"""Compares a file with what its publisher says of it."""

import hashlib
from pathlib import Path

from trainmark.files import MEBIBYTE
from trainmark.plan.downloads import Download
from trainmark.progress_bar import Report, showing_progress


def difference(path: Path, published: Download) -> str | None:
    """In words, how the file differs from the published one."""
    size = path.stat().st_size
    if published.bytes not in (None, size):
        return f"has {size:,} bytes instead of {published.bytes:,}"
    if published.checksum is None:
        return None
    algorithm, _, wanted = published.checksum.partition(":")
    with showing_progress(f"Verifying {path.name}") as report:
        found = checksum_of(path, algorithm, report).partition(":")[2]
    return None if found == wanted else f"has the {algorithm} sum {found} instead of {wanted}"


def checksum_of(path: Path, algorithm: str, report: Report) -> str:
    """The algorithm, a colon and the digest, as `benchmark.toml` writes a checksum."""
    digest, size = hashlib.new(algorithm, usedforsecurity=False), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(4 * MEBIBYTE):
            digest.update(block)
            report(file.tell(), size)
    return f"{algorithm}:{digest.hexdigest()}"
