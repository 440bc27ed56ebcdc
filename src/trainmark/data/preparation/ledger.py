"""Lists the files that a command made in a folder: what it may replace, and how it verifies."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from trainmark.data.preparation.parallel_reads import crc_of, for_each_file, in_threads
from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, replacing
from trainmark.plan.frozen import Record
from trainmark.records.reader import read_record

FORMAT_VERSION = 1
# About 20 million files.
_LIMIT_BYTES = 2048 * MEBIBYTE
#: A file's size and CRC-32.
Sum = tuple[int, int]
#: For a file that is known to be trainmark's, but not what it should hold. No file matches it.
UNVERIFIED: Sum = (-1, 0)


class Ledger(Record):
    """The sizes and checksums of the files that trainmark put into a folder."""

    format_version: int = FORMAT_VERSION
    #: By their names in the folder.
    files: dict[str, Sum] = Field(default_factory=dict)
    #: Those of them that were there already, with the same bytes. They stay the user's.
    borrowed: tuple[str, ...] = ()
    #: For `data prepare`: what it was asked for, and its report.
    request: dict[str, Any] = Field(default_factory=dict)
    outcome: dict[str, Any] | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.is_file():
            return None
        ledger = read_record(cls, path, _LIMIT_BYTES, mask=False)
        # These names are replaced and deleted, and a data set may come from anyone.
        if any(name.startswith("/") or ".." in name.split("/") for name in ledger.files):
            raise InputError(f"{path} names files outside its folder. Choose another --out.")
        return ledger

    @classmethod
    def of_unverified(cls, names: Iterable[str]) -> Self:
        return cls(files=dict.fromkeys(names, UNVERIFIED))

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(dict(self), default=str), encoding="utf-8")

    def written(self) -> set[str]:
        return self.files.keys() - set(self.borrowed)

    def faults_in(self, folder: Path) -> list[str]:
        """Read every listed file, and return the names of those that are missing or differ."""
        found = sums_of(folder, self.files, f"Verifying {folder}")
        return [name for name, wanted in self.files.items() if found.get(name) != wanted]


def sums_of(folder: Path, names: Iterable[str], title: str) -> dict[str, Sum]:
    """Return the size and CRC-32 of each named file. Pipes and the like are left out."""

    def size_of(name: str) -> int | None:
        return (folder / name).stat().st_size if (folder / name).is_file() else None

    listed = list(names)
    found = zip(listed, in_threads(size_of, listed), strict=True)
    sizes = {name: size for name, size in found if size is not None}
    return for_each_file(title, sizes, lambda name: (sizes[name], crc_of(folder / name)))
