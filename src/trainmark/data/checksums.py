"""Compares files with what their publishers say of them, and finds the files that must match."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from trainmark.files import MEBIBYTE
from trainmark.plan.benchmarks import Download, find_benchmark
from trainmark.plan.plan import Plan
from trainmark.progress_bar import ShowProgress, showing_progress


def difference(path: Path, published: Download) -> str | None:
    """Describe how a file differs from the published one, or return None if it does not."""
    size = path.stat().st_size
    if published.bytes not in (None, size):
        return f"has {size:,} bytes instead of {published.bytes:,}"
    if published.checksum is None:
        return None
    algorithm, _, wanted = published.checksum.partition(":")
    with showing_progress(f"Verifying {path.name}") as report:
        found = checksum_of(path, algorithm, report).partition(":")[2]
    return None if found == wanted else f"has the {algorithm} sum {found} instead of {wanted}"


def checksum_of(path: Path, algorithm: str, report: ShowProgress) -> str:
    """Return a file's checksum as `benchmark.toml` writes it: algorithm, colon and digest."""
    digest, size = hashlib.new(algorithm, usedforsecurity=False), path.stat().st_size
    with path.open("rb") as file:
        while block := file.read(4 * MEBIBYTE):
            digest.update(block)
            report(file.tell(), size)
    return f"{algorithm}:{digest.hexdigest()}"


class PublishedFile(NamedTuple):
    """A file that claims to be a published one, and so must have its checksum."""

    path: Path
    #: The algorithm, a colon and the digest.
    checksum: str
    #: Where the publisher sums something else than the file's bytes.
    compute_checksum: Callable[[], str] | None = None

    def is_intact(self, report: ShowProgress) -> bool:
        """Read the whole file, and compare it with its checksum."""
        if self.compute_checksum:
            return self.compute_checksum() == self.checksum
        return checksum_of(self.path, self.checksum.partition(":")[0], report) == self.checksum


def checksummed_downloads(plan: Plan) -> list[Download]:
    """Return the files of the official data that have a published checksum."""
    owner = find_benchmark(plan.benchmark.manifest.data_of or plan.locator)
    return [download for download in owner.manifest.downloads if download.checksum]


def downloads_in_data(plan: Plan) -> dict[Path, Download]:
    """Return the files at the top of `--data` that have a checksummed download's name."""
    if plan.data is None:
        return {}
    named = {plan.data / download.name: download for download in checksummed_downloads(plan)}
    return {path: download for path, download in named.items() if path.is_file()}


def of_published_size(plan: Plan, paths: Iterable[Path]) -> list[PublishedFile]:
    """Return the `paths` that have a published file's type and exact size, under any name."""
    downloads, files = checksummed_downloads(plan), []
    for path in paths:
        namesakes = [download for download in downloads if download.name == path.name]
        for download in namesakes or downloads:
            is_same_type = path.suffix == Path(download.name).suffix
            if download.checksum and is_same_type and path.stat().st_size == download.bytes:
                files.append(PublishedFile(path, download.checksum))
                break
    return files


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    """Return the published files that a run reads.

    `looks_official` is the verdict of counts and names.
    """
    manifest = plan.benchmark.manifest
    if manifest.published_files:
        files: list[PublishedFile] = plan.benchmark.load(manifest.published_files)(
            plan, looks_official
        )
        return files
    # Archives may lie beside what was unpacked from them, but no run reads them.
    if manifest.arrange_data or manifest.data_of:
        return []
    return of_published_size(plan, downloads_in_data(plan))
