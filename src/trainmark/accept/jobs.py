"""The jobs of an acceptance, and their results."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import Field

from trainmark.plan.frozen import Precision, Record
from trainmark.records.acceptance import Level
from trainmark.records.inventory import Node
from trainmark.records.measurement import GpuReadings, Measurement

#: The levels at which like devices, nodes or pairs are held against each other.
PEER_LEVELS: tuple[Level, ...] = ("gpu", "node", "pair")
#: A job's settings have this key if a smaller model stood in for the benchmark's.
OTHER_MODEL = "other model"
#: They have this one if the model is the user's own.
OWN_MODEL = "own model"


class DeviceGroup(NamedTuple):
    """The devices that do one job together: one GPU, a whole node, or several whole nodes."""

    hosts: tuple[str, ...]
    #: The index of a single device.
    device: int | None = None


WHOLE_CLUSTER = DeviceGroup(())


class Kernels(Record):
    """The tuned code that was chosen for a model, with the shapes for which each piece is used."""

    model: str
    selection: dict[str, tuple[str, ...]]


class Job(Record):
    """One kind of work for one group of devices."""

    level: Level
    #: A benchmark's name, or one of `works.OTHER_WORKS`.
    work: str
    hosts: tuple[str, ...]
    device: int | None = None
    attempt: int = 0
    #: How long a burn-in lasts.
    duration_s: float | None = None
    #: Set where it was promised.
    precision: Precision | None = None
    #: What an earlier round chose. It saves the race, and lets all peers run the same code.
    kernels: Kernels | None = None

    @property
    def group(self) -> DeviceGroup:
        return DeviceGroup(self.hosts, self.device)

    def result(self, **found: Any) -> "JobResult":
        return JobResult(**vars(self) | found)


class AllReduceTiming(Record):
    """Bus bandwidths in GB/s."""

    #: Of the largest message, for each repeat.
    repeats: tuple[float, ...]
    #: By the size of the message in bytes.
    by_size: dict[int, float]


class Yardsticks(Record):
    """What a benchmark's plan says about a throughput that was measured with it."""

    #: Those that are trained, whose gradients are all-reduced.
    parameters: int | None = None
    expected_rate: tuple[float, float] | None = None
    forecast_minutes: float | None = None


class NewError(Record):
    """An error counter rose during a burn-in."""

    time_ms: int
    #: None for a port.
    device: int | None
    what: str


class JobResult(Job):
    """A job that has ended, with a `failure`, a `node`, or what it has timed."""

    ended_ms: int = 0
    failure: str = ""
    node: Node | None = None
    #: These tell a surveyed node's GPUs apart where they have no serial number.
    gpu_uuids: tuple[str, ...] = ()
    measurement: Measurement | None = None
    yardsticks: Yardsticks = Yardsticks()
    all_reduce: AllReduceTiming | None = None
    #: The rate of each repeat, by the component's name.
    components: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    device_count: int = 1
    #: What the report says was run, such as the model, the batch and the precision.
    settings: dict[str, str] = Field(default_factory=dict)
    new_errors: tuple[NewError, ...] = ()
    transport: str | None = None
    transport_fault: str = ""
    transport_warning: str = ""

    @property
    def repeats(self) -> tuple[float, ...]:
        """Return each repeat's total throughput, or an all-reduce's bus bandwidth."""
        if self.measurement:
            return self.measurement.repeat_samples_per_s
        return self.all_reduce.repeats if self.all_reduce else ()

    @property
    def timed(self) -> dict[str, tuple[float, ...]]:
        """Return the repeats of all that it timed, by the benchmark's or the component's name."""
        return {self.work: self.repeats, **self.components} if self.repeats else self.components

    @property
    def throughput(self) -> float:
        return statistics.median(self.repeats)

    @property
    def unit(self) -> str:
        return self.measurement.unit if self.measurement else "GB/s"

    @property
    def gpu_readings(self) -> tuple[GpuReadings, ...]:
        return self.measurement.typical_readings if self.measurement else ()


#: Runs a round: jobs side by side, on the surveyed nodes. It returns a result for each job.
RunRound = Callable[[Sequence[Job], Mapping[str, Node]], list[JobResult]]
