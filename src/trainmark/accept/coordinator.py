"""The first node's view of all nodes. A dead or hanging one fails its own job and no other."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from trainmark.accept.evidence import Measurement
from trainmark.accept.jobs import Job, Order, Request
from trainmark.accept.messages import TICK_S, Instruction, Line, Report
from trainmark.launch.ranks import wait_s
from trainmark.records.acceptance import Node
from trainmark.wording import format_duration

_SILENT_S = 60
#: Once half of a round has ended, the others get this many times as long, and a margin.
_PATIENCE, _MARGIN_S = 3, 120
#: A longer gap between two ticks means that the job was suspended, which counts against nobody.
_LONGEST_TICK_S = 5
_FAREWELL_S = 3


@dataclass
class _Running:
    job: Job
    #: The hosts whose part has not ended.
    awaited: set[str]
    measurement: Measurement | None = None


class Fleet:
    def __init__(self, store: dist.Store, names: Sequence[str], tick: Callable[[], object]) -> None:
        """`names` stand in for nodes that never arrive. `tick` lets the first node do its part."""
        self._tick, self._time_s, self._next_number = tick, 0.0, 0
        lines = [Line(store, node) for node in range(len(names))]
        announced = self._roll_call(lines)
        self.hosts = _distinct([own or name for own, name in zip(announced, names, strict=True)])
        self._lines = dict(zip(self.hosts, lines, strict=True))
        #: Why each host gets no more work.
        self._lost = {
            host: f"it did not arrive within {wait_s()} s"
            for host, name in zip(self.hosts, announced, strict=True)
            if name is None
        }
        #: Each host's count of beats, and when that last changed.
        self._heard = dict.fromkeys(self.hosts, (0, self._time_s))
        self._running: dict[int, _Running] = {}
        self._ended: dict[int, Measurement] = {}

    def run(
        self, request: Request, limit_s: float, jobs: Sequence[Job], nodes: Mapping[str, Node]
    ) -> list[Measurement]:
        numbers = [self._start(request, job, nodes) for job in jobs]
        started_s, limit_s = self._time_s, limit_s + (jobs[0].duration_s or 0)
        took_s: dict[int, float] = {}
        while self._running:
            self._wait()
            self._listen()
            waited_s = self._time_s - started_s
            for number, ended in self._ended.items():
                if not ended.failure:
                    took_s.setdefault(number, waited_s)
            # The sizes of a sweep are no measure of each other.
            if 2 * len(took_s) >= len(jobs) and jobs[0].level != "sweep":
                soak_s = jobs[0].duration_s or 0
                usual_s = statistics.median(took_s.values()) - soak_s
                limit_s = min(limit_s, soak_s + _PATIENCE * usual_s + _MARGIN_S)
            for number in list(self._running) if waited_s > limit_s else []:
                self._fail(number, f"it hung: no result after {format_duration(waited_s)}")
        return [self._ended.pop(number) for number in numbers]

    def dismiss(self, exit_code: int) -> None:
        others = [self._lines[host] for host in self.hosts[1:] if host not in self._lost]
        for line in others:
            line.instructions.send(Instruction(exit_code=exit_code))
        # The store ends with this process.
        deadline = time.monotonic() + _FAREWELL_S
        while time.monotonic() < deadline and any(line.instructions.is_unread for line in others):
            time.sleep(TICK_S)

    def _wait(self) -> None:
        before = time.monotonic()
        time.sleep(TICK_S)
        self._tick()
        self._time_s += min(time.monotonic() - before, _LONGEST_TICK_S)

    def _roll_call(self, lines: Sequence[Line]) -> list[str | None]:
        while True:
            names = [line.announced_name() for line in lines]
            if all(names) or self._time_s > wait_s():
                return names
            self._wait()

    def _start(self, request: Request, job: Job, nodes: Mapping[str, Node]) -> int:
        number, self._next_number = self._next_number, self._next_number + 1
        self._running[number] = _Running(job, set(job.hosts))
        if lost := [host for host in job.hosts if host in self._lost]:
            self._fail(number, self._lost[lost[0]], lost[0])
            return number
        for node_rank, host in enumerate(job.hosts):
            cores = _cores_of_ranks(job, nodes.get(host))
            order = Order(number=number, request=request, job=job, node_rank=node_rank, cores=cores)
            self._lines[host].instructions.send(Instruction(start=order))
        return number

    def _listen(self) -> None:
        for host, line in self._lines.items():
            if host in self._lost:
                continue
            beats, (known, heard_s) = line.beats(), self._heard[host]
            if beats != known:
                self._heard[host] = beats, self._time_s
                for text in line.reports.receive():
                    self._take(Report.model_validate_json(text), host)
            elif self._time_s - heard_s > _SILENT_S:
                self._lost[host] = f"it fell silent, and was given up after {_SILENT_S} s"
                for number, own in list(self._running.items()):
                    if host in own.awaited:
                        self._fail(number, self._lost[host], host)

    def _take(self, report: Report, host: str) -> None:
        if (running := self._running.get(report.number)) is None:
            return
        if report.failure:
            self._fail(report.number, report.failure, host)
            return
        running.awaited.discard(host)
        running.measurement = report.measurement or running.measurement
        if not running.awaited and running.measurement:
            del self._running[report.number]
            self._ended[report.number] = running.measurement.replace(ended_ms=_now_ms())

    def _fail(self, number: int, why: str, host: str | None = None) -> None:
        job = self._running.pop(number).job
        for own in job.hosts:
            self._lines[own].instructions.send(Instruction(cancel=number))
        failure = f"on {host}, {why}" if host and len(job.hosts) > 1 else why
        self._ended[number] = job.measurement(failure=failure, ended_ms=_now_ms())


def _cores_of_ranks(job: Job, node: Node | None) -> tuple[tuple[int, ...], ...]:
    if job.level == "survey" or node is None:
        return ((),)
    return tuple(own.cores for own in node.devices if job.device in (None, own.index))


def _distinct(names: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [f"{name}#{node}" if counts[name] > 1 else name for node, name in enumerate(names)]


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
