"""Reads a label file: a table with the images' names in any column, or one class a line."""

import csv
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_text

_LIMIT_BYTES = 256 * MEBIBYTE
_COLUMN_LIMIT = 64
_NUMBERED = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)
_NAME_WITH_EXTENSION = re.compile(r"(.+?\.[a-z]{3,4})\s+(.+)", re.IGNORECASE)
_SYNSET = re.compile(r"n\d{8}\b")
_CLASS_HEADER = re.compile(
    r"(label|class|classe|synset|wnid|category|target|predictionstring)s?([ _]?(id|name|index))?",
    re.IGNORECASE,
)
Row = list[str]


class Labels(NamedTuple):
    """The classes that a label file gives."""

    #: One for each image.
    classes: list[str]
    #: Every class in the file, which may list more images.
    listed: set[str]


def read_labels(names: list[str], path: Path, expected: Collection[str]) -> Labels:
    """Read the class of each named image. The `expected` classes help to find the column."""
    rows = _rows(path)
    stems = [_stem(name) for name in names]
    table = [_split_at_space(row[0]) if len(row) == 1 else row for row in rows]
    name_column = _name_column(table, {Path(name).name for name in names}, set(stems))
    if name_column is None and all(len(row) == 1 for row in rows):
        classes = [_class_in(row[0]) for row in rows]
        if classes and _CLASS_HEADER.fullmatch(classes[0]) and len(classes) != len(names):
            del classes[0]
        return Labels(by_position(names, classes, path), set(classes))

    class_of: dict[str, str] = {}
    if name_column is not None:
        class_of = _classes_by_stem(table, name_column, set(stems), expected, path)
    if unlisted := [name for name, stem in zip(names, stems, strict=True) if stem not in class_of]:
        raise InputError(
            f"{path} gives no class for {abridge(unlisted)}. Each line must be one class, "
            "or each an image's name and its class."
        )
    return Labels([class_of[stem] for stem in stems], set(class_of.values()))


def _rows(path: Path) -> list[Row]:
    lines = (line.strip(" ") for line in read_text(path, _LIMIT_BYTES).split("\n"))
    try:
        rows = [_cells(line) for line in lines if not line.startswith(("#", "sep="))]
    except csv.Error as error:
        raise InputError(f"{path} is not a list of labels: {error}. Replace it.") from None
    return list(filter(None, rows))


def _cells(line: str) -> Row:
    separator = re.search(r"[\t;,]", re.sub(r'"[^"]*"', "", line))
    reader = csv.reader([line], delimiter=separator[0] if separator else ",", skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)[:_COLUMN_LIMIT]]
    filled = list(filter(None, cells))
    return cells if len(filled) > 1 else filled


def _split_at_space(line: str) -> Row:
    """Split a line into name and class, after the name's extension or else at the first space."""
    spaced = _NAME_WITH_EXTENSION.fullmatch(line) or re.fullmatch(r"(\S+)\s+(.+)", line)
    return list(spaced.groups()) if spaced else [line]


def _stem(name: str) -> str:
    base = name.replace("\\", "/").rpartition("/")[2]
    return base.rpartition(".")[0] or base


def _cell(row: Row, column: int) -> str:
    return row[column] if column < len(row) else ""


def _name_column(table: list[Row], names: set[str], stems: set[str]) -> int | None:
    """Return the column that names the most images.

    Numbers in another column may pass for 0.jpg and 1.jpg.
    """
    rows = [row for row in table if len(row) > 1]

    def merit(column: int) -> tuple[int, int, bool]:
        cells = {_cell(row, column) for row in rows}
        named = stems & (cells | set(map(_stem, cells)))
        return len(named), len(cells & names), not _CLASS_HEADER.fullmatch(_cell(rows[0], column))

    merits = {column: merit(column) for column in range(max(map(len, rows), default=0))}
    best = max(merits, key=merits.__getitem__, default=None)
    return best if best is not None and merits[best][0] else None


def _classes_by_stem(
    table: list[Row], name_column: int, stems: set[str], expected: Collection[str], path: Path
) -> dict[str, str]:
    def stem_of(row: Row) -> str:
        name = _cell(row, name_column)
        return name if name in stems else _stem(name)

    first = next(number for number, row in enumerate(table) if stem_of(row) in stems)
    image_rows = [row for row in table if stem_of(row) in stems]
    column = _class_column(table[:first], image_rows, name_column, expected, path)
    class_of: dict[str, str] = {}
    for row in table:
        stem, label = stem_of(row), _class_in(_cell(row, column))
        if label and class_of.setdefault(stem, label) != label and stem in stems:
            raise InputError(
                f"{path} gives {row[name_column]} both {class_of[stem]} and {label}. Keep one."
            )
    return class_of


def _class_column(
    above: list[Row], rows: list[Row], name_column: int, expected: Collection[str], path: Path
) -> int:
    """Return the column of classes, told by its contents or by its header in the rows `above`."""
    columns = (column for column in range(max(map(len, rows))) if column != name_column)
    values = {column: {_class_in(_cell(row, column)) for row in rows} for column in columns}
    filled = [column for column in values if any(values[column])]
    headed = [
        column
        for column in filled
        if any(_CLASS_HEADER.fullmatch(_cell(row, column)) for row in above)
    ]
    known = [column for column in filled if values[column] <= set(expected)]
    synsets = [column for column in filled if all(map(_SYNSET.fullmatch, values[column]))]
    headed_and_known = [column for column in headed if column in known]
    for candidates in (headed_and_known, synsets, headed, known, filled):
        if len(candidates) == 1:
            return candidates[0]
    if name_column == 0 and filled and (filled[0] in known or not expected):
        return filled[0]
    raise InputError(f"{path} does not show which column holds the class. Head that one `label`.")


def _class_in(cell: str) -> str:
    """Return a cell's class, without the boxes or description that may follow an ImageNet id."""
    synset = _SYNSET.match(cell)
    return synset[0] if synset else cell


def by_position(names: list[str], classes: list[str], source: Path) -> list[str]:
    """Return each image's class from a list without names.

    Official names carry their line number, so a missing image cannot shift the rest.
    """
    numbers = [int(match[1]) for name in names if (match := _NUMBERED.match(name))]
    is_official = len(numbers) == len(names)
    if is_official:
        fits = min(numbers) >= 1 and len(classes) in (max(numbers), 50_000)
    else:
        numbers, fits = list(range(1, len(names) + 1)), len(classes) == len(names)
    if not fits or max(numbers) > len(classes):
        raise InputError(
            f"{source} has {len(classes):,} labels, but the images run to number "
            f"{max(numbers):,}. Use the label file that belongs to these images."
        )
    if not is_official:
        _check_order_is_certain(names, classes, source)
    return [classes[number - 1] for number in numbers]


def _check_order_is_certain(names: list[str], classes: Sequence[str], source: Path) -> None:
    """Refuse if the order of the names matters: programs and people sort img10 differently."""
    as_people_sort = dict(zip(sorted(names, key=_natural_key), classes, strict=True))
    for name, label in zip(names, classes, strict=True):
        if as_people_sort[name] != label:
            raise InputError(
                f"{source} lists classes without names, and the images can be sorted in two "
                f"ways: {name} would be {label} or {as_people_sort[name]}. Put each image's name "
                "before its class."
            )


def _natural_key(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(30), name.casefold())
