"""The contents of `accept.json`. A reading that could not be taken is `None`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from trainmark.errors import abridge
from trainmark.plan.frozen import Record
from trainmark.plan.launcher import compress_hosts
from trainmark.records.likeness import HOSTS, distinct, measurement_traits
from trainmark.records.statistics import PooledThroughput

FORMAT_VERSION = 1
ACCEPTANCE_FILE = "accept.json"
#: The stage of an acceptance at which something was measured. In `cross`, the first host is tried
#: with a partner that is known to be healthy. In `swap`, neighbouring pairs have exchanged their
#: partners. `soak` is the burn-in.
Level = Literal["survey", "gpu", "node", "pair", "cross", "swap", "sweep", "soak"]
Status = Literal["passed", "warning", "not checked", "inconclusive", "failed"]
Verdict = Literal["pass", "fail", "inconclusive"]
Cause = Literal[
    "clocks", "power", "temperature", "link", "host", "memory", "arithmetic", "software"
]
#: These fields of a `Device` change while the hardware stays the same.
_DEVICE_HEALTH = {
    "ecc_corrected",
    "ecc_uncorrected",
    "remapped_rows",
    "awaits_remapping",
    "remapping_failed",
    "multiplies_correctly",
    "seeded_outcomes",
}
#: These settings say how the work was done, and not what it was.
_WAYS_OF_RUNNING = ("batch", "precision", "transport")


class Device(Record):
    """One GPU of a node, or one share of its cores if it has no GPU."""

    index: int
    name: str
    cores: tuple[int, ...] = ()
    serial: str | None = None
    pci_address: str | None = None
    firmware: str | None = None
    #: ECC errors are counted since the driver was loaded.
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
    """One port of an InfiniBand or RoCE adapter."""

    name: str
    state: str | None = None
    gbit_per_s: float | None = None
    firmware: str | None = None
    link_errors: int | None = None


class Node(Record):
    """The hardware, software and health of one node."""

    is_cpu: bool
    processor: str
    memory_gb: float
    #: The versions of the driver, the kernel and the libraries.
    versions: dict[str, str]
    devices: tuple[Device, ...]
    #: How many devices `--platform` or `--devices` says that there should be.
    wanted_devices: int | None = None
    ports: tuple[Port, ...] = ()

    @property
    def device_model(self) -> str:
        return _distinct(device.name for device in self.devices)

    @property
    def kind(self) -> tuple[int, str]:
        """Return the number of devices and their model."""
        return len(self.devices), self.device_model

    @property
    def versions_and_firmware(self) -> dict[str, str]:
        firmware = {
            "GPU firmware": _distinct(device.firmware for device in self.devices),
            "adapter firmware": _distinct(port.firmware for port in self.ports),
        }
        return self.versions | {name: version for name, version in firmware.items() if version}

    @property
    def configuration(self) -> dict[str, Any]:
        """Return what is installed and how it is set, without the counters of errors."""
        counters = {"devices": {"__all__": _DEVICE_HEALTH}, "ports": {"__all__": {"link_errors"}}}
        # The kernel reserves a little more or less memory at each boot.
        return self.model_dump(exclude=counters) | {"memory_gb": round(self.memory_gb)}


def _distinct(texts: Iterable[str | None]) -> str:
    return ", ".join(sorted({text for text in texts if text}))


class CheckResult(Record):
    """The result of one check on one device, node or pair of nodes, or on the whole cluster."""

    name: str
    status: Status
    #: Empty for a check of the whole cluster, and two for a pair.
    hosts: tuple[str, ...] = ()
    device: int | None = None
    detail: str = ""
    value: float | None = None
    unit: str = ""
    #: The value over the peers', the promised or the earlier one.
    ratio: float | None = None
    #: Set where a failure makes a suspect of `hosts`.
    cause: Cause | None = None

    @property
    def where(self) -> str:
        hosts = " and ".join(self.hosts) or "all"
        return hosts if self.device is None else f"{hosts}, device {self.device}"


class Suspect(Record):
    """A device or node that has failed a check, with the likely cause."""

    host: str
    #: None where the node as a whole is at fault.
    device: int | None
    #: Its lowest throughput over its peers'; None if it was not measured.
    ratio: float | None
    serial: str | None
    pci_address: str | None
    cause: Cause
    why: str


class Figure(Record):
    """The median over all devices, nodes or groups of nodes that did one work at one size."""

    level: Level
    benchmark: str
    nodes: int
    device_count: int
    #: The total throughput. An all-reduce has its bus bandwidth in GB/s here.
    rate: float
    unit: str
    repeats: tuple[float, ...]
    settings: dict[str, str]
    #: Several nodes are held against one node, and one node against a single device.
    scaling_efficiency: float | None = None
    #: The share of a step that a device alone does not spend.
    communication_share: float | None = None
    #: An all-reduce's bus bandwidth in GB/s, by the size of the message in bytes.
    bandwidths: dict[int, float] = Field(default_factory=dict)

    @property
    def rate_per_device(self) -> float:
        return self.rate / self.device_count

    @property
    def size(self) -> str:
        if self.device_count == 1:
            return "1 device"
        return f"{self.nodes} x {self.device_count // self.nodes} devices"


class Acceptance(Record):
    """The verdict of an acceptance, with all that its report shows."""

    format_version: int = FORMAT_VERSION
    verdict: Verdict
    #: Empty unless it was a rehearsal, which never passes and is not signed.
    rehearsal_because: tuple[str, ...] = ()
    ended_ms: int
    tolerance: float
    suspects: tuple[Suspect, ...]
    #: The suspects' hosts, as a list for Slurm's `--exclude`.
    exclude: str
    figures: tuple[Figure, ...]
    checks: tuple[CheckResult, ...]
    hosts: tuple[str, ...]
    nodes: dict[str, Node]
    #: The burn-in's curve: seconds, and the lowest share of its first throughput that a node had.
    soak: tuple[tuple[float, float], ...] = ()
    command: tuple[str, ...]

    @property
    def exit_code(self) -> int:
        return 0 if self.verdict == "pass" else 1

    def checks_by_name(self, status: Status) -> dict[str, list[CheckResult]]:
        """Group the results with this status by their check, which may have thousands."""
        by_name: dict[str, list[CheckResult]] = {}
        for check in self.checks:
            if check.status == status:
                by_name.setdefault(check.name, []).append(check)
        return by_name


def rehearsal_reasons(
    quick: bool, changed_keys: Collection[str], nodes: Mapping[str, Node]
) -> tuple[str, ...]:
    """Say why the work was not that which vendors quote. A real acceptance has no such reason."""
    reasons = []
    if quick:
        reasons.append("--quick trains small stand-in models")
    elif nodes and all(node.is_cpu for node in nodes.values()):
        reasons.append("it ran on no GPU, so it trained small stand-in models")
    if changed_keys:
        reasons.append(f"the recipes were changed ({abridge(changed_keys)})")
    return tuple(reasons)


def pooled_throughputs(figures: Sequence[Figure], nodes: dict[str, Node]) -> list[PooledThroughput]:
    """Return the figures in the form in which they are compared with another acceptance's."""
    values: dict[str, set[str]] = defaultdict(set)
    for node in nodes.values():
        for name, value in {"device": node.device_model, **node.versions_and_firmware}.items():
            values[name].add(value)
    system = {name: distinct(found) for name, found in values.items()}
    system[HOSTS] = compress_hosts(nodes)
    return [_pooled(figure, system) for figure in figures]


def _pooled(figure: Figure, system: Mapping[str, str | None]) -> PooledThroughput:
    asked = dict(figure.settings)
    ways_of_running = {key: asked.pop(key, None) for key in _WAYS_OF_RUNNING}
    traits = measurement_traits(figure.benchmark, asked, ways_of_running, system)
    return PooledThroughput(
        benchmark=figure.benchmark,
        size=figure.size,
        throughput=figure.rate,
        unit=figure.unit,
        repeats=figure.repeats,
        traits=traits.merged,
        work=traits.work,
    )


def is_acceptance(path: Path) -> bool:
    return path.name == ACCEPTANCE_FILE or (path / ACCEPTANCE_FILE).exists()
