"""Lets `evaluate --out` replace the files that it wrote earlier, and no others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainmark.data.preparation.ledger import Ledger, Sum
from trainmark.data.preparation.parallel_reads import crc_of
from trainmark.files import refuse_to_replace

_LEDGER = ".trainmark-evaluate.json"


@contextmanager
def writing_outputs(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Refuse to begin if a file of these names is not as an earlier evaluation left it."""
    written = (Ledger.read(folder / _LEDGER) or Ledger()).files
    unchanged = [name for name, found in _sums(folder, names).items() if written.get(name) == found]
    refuse_to_replace(folder / name for name in names if name not in unchanged)
    try:
        yield
    finally:
        if sums := _sums(folder, names):
            Ledger(files=written | sums).write(folder / _LEDGER)


def _sums(folder: Path, names: Sequence[str]) -> dict[str, Sum]:
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    return {name: (path.stat().st_size, crc_of(path)) for name, path in paths.items()}
