"""What `accept` has read and measured. A reading that could not be taken is `None`."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

from pydantic import Field

from trainmark.plan.frozen import Record
from trainmark.records.acceptance import Level, Node

Value = TypeVar("Value", bound=Hashable)
#: The two kinds of work that are not benchmarks.
SURVEY, ALL_REDUCE = "survey", "all_reduce"
#: Among a measurement's settings, where it was not of the benchmark's own model.
OTHER_MODEL = "other model"
#: The message for which an all-reduce's bandwidth is promised.
FULL_MESSAGE_BYTES = 1 << 30


class Readings(Record):
    """One GPU's medians under load."""

    clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    throttled_by: tuple[str, ...] = ()


class NewError(Record):
    time_ms: int
    device: int | None
    what: str


class Member(NamedTuple):
    """One device, one node, or several nodes that work together."""

    hosts: tuple[str, ...]
    device: int | None = None


class Measurement(Record):
    level: Level
    work: str
    hosts: tuple[str, ...]
    device: int | None = None
    attempt: int = 0
    #: Why there is no result.
    failure: str = ""
    ended_ms: int = 0
    node: Node | None = None
    #: Of a survey. They tell GPUs apart that have no serial number.
    gpu_uuids: tuple[str, ...] = ()
    #: For each repeat: samples a second in total, or an all-reduce's bus bandwidth in GB/s.
    rates: tuple[float, ...] = ()
    rate_times_ms: tuple[int, ...] = ()
    unit: str = ""
    device_count: int = 1
    #: Model, batch and precision.
    settings: dict[str, str] = Field(default_factory=dict)
    tuned_kernels: tuple[str, ...] = ()
    first_loss: float | None = None
    readings: tuple[Readings, ...] = ()
    new_errors: tuple[NewError, ...] = ()
    #: Bus bandwidth in GB/s, by the size of the message in bytes.
    bandwidths: dict[int, float] = Field(default_factory=dict)
    transport: str | None = None
    transport_fault: str = ""

    @property
    def member(self) -> Member:
        return Member(self.hosts, self.device)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)


class Evidence:
    def __init__(self, hosts: Iterable[str], measurements: Iterable[Measurement] = ()) -> None:
        self.hosts = list(hosts)
        self.measurements: list[Measurement] = []
        #: Each host's surveys, oldest first.
        self.surveys: dict[str, list[Node]] = defaultdict(list)
        self._by_kind: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        self.add(measurements)

    def add(self, measurements: Iterable[Measurement]) -> None:
        for own in measurements:
            self.measurements.append(own)
            self._by_kind[own.level, own.work].append(own)
            if own.node:
                self.surveys[own.hosts[0]].append(own.node)

    def of(self, level: Level, work: str) -> list[Measurement]:
        return self._by_kind.get((level, work), [])

    def works(self, level: Level) -> list[str]:
        return [work for own, work in self._by_kind if own == level]

    def by_member(self, level: Level, work: str) -> dict[Member, list[Measurement]]:
        found = defaultdict(list)
        for own in self.of(level, work):
            found[own.member].append(own)
        return found

    @property
    def nodes(self) -> dict[str, Node]:
        """As they were first found."""
        return {host: self.surveys[host][0] for host in self.hosts if self.surveys.get(host)}

    @property
    def usual_node(self) -> Node | None:
        """Has the commonest model of device, and as many as the best sizeable group has."""
        nodes = list(self.nodes.values())
        # A node that has lost its GPUs looks like a CPU.
        nodes = [node for node in nodes if not node.is_cpu] or nodes
        model = commonest(node.kind[1] for node in nodes)
        count = best_of_many(len(node.devices) for node in nodes if node.kind[1] == model)
        return next((node for node in nodes if node.kind == (count, model)), None)

    @property
    def like_hosts(self) -> list[str]:
        """Those that can be measured against each other."""
        usual = self.usual_node
        return [
            host
            for host, node in self.nodes.items()
            if usual and node.kind == usual.kind and len(node.devices) >= (node.wanted_devices or 1)
        ]


def sizeable(members: int, share: float = 0.1) -> int:
    """How many of `members` may set the standard for all. Among more than five, one may not."""
    return 1 if members <= 5 else max(2, math.ceil(share * members))


def best_of_many(values: Iterable[Value | None]) -> Value | None:
    """The greatest known value that a sizeable group reaches, however many fall short of it."""
    known: list[Any] = [value for value in values if value is not None]
    return sorted(known)[-sizeable(len(known))] if known else None


def commonest(values: Iterable[Value | None]) -> Value | None:
    """Of those that are known. A tie goes to the greatest."""
    counts = Counter(value for value in values if value is not None)
    return max(counts, key=lambda value: (counts[value], value), default=None)
