"""What the `data` commands leave in a folder, so that half of one is never used."""

from pathlib import Path
from typing import Any, Self

from trainmark.errors import InputError
from trainmark.files import read_json, write_json
from trainmark.plan.frozen import Record

MARKER_FILE = ".trainmark.json"
#: Exists while `data prepare`, whose folder may have a receipt already, moves files into place.
MOVING = ".trainmark-moving"


class CompletionMarker(Record):
    format_version: int = 1
    command: str
    #: The benchmark that was fetched, or the folder that was copied.
    source: str
    #: The command's report, once it has finished.
    outcome: dict[str, Any] | None = None

    @classmethod
    def found_in(cls, folder: Path) -> Self | None:
        path = folder / MARKER_FILE
        return cls.parse(read_json(path), path) if path.is_file() else None

    def leave_in(self, folder: Path) -> None:
        write_json(folder / MARKER_FILE, self.model_dump())

    def is_for_the_work_of(self, other: "CompletionMarker") -> bool:
        return (self.command, self.source) == (other.command, other.source)


def refuse_unfinished(folder: Path) -> None:
    receipt = CompletionMarker.found_in(folder)
    if receipt and receipt.outcome is None:
        command = receipt.command
    elif (folder / MOVING).exists():
        command = "data prepare"
    else:
        return
    raise InputError(
        f"`trainmark {command}` has not finished writing {folder}. Run that command again."
    )
