"""The contents of `accept.json`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from trainmark.accept.evidence import Level, Member, Node
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_json
from trainmark.plan.frozen import Record

FORMAT_VERSION = 1
ACCEPTANCE_FILE = "accept.json"
_LIMIT_BYTES = 1024 * MEBIBYTE
Status = Literal["passed", "warning", "not checked", "inconclusive", "failed"]
Cause = Literal[
    "clocks", "power", "temperature", "link", "host", "memory", "arithmetic", "software"
]


class Check(Record):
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


class Finding(NamedTuple):
    """A check's outcome, before it is given a name and a place."""

    status: Status
    detail: str
    cause: Cause | None = None

    def on(self, name: str, member: Member, **figures: float | str | None) -> Check:
        cause = self.cause if self.status == "failed" else None
        values = {"name": name, **self._asdict(), "cause": cause, **member._asdict(), **figures}
        return Check.model_validate(values)


WHOLE_CLUSTER = Member(())


class Suspect(Record):
    host: str
    #: None where the node as a whole is at fault.
    device: int | None
    #: Its lowest rate over its peers'; None if it was not measured.
    ratio: float | None
    serial: str | None
    pci_address: str | None
    cause: Cause
    why: str


class Figure(Record):
    """What the median member did at one size."""

    level: Level
    benchmark: str
    nodes: int
    device_count: int
    #: In total. An all-reduce has its bus bandwidth in GB/s here.
    rate: float
    unit: str
    repeats: tuple[float, ...]
    settings: dict[str, str]
    #: The rate of each device, against that on one node; on one node, against a device alone.
    scaling_efficiency: float | None = None
    #: The share of a step that a device alone does not spend.
    communication_share: float | None = None
    bandwidths: dict[int, float] = Field(default_factory=dict)

    @property
    def size(self) -> str:
        return (
            "1 device"
            if self.device_count == 1
            else f"{self.nodes} x {self.device_count // self.nodes} devices"
        )


class Acceptance(Record):
    format_version: int = FORMAT_VERSION
    verdict: Literal["pass", "fail", "inconclusive"]
    #: Empty unless it was a rehearsal, which never passes and is not signed.
    rehearsal_because: tuple[str, ...] = ()
    ended_ms: int
    tolerance: float
    suspects: tuple[Suspect, ...]
    #: For Slurm's `--exclude`.
    exclude: str
    figures: tuple[Figure, ...]
    checks: tuple[Check, ...]
    hosts: tuple[str, ...]
    nodes: dict[str, Node]
    #: The lowest node's rate over its first, as seconds and shares.
    soak: tuple[tuple[float, float], ...] = ()
    command: tuple[str, ...]

    def checks_by_name(self, status: Status) -> dict[str, list[Check]]:
        """Those with this status. One check may have it on thousands of devices."""
        by_name: dict[str, list[Check]] = {}
        for check in self.checks:
            if check.status == status:
                by_name.setdefault(check.name, []).append(check)
        return by_name


def rehearsal_reasons(
    quick: bool, changed_keys: Collection[str], nodes: Mapping[str, Node]
) -> tuple[str, ...]:
    """Why the work was not that which vendors quote. Empty for a real acceptance."""
    has_no_gpu = bool(nodes) and all(node.is_cpu for node in nodes.values())
    reasons = {
        "--quick trains small stand-in models": quick,
        "it ran on no GPU, so it trained small stand-in models": has_no_gpu and not quick,
        f"the recipes were changed ({abridge(changed_keys)})": bool(changed_keys),
    }
    return tuple(reason for reason, applies in reasons.items() if applies)


def is_acceptance(path: Path) -> bool:
    return path.name == ACCEPTANCE_FILE or (path / ACCEPTANCE_FILE).exists()


def read_acceptance(path: Path) -> Acceptance:
    file = path / ACCEPTANCE_FILE if path.is_dir() else path
    if not file.exists():
        raise InputError(f"{file} does not exist. Name the --out of an acceptance that has ended.")
    values = read_json(file, _LIMIT_BYTES)
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer trainmark. Upgrade to read it.")
    acceptance = Acceptance.parse(values, file)
    return acceptance if "rehearsal_because" in values else _marked_if_rehearsal(acceptance)


def _marked_if_rehearsal(acceptance: Acceptance) -> Acceptance:
    """Version 0.1.0 did not mark rehearsals, but its command shows them."""
    options = {word.partition("=")[0] for word in acceptance.command}
    reasons = rehearsal_reasons("--quick" in options, options & {"--set"}, acceptance.nodes)
    return acceptance.replace(rehearsal_because=reasons)
