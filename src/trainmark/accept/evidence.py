"""What `accept` has read and measured. A reading that could not be taken is `None`."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from trainmark.plan.frozen import Record

Value = TypeVar("Value", bound=Hashable)
#: In `cross`, the first host is tried with a partner that is known to be healthy.
#: In `swap`, neighbouring pairs have exchanged their partners.
Level = Literal["survey", "gpu", "node", "pair", "cross", "swap", "sweep", "soak"]
#: The two kinds of work that are not benchmarks.
SURVEY, ALL_REDUCE = "survey", "all_reduce"
#: Among a measurement's settings, where it was not of the benchmark's own model.
OTHER_MODEL = "other model"
#: The message for which an all-reduce's bandwidth is promised.
FULL_MESSAGE_BYTES = 1 << 30
#: These move while the hardware stays the same.
_DEVICE_HEALTH = {
    *("ecc_corrected", "ecc_uncorrected", "remapped_rows", "awaits_remapping"),
    *("remapping_failed", "multiplies_correctly", "seeded_outcomes"),
}


class Device(Record):
    index: int
    name: str
    cores: tuple[int, ...] = ()
    serial: str | None = None
    pci_address: str | None = None
    firmware: str | None = None
    #: Since the driver was loaded.
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remapped_rows: int | None = None
    #: A row or page has gone bad, and is replaced only at the next reset.
    awaits_remapping: bool | None = None
    remapping_failed: bool | None = None
    pcie_width: int | None = None
    pcie_widest: int | None = None
    #: The best that GPU and slot allow. The current one drops whenever the GPU idles.
    pcie_generation: int | None = None
    nvlinks_up: int | None = None
    power_limit_w: float | None = None
    shows_throttling: bool = False
    multiplies_correctly: bool = True
    #: The last loss and a checksum of the weights, for each run of the same seeded steps.
    seeded_outcomes: tuple[str, ...] = ()


class Port(Record):
    name: str
    state: str | None = None
    gbit_per_s: float | None = None
    firmware: str | None = None
    link_errors: int | None = None


class Node(Record):
    is_cpu: bool
    processor: str
    memory_gb: float
    #: Of the driver, the kernel and the libraries.
    versions: dict[str, str]
    devices: tuple[Device, ...]
    #: What `--platform` or `--devices` says that there should be.
    wanted_devices: int | None = None
    ports: tuple[Port, ...] = ()

    @property
    def kind(self) -> tuple[int, str]:
        return len(self.devices), ", ".join(sorted({own.name for own in self.devices}))

    @property
    def configuration(self) -> dict[str, Any]:
        """What is installed and how it is set, without the counters of errors."""
        counters = {"devices": {"__all__": _DEVICE_HEALTH}, "ports": {"__all__": {"link_errors"}}}
        # The kernel reserves a little more or less memory at each boot.
        return self.model_dump(exclude=counters) | {"memory_gb": round(self.memory_gb)}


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
