"""The jobs of an acceptance, their results, and the terms that those are held to."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pydantic import Field

from trainmark.plan.frozen import Record
from trainmark.records.acceptance import (
    Acceptance,
    Cause,
    CheckResult,
    Figure,
    Level,
    Node,
    Status,
    rehearsal_reasons,
)
from trainmark.records.measurement import GpuReadings, Measurement
from trainmark.records.statistics import DEFAULT_TOLERANCE, scaling_efficiency

Value = TypeVar("Value", bound=Hashable)
#: The two kinds of work that are not benchmarks.
SURVEY, ALL_REDUCE = "survey", "all_reduce"
#: The levels at which like devices, nodes or pairs are held against each other.
PEER_LEVELS: tuple[Level, ...] = ("gpu", "node", "pair")
#: A job's settings have this key if a smaller model stood in for the benchmark's.
OTHER_MODEL = "other model"
_GPU_TOLERANCE = 0.05


def name_of_work(work: str) -> str:
    return work.replace(ALL_REDUCE, "all-reduce")


class DeviceGroup(NamedTuple):
    """The devices that do one job together: one GPU, a whole node, or several whole nodes."""

    hosts: tuple[str, ...]
    #: The index of a single device.
    device: int | None = None


WHOLE_CLUSTER = DeviceGroup(())


class Job(Record):
    """One kind of work for one group of devices."""

    level: Level
    #: A benchmark's name, `SURVEY` or `ALL_REDUCE`.
    work: str
    hosts: tuple[str, ...]
    device: int | None = None
    attempt: int = 0
    #: How long a burn-in lasts.
    duration_s: float | None = None

    @property
    def group(self) -> DeviceGroup:
        return DeviceGroup(self.hosts, self.device)

    def result(self, **found: Any) -> "JobResult":
        return JobResult(**vars(self), **found)


class AllReduceTiming(Record):
    """Bus bandwidths in GB/s."""

    #: Of the largest message, for each repeat.
    repeats: tuple[float, ...]
    #: By the size of the message in bytes.
    by_size: dict[int, float]


class NewError(Record):
    """An error counter rose during a burn-in."""

    time_ms: int
    #: None for a port.
    device: int | None
    what: str


class JobResult(Job):
    """A job that has ended, with a `failure`, a `node`, a `measurement` or an `all_reduce`."""

    ended_ms: int = 0
    failure: str = ""
    node: Node | None = None
    #: These tell a surveyed node's GPUs apart where they have no serial number.
    gpu_uuids: tuple[str, ...] = ()
    measurement: Measurement | None = None
    all_reduce: AllReduceTiming | None = None
    device_count: int = 1
    #: What the report says was run, such as the model, the batch and the precision.
    settings: dict[str, str] = Field(default_factory=dict)
    new_errors: tuple[NewError, ...] = ()
    transport: str | None = None
    transport_fault: str = ""

    @property
    def repeats(self) -> tuple[float, ...]:
        """Return each repeat's total throughput, or an all-reduce's bus bandwidth."""
        if self.measurement:
            return self.measurement.repeat_samples_per_s
        return self.all_reduce.repeats if self.all_reduce else ()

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


@dataclass(frozen=True)
class Expectations:
    """The contents of the `--expect` file."""

    tolerance: float | None = None
    #: By table, then by key.
    promised: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Terms:
    """What the cluster is held to."""

    expected: Expectations = field(default_factory=Expectations)
    baseline: Acceptance | None = None
    quick: bool = False
    #: The keys of the recipes that the user changed.
    changed_keys: tuple[str, ...] = ()
    #: What the user asked for by name. A default may leave out what the cluster cannot do.
    named_benchmarks: tuple[str, ...] = ()
    wants_pairs: bool = False


class ClusterEvidence:
    """All that a check may look at: the results of the jobs so far, and the terms."""

    def __init__(self, hosts: Iterable[str], terms: Terms) -> None:
        self.hosts = list(hosts)
        self.terms = terms
        self.results: list[JobResult] = []
        #: Each host's surveys, oldest first.
        self.surveys: dict[str, list[Node]] = defaultdict(list)
        self._by_kind: dict[tuple[Level, str], list[JobResult]] = defaultdict(list)
        self._figures: list[Figure] | None = None

    def add(self, results: Iterable[JobResult]) -> None:
        self._figures = None
        for result in results:
            self.results.append(result)
            self._by_kind[result.level, result.work].append(result)
            if result.node:
                self.surveys[result.hosts[0]].append(result.node)

    def results_of(self, level: Level, work: str) -> list[JobResult]:
        return self._by_kind.get((level, work), [])

    def works_at(self, level: Level) -> list[str]:
        """List the kinds of work that were tried at this level."""
        return [work for tried_at, work in self._by_kind if tried_at == level]

    def by_group(self, level: Level, work: str) -> dict[DeviceGroup, list[JobResult]]:
        """Return each group's attempts, oldest first."""
        attempts = defaultdict(list)
        for result in self.results_of(level, work):
            attempts[result.group].append(result)
        return attempts

    @property
    def nodes(self) -> dict[str, Node]:
        """Return each node as its first survey found it."""
        return {host: self.surveys[host][0] for host in self.hosts if self.surveys.get(host)}

    @property
    def usual_node(self) -> Node | None:
        """Return a node with the commonest device, and as many as the best-equipped nodes have."""
        nodes = list(self.nodes.values())
        # A node that has lost its GPUs looks like a CPU.
        nodes = [node for node in nodes if not node.is_cpu] or nodes
        model = commonest(node.device_model for node in nodes)
        count = best_of_many(len(node.devices) for node in nodes if node.device_model == model)
        return next((node for node in nodes if node.kind == (count, model)), None)

    @property
    def like_hosts(self) -> list[str]:
        """List the hosts that have the usual devices, and so can be measured against each other."""
        usual = self.usual_node
        if usual is None:
            return []
        usual_kind = usual.kind
        return [
            host
            for host, node in self.nodes.items()
            if node.kind == usual_kind and len(node.devices) >= (node.wanted_devices or 1)
        ]

    @property
    def tolerance(self) -> float:
        """Return how far a figure may lie below its peers', a promise or the baseline."""
        if self.terms.expected.tolerance:
            return self.terms.expected.tolerance
        node = self.usual_node
        # CPUs also serve the operating system, and they set the pace of a GPU's quick models.
        is_noisy = self.terms.quick or (node is not None and node.is_cpu)
        return DEFAULT_TOLERANCE if is_noisy else _GPU_TOLERANCE

    @property
    def rehearsal_because(self) -> tuple[str, ...]:
        return rehearsal_reasons(self.terms.quick, self.terms.changed_keys, self.nodes)

    @property
    def figures(self) -> list[Figure]:
        """Return the median throughput of each work at each size, from the smallest size up."""
        if self._figures is None:
            self._figures = _figures(self.results)
        return self._figures


class Judgement(NamedTuple):
    """What a check has found, before it is given the check's name and a place."""

    status: Status
    detail: str
    #: With a cause, a failure makes suspects of the hosts on which it was found.
    cause: Cause | None = None

    def as_result(
        self,
        name: str,
        group: DeviceGroup = WHOLE_CLUSTER,
        value: float | None = None,
        unit: str = "",
        ratio: float | None = None,
    ) -> CheckResult:
        return CheckResult(
            name=name,
            status=self.status,
            hosts=group.hosts,
            device=group.device,
            detail=self.detail,
            value=value,
            unit=unit,
            ratio=ratio,
            cause=self.cause if self.status == "failed" else None,
        )


def _figures(results: Iterable[JobResult]) -> list[Figure]:
    by_work: dict[str, dict[int, list[JobResult]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.level in (*PEER_LEVELS, "sweep") and not result.failure:
            by_work[result.work][result.device_count].append(result)
    figures = []
    for work, by_size in by_work.items():
        sizes = [_median_figure(by_size[count]) for count in sorted(by_size)]
        if work != ALL_REDUCE:
            sizes = [_with_efficiency(figure, sizes) for figure in sizes]
        figures += sizes
    return figures


def _median_figure(results: Sequence[JobResult]) -> Figure:
    """Take the median over the groups in each repeat, and then the median over the repeats."""
    by_repeat: dict[tuple[int, int], list[float]] = defaultdict(list)
    by_message: dict[int, list[float]] = defaultdict(list)
    for result in results:
        for number, throughput in enumerate(result.repeats):
            by_repeat[result.attempt, number].append(throughput)
        if result.all_reduce:
            for size, bandwidth in result.all_reduce.by_size.items():
                by_message[size].append(bandwidth)
    medians = tuple(map(statistics.median_high, by_repeat.values()))
    first = results[0]
    return Figure(
        level=first.level,
        benchmark=first.work,
        nodes=len(first.hosts),
        device_count=first.device_count,
        rate=statistics.median(medians),
        unit=first.unit,
        repeats=medians,
        settings=first.settings | ({"transport": first.transport} if first.transport else {}),
        bandwidths={size: statistics.median_high(found) for size, found in by_message.items()},
    )


def efficiency_of(figure: Figure, base: Figure) -> float:
    """Return the scaling efficiency from `base`'s size to `figure`'s."""
    return scaling_efficiency(figure.rate / base.rate, figure.device_count, base.device_count)


def _with_efficiency(figure: Figure, sizes: Sequence[Figure]) -> Figure:
    def against(base: Figure | None) -> float | None:
        if base is None or base is figure or base.settings["model"] != figure.settings["model"]:
            return None
        return efficiency_of(figure, base)

    one_device = next((size for size in sizes if size.device_count == 1), None)
    one_node = next((size for size in reversed(sizes) if size.nodes == 1), None)
    against_device = against(one_device)
    return figure.replace(
        scaling_efficiency=against_device if figure.nodes == 1 else against(one_node),
        communication_share=None if against_device is None else max(0, 1 - against_device),
    )


def quorum(peers: int, share: float = 0.1) -> int:
    """Return how many of `peers` may set the standard for all. Of more than five, one may not."""
    return 1 if peers <= 5 else max(2, math.ceil(share * peers))


def best_of_many(values: Iterable[Value | None]) -> Value | None:
    """Return the greatest known value that a quorum reaches, however many fall short of it."""
    known: list[Any] = [value for value in values if value is not None]
    return sorted(known)[-quorum(len(known))] if known else None


def commonest(values: Iterable[Value | None]) -> Value | None:
    """Return the commonest value that is known. A tie goes to the greatest."""
    counts = Counter(value for value in values if value is not None)
    return max(counts, key=lambda value: (counts[value], value), default=None)
