"""Chooses the files of text that `data prepare` reads, and says why it leaves the others out."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainmark.data.tables import TABLE_SUFFIXES
from trainmark.data.text.documents import COMPRESSED_SUFFIXES, JSON_SUFFIXES
from trainmark.errors import InputError, abridge
from trainmark.files import refuse_lfs_pointer, visible_entries

_MAX_DEPTH = 8
#: The names that a report gives for each use and reason.
_MOST_LISTED = 100
# These two apply only to files that are neither JSON nor tables.
_NOTES = re.compile(
    r"(?i:(readme|licen[cs]e|notice|copying)(\..*|-[a-z].*)?|source\.md)|SOURCE(\.txt)?"
)
_SCRIPTS = re.compile(r".*\.(py|ipynb|sh|ya?ml|toml|log|out|err|png|jpe?g|svg)", re.IGNORECASE)
#: Lands where a job is started, which may be the folder of the text.
JOB_LOG = r"slurm-[\d_]+\.(out|err)|nohup\.out"
_NOT_TEXT = {
    "output of a job": JOB_LOG,
    "metadata": (
        r"(dataset_(infos?|dict)|state|stats|statistics|meta|metadata|manifest|index|config)\.json"
        r"|_SUCCESS|_(common_)?metadata"
    ),
    "checksums": r".*\.(md5|sha\d+|crc)|((md5|sha\d+)sums?|checksums?)(\.(txt|json))?",
    "part of a tokenizer": (
        r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab)\.json"
        r"|(vocab|merges)\.txt|tokenizer\.model"
    ),
    "prepared data": r".*\.(bin|idx|hdf5|h5)|prepared\.json",
    "cache or lock": r"cache-.*\.arrow|.*\.lock",
}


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
    """Sort files into training, validation and test by their names, for text and tokens alike.

    Only the part of a path below `root` counts, so a file named by itself is for training.
    """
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


@dataclass(frozen=True)
class TextFiles:
    """The files of a folder of text, by their use."""

    root: Path
    train: list[Path]
    #: Empty unless the user's names set files apart.
    validation: list[Path]
    #: By the reason.
    left_out: dict[str, list[Path]]

    def listing(self) -> list[dict[str, Any]]:
        """Return the count and the first names for each use and reason, for a command's report."""
        groups = [("training", "", self.train), ("validation", "", self.validation)]
        groups += [("left out", reason, files) for reason, files in self.left_out.items()]
        return [
            {
                "use": use,
                "reason": reason,
                "count": len(files),
                "names": [self.name_of(file) for file in files[:_MOST_LISTED]],
            }
            for use, reason, files in groups
            if files
        ]

    def name_of(self, file: Path) -> str:
        return file.name if file == self.root else str(file.relative_to(self.root))

    def too_few_documents(self) -> InputError:
        if not self.validation:
            return InputError(
                f"{self.root} has fewer than two documents. Separate documents by a blank line."
            )
        train = abridge(map(self.name_of, self.train))
        validation = abridge(map(self.name_of, self.validation))
        return InputError(
            f"In {self.root}, either the training files ({train}) or the validation files "
            f"({validation}) hold no text. Fill them, or move the empty ones away."
        )


def find_texts(root: Path) -> TextFiles:
    """Sort the files under `root` by their use. A file that is named by itself is always read."""
    if not root.is_dir():
        return TextFiles(root, [root], [], {})
    found = _files_in(root, depth=0)
    has_records = any(_holds_records(file) and not _kind_of(file) for file in found)
    left_out: dict[str, list[Path]] = defaultdict(list)
    texts = []
    for file in found:
        if reason := _kind_of(file) or _loose_kind_of(file, has_records):
            left_out[reason].append(file)
        else:
            texts.append(file)
    splits = split_by_name(root, texts)
    copies = _copies_among([*splits.validation, *splits.test, *splits.train])
    train, validation, test = ([file for file in files if file not in copies] for files in splits)
    left_out["test set"] = test
    left_out["link to another file here, or its compressed copy"] = sorted(copies)
    chosen = TextFiles(root, train, validation, dict(left_out))
    if not train:
        raise _nothing_to_train_on(chosen)
    # Now, and not after hours of work on the files before it.
    for file in (*train, *validation):
        refuse_lfs_pointer(file)
    return chosen


def _files_in(folder: Path, depth: int) -> list[Path]:
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{folder} lies over {_MAX_DEPTH} folders deep. Is a link going in a circle?"
        )
    files = []
    for entry in visible_entries(folder):
        files += _files_in(Path(entry), depth + 1) if entry.is_dir() else [Path(entry)]
    return files


def _holds_records(file: Path) -> bool:
    return any(suffix.lower() in (*JSON_SUFFIXES, *TABLE_SUFFIXES) for suffix in file.suffixes)


def _kind_of(file: Path) -> str:
    """Say why a file of this name is no training text, or "" if it may be."""
    for reason, pattern in _NOT_TEXT.items():
        if re.fullmatch(pattern, file.name, re.IGNORECASE):
            return reason
    return ""


def _loose_kind_of(file: Path, beside_records: bool) -> str:
    """Say why a file that would pass as prose is no training text, or "" if it may be.

    Scripts without records may be a corpus of code.
    """
    if _holds_records(file):
        return ""
    if _NOTES.fullmatch(file.name):
        return "note"
    return "script, log or picture" if beside_records and _SCRIPTS.fullmatch(file.name) else ""


def _copies_among(files: list[Path]) -> set[Path]:
    """Find links and compressed copies, which would put held-out documents into training.

    Of several links, the first is kept.
    """
    names, first_links = set(files), {file.resolve(): file for file in reversed(files)}
    unpacked = {
        file
        for file in files
        if file.suffix.lower() in COMPRESSED_SUFFIXES and file.with_suffix("") in names
    }
    return unpacked | (names - set(first_links.values()))


def _nothing_to_train_on(files: TextFiles) -> InputError:
    causes = [
        f"{abridge(group['names'], 1)}{' and others' if group['count'] > 1 else ''}: "
        f"{group['reason'] or 'named for validation'}"
        for group in files.listing()
    ]
    return InputError(
        f"{files.root} holds no text to train on ({'; '.join(causes) or 'it is empty'}). "
        "Add the training text, or name a file with --data."
    )
