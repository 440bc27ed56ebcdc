"""Marks a folder that a `data` command has finished, so that half of one is never used."""

from pathlib import Path
from typing import Any, Self

from trainmark.errors import InputError
from trainmark.files import write_json
from trainmark.plan.frozen import Record
from trainmark.records.reader import read_record

MARKER_FILE = ".trainmark.json"
#: Exists while `data prepare`, whose folder may have a marker already, moves files into place.
MOVING = ".trainmark-moving"


class CompletionMarker(Record):
    """Says which command fills a folder, and whether it has finished."""

    format_version: int = 1
    command: str
    #: The benchmark that was fetched, or the folder that was copied.
    source: str
    #: The command's report, once it has finished.
    outcome: dict[str, Any] | None = None

    @classmethod
    def found_in(cls, folder: Path) -> Self | None:
        path = folder / MARKER_FILE
        return read_record(cls, path, mask=False) if path.is_file() else None

    def leave_in(self, folder: Path) -> None:
        write_json(folder / MARKER_FILE, self.model_dump())

    def is_for_the_work_of(self, other: "CompletionMarker") -> bool:
        return (self.command, self.source) == (other.command, other.source)


def refuse_unfinished(folder: Path) -> None:
    """Refuse a folder that a `data` command has begun and not finished."""
    marker = CompletionMarker.found_in(folder)
    if marker and marker.outcome is None:
        command = marker.command
    elif (folder / MOVING).exists():
        command = "data prepare"
    else:
        return
    raise InputError(
        f"`trainmark {command}` has not finished writing {folder}. Run that command again."
    )
