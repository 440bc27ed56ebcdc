"""Lets `evaluate --out` replace the files that it wrote earlier, and no others."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainmark.files import read_json, refuse_to_replace, write_json

_DIGESTS = ".trainmark-evaluate.json"


@contextmanager
def writing_outputs(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Refuse to begin if a file of these names is not as an earlier evaluation left it."""
    path = folder / _DIGESTS
    stored = read_json(path) if path.is_file() else {}
    written = stored if isinstance(stored, dict) else {}
    found = _digests(folder, names)
    unchanged = [name for name, digest in found.items() if written.get(name) == digest]
    refuse_to_replace(folder / name for name in names if name not in unchanged)
    try:
        yield
    finally:
        if digests := _digests(folder, names):
            write_json(path, written | digests)


def _digests(folder: Path, names: Sequence[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
