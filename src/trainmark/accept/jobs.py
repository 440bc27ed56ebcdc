"""What is asked of an acceptance, and the pieces of work that it is made of."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainmark.accept.evidence import Measurement, Member
from trainmark.plan.frozen import Record
from trainmark.plan.options import Options
from trainmark.records.acceptance import Level, Node

#: In the folder of a node's part in a job.
ORDER_FILE, MEASUREMENT_FILE = "order.json", "measurement.json"


class Request(Record):
    options: Options
    #: What finds each benchmark, by its name.
    benchmarks: dict[str, str]
    #: The benchmark with the most gradients to exchange. Pairs and the soak run it.
    heaviest: str
    each: tuple[Level, ...]
    soak_s: float = 0


class Job(Record):
    """One member does one kind of work."""

    level: Level
    work: str
    hosts: tuple[str, ...]
    device: int | None = None
    attempt: int = 0
    #: Of a soak.
    duration_s: float | None = None

    @property
    def member(self) -> Member:
        return Member(self.hosts, self.device)

    def measurement(self, **values: Any) -> Measurement:
        place = {"level": self.level, "work": self.work, "attempt": self.attempt}
        return Measurement(**place, hosts=self.hosts, device=self.device, **values)


class Order(Record):
    """One node's part in a job."""

    number: int
    request: Request
    job: Job
    node_rank: int
    #: For each rank that the node starts. A rank with none is not bound.
    cores: tuple[tuple[int, ...], ...]


#: Runs jobs side by side on the surveyed nodes, and gives a measurement for each.
RunRound = Callable[[Sequence[Job], Mapping[str, Node]], list[Measurement]]
