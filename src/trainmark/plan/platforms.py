"""Reads the named systems in `platforms/`, and users' platform files.

A platform describes hardware. A benchmark's config for a platform says what runs on it.
"""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from trainmark.errors import InputError, suggest
from trainmark.files import read_toml
from trainmark.plan.benchmarks import Benchmark, builtin_folders
from trainmark.plan.catalogue import PLATFORMS_FOLDER, GpuKind, find_kind, identify
from trainmark.plan.frozen import Precision, Record, Scaling, Source
from trainmark.plan.options import Count
from trainmark.plan.platform_names import counted_gpus, hint_for


class PlatformConfig(Record):
    """The contents of `configs/<platform>.toml`."""

    #: Whether the values are those of a published run, or were worked out from others.
    source: Source = "derived"
    #: Where published values come from, or how derived ones were found.
    reference: str = ""
    #: The largest micro-batch that one device takes. If unset, it is estimated from the device's
    #: memory.
    batch_size: Count | None = None
    #: The batch of all devices together. The recipe is rescaled to it before `recipe` is applied.
    global_batch_size: Count | None = None
    #: The default of `--scaling`.
    scaling: Scaling | None = None
    #: The default of `--precision`. If unset, it is the device's fastest.
    precision: Precision | None = None
    #: The default of `--compile`. If unset, the run's own check decides.
    compile: bool = False
    #: The time to ask of Slurm for one trial. If unset, it follows from the expected time.
    walltime_minutes: PositiveInt | None = None
    #: Values that replace the recipe's on this platform.
    recipe: dict[str, Any] = Field(default_factory=dict)
    #: Other configs, each for exactly the number of nodes that names it, as in `[on_nodes.8]`.
    on_nodes: dict[Count, "PlatformConfig"] = Field(default_factory=dict)

    @property
    def suits_any_size(self) -> bool:
        """Whether it leaves the batch and the recipe to follow from the number of GPUs."""
        return self.model_fields_set <= {"source", "reference", "precision"}


class Platform(Record):
    """A system's hardware, from a platform file or as detected."""

    #: The name that results show. If unset, it is the file's name.
    name: str
    #: The kind of device. AMD's GPUs also count as `cuda`, as they do in PyTorch.
    accelerator: Literal["cuda", "cpu"] = "cuda"
    #: The GPU's name, in a file without `gpu`. If the catalogue knows it, its yardsticks apply.
    device_name: str = ""
    #: The default of `--nodes`.
    nodes: Count = 1
    #: The number of GPUs in each node.
    devices: Count = 1
    #: The memory of one GPU in GiB. A platform with GPUs must give it, or else `gpu`.
    memory_gb: PositiveFloat | None = None
    #: NVIDIA's number for the GPU's generation. Leave it out for CPUs and for AMD's GPUs.
    compute_capability: PositiveFloat | None = None
    #: How many nodes share one NVLink domain. `gpu` sets 18 for GB200 and GB300, as in an NVL72.
    nvlink_nodes: Count = 1
    #: A config for each benchmark, under its name, with the keys of the next table.
    benchmarks: dict[str, PlatformConfig] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_memory(self) -> Self:
        if self.accelerator == "cuda" and self.memory_gb is None:
            raise ValueError("memory_gb is missing. Add the memory of one GPU, or name it with gpu")
        return self

    @property
    def gpu(self) -> GpuKind | None:
        """The kind of its GPUs, if the catalogue has it."""
        return identify(self.device_name, self.memory_gb) if self.accelerator == "cuda" else None

    @property
    def fastest_precision(self) -> Precision:
        if self.accelerator == "cpu":
            return "fp32"
        if self.compute_capability is None or self.compute_capability >= 8:
            return "bf16"
        return "fp16" if self.compute_capability >= 7 else "fp32"

    def check_supports(self, precision: Precision, compile: bool) -> None:
        """Raise `InputError` if the device lacks this precision, or cannot compile."""
        device = self.device_name or self.name
        before_ampere = self.compute_capability is not None and self.compute_capability < 8
        lacks_tf32 = before_ampere or self.accelerator == "cpu"
        if (precision == "tf32" and lacks_tf32) or (precision == "bf16" and before_ampere):
            raise InputError(
                f"{device} has no {precision}: that needs a GPU of compute capability 8.0. "
                f"Use --precision {self.fastest_precision}."
            )
        if precision == "fp8" and (self.compute_capability or 0) < 8.9:
            raise InputError(
                f"{device} has no fp8: that needs an NVIDIA GPU of compute capability 8.9. "
                f"Use --precision {self.fastest_precision}."
            )
        if compile and self.compute_capability is not None and self.compute_capability < 7:
            raise InputError(
                f"torch.compile needs compute capability 7.0, and {device} has "
                f"{self.compute_capability}. Leave out --compile."
            )


def builtin_platforms() -> dict[str, Path]:
    """Return the file of each named system."""
    return {path.stem: path for path in sorted(PLATFORMS_FOLDER.glob("*.toml"))}


def find_builtin_platform(name: str) -> Platform:
    return _read_platform(builtin_platforms()[name])


def named_systems() -> list[Platform]:
    return [_read_platform(path) for path in builtin_platforms().values()]


def _read_platform(path: Path) -> Platform:
    values = {"name": path.stem, **read_toml(path)}
    if "gpu" in values:
        if repeated := sorted(values.keys() & {"device_name", "compute_capability"}):
            raise InputError(f"{path}: gpu already says what {repeated[0]} says. Remove one.")
        try:
            values = _hardware_of(find_kind(str(values.pop("gpu")))) | values
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return Platform.parse(values, path)


def _hardware_of(kind: GpuKind) -> dict[str, Any]:
    """Return the keys of a platform that follow from its kind of GPU."""
    return {
        "device_name": kind.name,
        "memory_gb": kind.usable_memory_gb,
        "compute_capability": kind.compute_capability,
        "nvlink_nodes": kind.nvlink_nodes,
    }


def find_platform(
    name_or_file: str | Path, benchmark: Benchmark
) -> tuple[Platform, PlatformConfig]:
    """Return the platform that `--platform` names, and the benchmark's config for it.

    A count of GPUs that fills several nodes gives one of those nodes.
    """
    text = str(name_or_file)
    if gpus := counted_gpus(text):
        platform = Platform(name=gpus.node_name, devices=gpus.devices, **_hardware_of(gpus.kind))
        return platform, _config_for_gpus(platform, benchmark)
    known = builtin_platforms().get(re.sub("[-_ ]", "", text.upper()))
    path = known or Path(text)
    if not path.is_file():
        hint = hint_for(text, {system.name: system.gpu for system in named_systems()})
        raise InputError(f"--platform {text} is neither a known platform nor a file. {hint}")
    platform = _read_platform(path)
    names = {*builtin_folders(), benchmark.name}
    for name in platform.benchmarks:
        if name not in names:
            raise InputError(f"{path}: unknown benchmark {name}. {suggest(name, names)}")
    if known and (config := _builtin_config(platform, benchmark)):
        return platform, config
    return platform, platform.benchmarks.get(benchmark.name, PlatformConfig())


def _builtin_config(system: Platform, benchmark: Benchmark) -> PlatformConfig | None:
    path = benchmark.folder / "configs" / f"{system.name}.toml"
    return PlatformConfig.parse(read_toml(path), path) if path.is_file() else None


def _config_for_gpus(platform: Platform, benchmark: Benchmark) -> PlatformConfig:
    """Return the config of a named system with the same GPUs, if it suits this many of them."""
    if system := system_with_config(platform, benchmark):
        return _builtin_config(system, benchmark) or PlatformConfig()
    alike = (system for system in named_systems() if system.gpu == platform.gpu)
    configs = filter(None, (_builtin_config(system, benchmark) for system in alike))
    return next((config for config in configs if config.suits_any_size), PlatformConfig())


def system_with_config(platform: Platform, benchmark: Benchmark) -> Platform | None:
    """Return the named system that has the same GPUs in a node, and a config worth taking.

    A config that forgoes mixed precision, to repeat a published run, is slower than none.
    """
    for system in named_systems() if platform.gpu else ():
        if (system.gpu, system.devices) == (platform.gpu, platform.devices):
            config = _builtin_config(system, benchmark)
            if config and config.precision in (
                None,
                "fp8",
                "fp16",
                "bf16",
                system.fastest_precision,
            ):
                return system
    return None
