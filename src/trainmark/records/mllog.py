"""Parses anyone's MLPerf log, however a launcher mangled it, in bounded memory."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from mlperf_logging.compliance_checker.mlp_parser.ruleset_310 import TOKEN, string_to_logline

from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, decoded
from trainmark.plan.departures import Departure
from trainmark.plan.rulesets import (
    DEFAULT_RULESET,
    known_rulesets,
    scored_rulesets,
    usage_and_version,
    usual_ruleset,
)

_LINE_LIMIT = MEBIBYTE
_EVENT_LIMIT = 200_000
_KEPT_LIMIT = 64 * MEBIBYTE
_NAMED_LINES = 20
#: The events that trainmark adds to its logs, for what the rules have no key for.
TRAITS_KEY = "trainmark_traits"
DEPARTURES_KEY = "trainmark_departures"
DEPARTURE_CODES_KEY = "trainmark_departure_codes"
RULESET_KEY = "trainmark_ruleset"
# The official tools search whole lines for these, wherever they stand.
_SEARCHED_FOR = re.compile(
    r'(?<!"key": ")(?<!\w)'
    r"(MLLOG|global_batch_size|submission_benchmark|eval_accuracy|eval_error|train_samples)"
)
_ANY_ROUND = ":::ML"
_FIRST_ROUND = ":::MLPv0.5"
#: How round 0.6 begins an event: its time in seconds, and its key.
_OLD_EVENT = re.compile(r":::MLL (\d{1,12}(?:\.\d{1,9})?) (\w+) ?:\s+\{")
_KEY = re.compile(r'"key":\s*"([^"]*)"')


class Event(NamedTuple):
    """One `:::MLLOG` event of a log."""

    key: str
    value: Any
    time_ms: float
    metadata: dict[str, Any]
    line: int
    #: The event without what surrounded it in the log, as the official tools expect a line.
    text: str


@dataclass
class Log:
    """The events of one MLPerf log, and the ruleset by which it is judged."""

    path: Path
    ruleset: str = DEFAULT_RULESET
    #: Only the events whose keys the rules mention, and trainmark's additions.
    events: list[Event] = field(default_factory=list)
    unreadable_lines: list[int] = field(default_factory=list)
    #: Why the run is not in the closed division. Only trainmark's logs say so.
    departures: tuple[Departure, ...] = ()
    #: The parts of the run's `Traits`, which also only trainmark's logs have.
    traits: dict[str, dict[str, Any]] | None = None

    def all(self, key: str) -> list[Event]:
        return [event for event in self.events if event.key == key]

    def value(self, key: str) -> Any:
        """Return the value of the first event with this key, or `None`."""
        return next((event.value for event in self.events if event.key == key), None)

    def text(self) -> str:
        """Return the events as a clean log, for the official tools."""
        return "".join(f"{event.text}\n" for event in self.events)


@cache
def _known_keys(ruleset: str) -> frozenset[str]:
    """Return the keys that a ruleset's checker mentions, and those that trainmark reads."""
    folder = "_".join(usage_and_version(ruleset))
    rules = resources.files("mlperf_logging") / "compliance_checker" / folder
    texts = (file.read_text() for file in rules.iterdir() if file.name.endswith(".yaml"))
    of_rules = {key for text in texts for key in re.findall(r"NAME:\s*(\w+)", text)}
    additions = {"seed", TRAITS_KEY, DEPARTURES_KEY, DEPARTURE_CODES_KEY, RULESET_KEY}
    return frozenset(of_rules | additions)


def line_for(event: str) -> str:
    """Return the log line for an event's JSON.

    A word that would mislead the official tools is spelled with a JSON escape.
    """
    escaped = _SEARCHED_FOR.sub(lambda word: f"\\u{ord(word[0][0]):04x}{word[0][1:]}", event)
    return f"{TOKEN}{escaped}"


def parse_log(path: Path, ruleset: str | None = None) -> Log:
    """Parse a log as it stands. `reader.read_log` also fills in its departures and traits.

    The ruleset is the given one, or else the one that the log names, or else its benchmark's usual
    one.
    """
    log, kept_bytes = Log(path), 0
    candidates = [ruleset] if ruleset else scored_rulesets()
    keys = {key for candidate in candidates for key in _known_keys(candidate)}
    for number, line in _lines(path):
        current = line if TOKEN in line else _from_earlier_round(line, path)
        for part in current.split(TOKEN)[1:]:
            key = _KEY.search(part)
            if key and key[1] not in keys:
                continue
            if event := _parse(part, number):
                log.events.append(event)
                kept_bytes += len(event.text)
            elif len(log.unreadable_lines) < _NAMED_LINES:
                log.unreadable_lines.append(number)
        if len(log.events) > _EVENT_LIMIT or kept_bytes > _KEPT_LIMIT:
            raise InputError(
                f"{path} has over {_EVENT_LIMIT:,} events or {_KEPT_LIMIT // MEBIBYTE} MiB under "
                "the rules' keys. Is it the log of one run?"
            )
    if ruleset is None and log.value(RULESET_KEY) in known_rulesets():
        ruleset = log.value(RULESET_KEY)
    log.ruleset = ruleset or usual_ruleset(log.value("submission_benchmark"))
    log.events = [event for event in log.events if event.key in _known_keys(log.ruleset)]
    return log


def _from_earlier_round(line: str, path: Path) -> str:
    """Return a line of round 0.6 as it would be written today."""
    if _FIRST_ROUND in line:
        raise InputError(
            f"{path} is a log of MLPerf 0.5 ({_FIRST_ROUND}), which no official checker reads. "
            "Logs of round 0.6 and later are read."
        )

    def modernised(start: re.Match[str]) -> str:
        return f'{TOKEN}{{"time_ms": {round(float(start[1]) * 1000)}, "key": "{start[2]}", '

    return _OLD_EVENT.sub(modernised, line)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that hold an event.

    An endless line comes in pieces, each cut just before an event.
    """
    number, carried = 1, ""
    try:
        with path.open("rb") as file:
            for chunk in decoded(file, path, errors="replace"):
                *whole_lines, carried = (carried + chunk).split("\n")
                for line in whole_lines:
                    if _ANY_ROUND in line:
                        yield number, line
                    number += 1
                if len(carried) > _LINE_LIMIT:
                    last_event = carried.rfind(TOKEN, -_LINE_LIMIT // 2)
                    cut = last_event if last_event >= 0 else len(carried) - len(TOKEN)
                    yield number, carried[:cut]
                    carried = carried[cut:]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if _ANY_ROUND in carried:
        yield number, carried


def _parse(part: str, number: int) -> Event | None:
    try:
        # Whatever another process wrote after the closing brace is not part of the event.
        text = line_for(json.dumps(json.JSONDecoder().raw_decode(part)[0]))
        parsed = string_to_logline(number, text)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    metadata = parsed.value["metadata"]
    if not (
        isinstance(metadata, dict)
        and isinstance(parsed.key, str)
        and math.isfinite(parsed.timestamp)
    ):
        return None
    return Event(parsed.key, parsed.value["value"], parsed.timestamp, metadata, number, text)
