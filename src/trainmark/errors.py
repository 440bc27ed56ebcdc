"""The two ways in which a command fails."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(Exception):
    """Bad input. The message gives the cause and the fix."""

    exit_code = 2


class RunError(Exception):
    """A crash, a lost rank or too little memory."""

    exit_code = 1
    #: The contents of `result.json`, if the failure ended a run.
    result: dict[str, Any] | None = None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The closing sentence of a message about an unknown name."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def abridge(items: Iterable[object], limit: int = 5) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
