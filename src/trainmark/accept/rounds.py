"""Keeps each finished round, so that a requeued acceptance goes on where it stopped."""

import hashlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainmark.accept.evidence import ALL_REDUCE, Measurement
from trainmark.accept.jobs import Job, Request, RunRound
from trainmark.errors import abridge
from trainmark.files import MEBIBYTE, make_folder, read_json, replacing
from trainmark.plan.frozen import Record
from trainmark.records.acceptance import Node
from trainmark.wording import counted, format_duration, format_rate

_MEMBERS = {"gpu": "device", "pair": "pair", "cross": "new pair", "swap": "new pair"}


def showing_progress(run: RunRound) -> RunRound:
    started = time.monotonic()

    def say(text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        print(f"{minutes:3}:{seconds:02}  {text}", file=sys.stderr, flush=True)

    def shown(jobs: Sequence[Job], nodes: Mapping[str, Node]) -> list[Measurement]:
        say(_purpose(jobs))
        measurements = run(jobs, nodes)
        for line in _outcome(measurements):
            say(f"  {line}")
        return measurements

    return shown


def _purpose(jobs: Sequence[Job]) -> str:
    first = jobs[0]
    members = counted(len(jobs), _MEMBERS.get(first.level, "node"))
    if first.level == "survey":
        return f"Reading the health of {members}"
    if first.duration_s:
        return f"Soaking {members} with {first.work} for {format_duration(first.duration_s)}"
    if first.level == "sweep":
        members = f"{', '.join(str(len(job.hosts)) for job in jobs)} nodes together"
    again = f" again, for measurement {first.attempt + 1}" if first.attempt else ""
    return f"Timing {first.work.replace(ALL_REDUCE, 'all-reduce')} on {members}{again}"


def _outcome(measurements: Sequence[Measurement]) -> list[str]:
    lines = []
    if timed := [own for own in measurements if own.rates]:
        rates = sorted(own.rate for own in timed)
        span = " to ".join(dict.fromkeys(map(format_rate, (rates[0], rates[-1]))))
        lines.append(f"{span} {timed[0].unit}")
    if failed := [own for own in measurements if own.failure]:
        hosts = dict.fromkeys(own.hosts[0] for own in failed)
        lines.append(f"It failed on {abridge(hosts)}: {failed[0].failure}")
    return lines


_LIMIT_BYTES = 1024 * MEBIBYTE
_STARTS_AGAIN = (
    "The hardware, its software or the options have changed since this acceptance was stopped, "
    "so everything is measured again."
)


class _Round(Record):
    measurements: list[Measurement]


class Journal:
    """A round is reused only if the request, the nodes and all rounds before it were the same.

    One changed node discards all. Its peers are measured beside it, so that costs no more time.
    """

    def __init__(self, folder: Path, request: Request, run: RunRound) -> None:
        self._folder, self._run, self._count = folder, run, 0
        self._history = hashlib.sha256(request.model_dump_json().encode())
        make_folder(folder)

    def run(self, jobs: Sequence[Job], nodes: Mapping[str, Node]) -> list[Measurement]:
        self._history.update("".join(job.model_dump_json() for job in jobs).encode())
        if jobs[0].level == "survey":
            return self._survey(jobs, nodes)
        path = self._next_path()
        return _load(path) if path.exists() else _store(path, self._run(jobs, nodes))

    def _survey(self, jobs: Sequence[Job], nodes: Mapping[str, Node]) -> list[Measurement]:
        """Always reads the nodes anew, since they may have been repaired or swapped."""
        is_first, surveys = self._count == 0, self._run(jobs, nodes)
        found = [
            (survey.node and survey.node.configuration, survey.gpu_uuids) for survey in surveys
        ]
        self._history.update(json.dumps(found, sort_keys=True).encode())
        path = self._next_path()
        if path.exists():
            # The earlier readings are what the counters of errors are held against.
            return [*(earlier for earlier in _load(path) if earlier.node), *surveys]
        if is_first and any(self._folder.glob("000_*.json")):
            print(_STARTS_AGAIN, file=sys.stderr)
        return _store(path, surveys)

    def _next_path(self) -> Path:
        number, self._count = self._count, self._count + 1
        return self._folder / f"{number:03}_{self._history.hexdigest()[:12]}.json"


def _load(path: Path) -> list[Measurement]:
    return _Round.parse(read_json(path, _LIMIT_BYTES), path).measurements


def _store(path: Path, measurements: list[Measurement]) -> list[Measurement]:
    text = _Round(measurements=measurements).model_dump_json(exclude_defaults=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return measurements
