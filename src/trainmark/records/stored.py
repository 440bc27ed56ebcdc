"""The parts of `config.json` and `system.json` that results are made from."""

from typing import Any, NotRequired, TypedDict


class StoredPlatform(TypedDict):
    name: str
    device_name: str


class StoredOptions(TypedDict):
    quick: bool
    data: str | None
    weights: str | None
    max_steps: int | None
    kernels: NotRequired[str]


class StoredConfig(TypedDict):
    benchmark: str
    locator: str
    options: StoredOptions
    platform: StoredPlatform
    recipe: dict[str, Any]
    targets: dict[str, float]
    nodes: int
    devices: int
    batch_size: int
    global_batch_size: int
    accumulation: int
    precision: str
    loader: str
    compile: bool
    may_compile: NotRequired[bool]
    ruleset: NotRequired[str]


class StoredNode(TypedDict):
    operating_system: str
    kernel: str
    cpu: str
    sockets: int
    cores: int
    threads: int
    memory_gb: float


class StoredDevice(TypedDict):
    kind: str
    name: str
    memory_gb: NotRequired[float]


class StoredSystem(TypedDict):
    nodes: list[StoredNode]
    devices: list[StoredDevice]
    versions: dict[str, str]


def kernel_mode(config: StoredConfig) -> str:
    """Runs that do not name one come from a release that had only plain forms."""
    return config["options"].get("kernels", "plain")
