"""Reads the `--expect` file: what a vendor has promised, in the words of a contract.

To add a promise, give its table a field here, and judge it in `checks/promises.py` if it is about
speed, or else in `checks/inventory.py`.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, field_validator

from trainmark.accept.works import ALL_REDUCE, STORAGE
from trainmark.errors import InputError, suggest
from trainmark.files import read_toml
from trainmark.plan.catalogue import folded, identify, kind_called, kinds_called, nearest_kind
from trainmark.plan.frozen import Precision, Record
from trainmark.records.inventory import Node

HARDWARE = "hardware"
#: The keys that go onto the page to sign.
NAMES = ("cluster", "customer", "supplier", "contract")
#: The keys of a benchmark's table that name the user's own model. They are its recipe's.
WORK_KEYS = ("model", "architecture", "layers", "max_length", "image_size", "num_classes")
_Positive = Annotated[float, Field(gt=0, strict=True)]
_Count = Annotated[int, Field(gt=0, le=2**20, strict=True)]
_Name = Annotated[str, Field(max_length=200, strict=True)]
_MAKERS = ("nvidia", "amd")
_kinds_called = cache(kinds_called)


class Table(Record):
    """The keys by which a table of a mixed fleet says which nodes it is about."""

    gpu: Annotated[_Name, Field(min_length=1)] | None = None
    gpus_per_node: _Count | None = None

    @field_validator("gpu")
    @classmethod
    def _refuse_a_mistyped_gpu(cls, name: str | None) -> str | None:
        """Take a name from the catalogue, or one that a driver could print."""
        if name is None or kind_called(name) or name.lower().startswith(_MAKERS):
            return name
        words = name.split()
        if len(words) > 1 and not any(map(kind_called, words)):
            return name
        meant = nearest_kind(name) or next(filter(None, map(kind_called, words)), None)
        hint = f"Did you mean {meant.name}? " if meant else ""
        raise ValueError(
            f"{hint}Take a name from `trainmark platforms`, or the whole one from `nvidia-smi -L`"
        )

    def names_gpu_of(self, node: Node) -> bool:
        """Say whether the node has the GPU that this table names. One that names none fits all."""
        if self.gpu in (None, node.device_model):
            return True
        assert self.gpu
        if promised := _kinds_called(self.gpu):
            return node.gpu in promised
        return folded(node.device_model) == folded(self.gpu)

    def is_about(self, node: Node) -> bool:
        return self.names_gpu_of(node) and self.gpus_per_node in (None, len(node.devices))


class Hardware(Table):
    """A `[hardware]` table. Each number is the least that keeps the promise."""

    nodes: _Count | None = None
    gpu_memory_gb: _Positive | None = None
    nvlinks_per_gpu: _Count | None = None
    power_limit_w: _Positive | None = None
    ports_per_node: Annotated[int, Field(ge=0, le=2**20, strict=True)] | None = None
    port_gbit_per_s: _Positive | None = None

    @property
    def promises(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class Speeds(Table):
    """What the tables of a benchmark and of the all-reduce share."""

    #: The size for which the figures of a whole cluster hold. It is all nodes if unset.
    nodes: _Count | None = None

    @property
    def promises(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={*Speeds.model_fields, *WORK_KEYS})

    @property
    def work(self) -> dict[str, Any]:
        """The keys that say which model of the user's the speeds are promised for."""
        return self.model_dump(exclude_none=True, include=set(WORK_KEYS))


class BenchmarkSpeeds(Speeds):
    model: Annotated[str, Field(min_length=1, strict=True)] | None = None
    architecture: _Name | None = None
    layers: _Count | None = None
    max_length: _Count | None = None
    image_size: _Count | None = None
    num_classes: _Count | None = None
    precision: Precision | None = None
    samples_per_s_per_device: _Positive | None = None
    tokens_per_s_per_device: _Positive | None = None
    scaling_efficiency: Annotated[float, Field(gt=0, le=1, strict=True)] | None = None
    time_to_train_minutes: _Positive | None = None


class AllReduceSpeeds(Speeds):
    bus_gb_per_s: _Positive | None = None


class Storage(Record):
    """The `[storage]` table. Its speeds are those of all nodes together."""

    path: Annotated[str, Field(min_length=1, strict=True)] | None = None
    read_gb_per_s: _Positive | None = None
    write_gb_per_s: _Positive | None = None

    @property
    def promises(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"path"})


class _TopLevel(Record):
    tolerance: Annotated[float, Field(gt=0, lt=1, strict=True)] | None = None
    cluster: _Name = ""
    customer: _Name = ""
    supplier: _Name = ""
    contract: _Name = ""


class Contract(_TopLevel):
    """The contents of the `--expect` file."""

    hardware: tuple[Hardware, ...] = ()
    storage: Storage = Storage()
    #: The tables of each benchmark, and of the all-reduce.
    speeds: dict[str, tuple[Speeds, ...]] = Field(default_factory=dict)

    def hardware_for(self, node: Node) -> Hardware | None:
        """Return the table that a node is held to. Of several, it is the one with its GPUs."""
        if len(self.hardware) == 1:
            return self.hardware[0]
        with_its_gpu = [table for table in self.hardware if table.names_gpu_of(node)]
        with_its_gpu.sort(key=lambda table: table.gpu != node.device_model)
        exact = [table for table in with_its_gpu if table.is_about(node)]
        return next(iter(exact or with_its_gpu), None)

    def speeds_for(self, work: str, node: Node) -> list[Speeds]:
        return [table for table in self.speeds.get(work, ()) if table.is_about(node)]

    def precision_for(self, work: str, node: Node) -> Precision | None:
        return next(iter(precisions_in(self.speeds_for(work, node))), None)


def precisions_in(tables: Iterable[Speeds]) -> list[Precision]:
    return [table.promises["precision"] for table in tables if "precision" in table.promises]


def read_contract(path: Path, benchmarks: Collection[str]) -> Contract:
    """Read the `--expect` file, which may make promises for any of `benchmarks`."""
    values = read_toml(path)
    if not values:
        raise InputError(f"{path} is empty, so nothing would be held to it. Write the promises in.")
    return parse_contract(values, path, benchmarks)


def read_hardware(path: Path) -> Contract:
    """Read only `[hardware]` of an `--expect` file, whose benchmarks need not be on this node."""
    values = read_toml(path)
    if HARDWARE not in values:
        raise InputError(f"{path} has no [{HARDWARE}], so nothing would be held to it. Add one.")
    return parse_contract({HARDWARE: values[HARDWARE]}, path, ())


def parse_contract(values: dict[str, Any], origin: object, benchmarks: Collection[str]) -> Contract:
    """Validate the values of an `--expect` file. An error names `origin`."""
    tables = dict(values)
    top = {key: tables.pop(key) for key in _TopLevel.model_fields if key in tables}
    schemas: dict[str, type[Speeds]] = dict.fromkeys(benchmarks, BenchmarkSpeeds)
    schemas[ALL_REDUCE] = AllReduceSpeeds
    found: dict[str, Any] = {"speeds": {}}
    for name, value in tables.items():
        entries = value if isinstance(value, list) else [value]
        if not (entries and all(isinstance(entry, dict) for entry in entries)):
            raise InputError(
                f"{origin}: {name} is not a table. Only {', '.join(_TopLevel.model_fields)} stand "
                "alone; write each promise under a heading, such as [bert] or [hardware]."
            )
        where = f"{origin}, [{name}]"
        if name == STORAGE:
            found[name] = _parse_storage(entries, where)
        elif name == HARDWARE:
            found[name] = _parse_hardware(entries, where)
        elif name in schemas:
            found["speeds"][name] = _parse_speeds(schemas[name], entries, where)
        else:
            hint = suggest(name, [*schemas, HARDWARE, STORAGE])
            raise InputError(f"{origin}: [{name}] is not a benchmark. {hint}")
    return Contract(**dict(_TopLevel.parse(top, origin)), **found)


_Promising = TypeVar("_Promising", Hardware, Speeds)


def _parse_tables(
    schema: type[_Promising], entries: Sequence[Any], where: str
) -> tuple[_Promising, ...]:
    tables = tuple(schema.parse(entry, where) for entry in entries)
    if not all(table.promises for table in tables):
        keys = [key for key in schema.model_fields if key not in (*Speeds.model_fields, *WORK_KEYS)]
        raise InputError(f"{where} promises nothing. Add {' or '.join(keys)}.")
    return tables


def _parse_speeds(schema: type[Speeds], entries: Sequence[Any], where: str) -> tuple[Speeds, ...]:
    tables = _parse_tables(schema, entries, where)
    for first, second in itertools.combinations(tables, 2):
        selectors = zip(_selectors(first), _selectors(second), strict=True)
        overlap = all(one is None or other is None or one == other for one, other in selectors)
        if overlap and len(set(precisions_in((first, second)))) > 1:
            raise InputError(
                f"{where} promises two precisions for the same nodes. Keep one; each needs its "
                "own run."
            )
    return tables


def _selectors(table: Table) -> tuple[object, int | None]:
    """Return the GPU and the count that a table is about, whichever way the GPU is spelled."""
    name = table.gpu
    if name is None:
        return None, table.gpus_per_node
    is_a_drivers = name.lower().startswith(_MAKERS)
    kind = identify(name) if is_a_drivers else kind_called(name)
    return kind or folded(name), table.gpus_per_node


def _parse_hardware(entries: Sequence[Any], where: str) -> tuple[Hardware, ...]:
    tables = _parse_tables(Hardware, entries, where)
    kinds = set(map(_selectors, tables))
    if len(tables) > 1 and (len(kinds) < len(tables) or not all(table.gpu for table in tables)):
        raise InputError(
            f"{where}: its tables cannot be told apart. Give each its own gpu, or the same gpu "
            "and its own gpus_per_node."
        )
    return tables


def _parse_storage(entries: Sequence[Any], where: str) -> Storage:
    if len(entries) > 1:
        raise InputError(f"{where} occurs {len(entries)} times. Keep one; each needs its own run.")
    if not entries[0]:
        raise InputError(f"{where} promises nothing. Add path, read_gb_per_s or write_gb_per_s.")
    return Storage.parse(entries[0], where)
