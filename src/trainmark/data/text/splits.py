"""Sorts a user's files into training and validation by their names, for text and tokens alike."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


def _whole_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})(set)?(?![a-z])", re.IGNORECASE)


_VALIDATION = _whole_word("val|valid|validation|eval|evaluation|dev|h[eo]ld[-_]?out")
_TEST = _whole_word("test|testing")


class Splits(NamedTuple):
    train: list[Path]
    validation: list[Path]
    #: Neither trained on nor scored.
    test: list[Path]


def split_by_name(root: Path, files: Iterable[Path]) -> Splits:
    """Only the part of a path below `root` counts, so a file named by itself is for training."""
    train: list[Path] = []
    validation: list[Path] = []
    test: list[Path] = []
    for file in files:
        name = str(file.relative_to(root)) if root.is_dir() else ""
        if _VALIDATION.search(name):
            validation.append(file)
        elif _TEST.search(name):
            test.append(file)
        else:
            train.append(file)
    # With nothing else to train on, "test" is what people call a first try.
    return Splits(train, validation, test) if train else Splits(test, validation, [])
