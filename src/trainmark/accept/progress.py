"""Says what each round measures, and what it found."""

import sys
import time
from collections.abc import Mapping, Sequence

from trainmark.accept.evidence import ALL_REDUCE, Measurement
from trainmark.accept.jobs import Job, RunRound
from trainmark.errors import abridge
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
