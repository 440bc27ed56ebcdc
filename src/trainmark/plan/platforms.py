"""Platforms describe hardware; a benchmark's config for a platform holds what runs on it."""

import re
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from trainmark.errors import InputError, suggest
from trainmark.files import read_toml
from trainmark.plan.benchmarks import Benchmark, builtin_folders
from trainmark.plan.frozen import Precision, Record, Scaling, Source
from trainmark.plan.options import Count

# In TFLOP/s, by a pattern for the driver's name. The first that matches counts.
_PEAKS: dict[str, dict[Precision, float]] = {
    r"MIG|Laptop|H100 NVL|H200 NVL|4090 D": {},
    r"P100-PCIE": {"fp16": 18.7},
    r"P100-SXM2": {"fp16": 21.2},
    r"V100-PCIE": {"fp32": 14, "fp16": 112},
    r"V100-SXM\d": {"fp32": 15.7, "fp16": 125},
    r"A100": {"fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312},
    r"H100 PCIe": {"fp32": 51.2, "tf32": 378, "fp16": 756, "bf16": 756, "fp8": 1513},
    r"H100 80GB HBM3|H200": {"fp32": 66.9, "tf32": 494.7, "fp16": 989, "bf16": 989, "fp8": 1979},
    r"B200": {"fp16": 2250, "bf16": 2250, "fp8": 4500},
    r"L40S": {"fp16": 362, "bf16": 362, "fp8": 733},
    r"RTX 4090": {"fp16": 165.2, "bf16": 165.2, "fp8": 330.3},
    r"MI300X": {"fp16": 1307.4, "bf16": 1307.4},
}


def peak_flops(device_name: str, precision: Precision) -> float | None:
    for pattern, rates in _PEAKS.items():
        if re.search(rf"\b({pattern})\b", device_name):
            return rates[precision] * 1e12 if precision in rates else None
    return None


class PlatformConfig(Record):
    """The contents of `configs/<platform>.toml`."""

    #: Whether the values are those of a published run, or were worked out from others.
    source: Source = "derived"
    #: Where published values come from, or how derived ones were found.
    reference: str = ""
    #: The largest batch that one device takes in one pass. If unset, it is estimated from the
    #: device's memory.
    batch_size: Count | None = None
    #: The batch of all devices together. The recipe is rescaled to it before `recipe` is applied.
    global_batch_size: Count | None = None
    #: The default of `--scaling`.
    scaling: Scaling | None = None
    #: The default of `--precision`. If unset, it is the device's fastest.
    precision: Precision | None = None
    #: The default of `--compile`. If unset, the run's own check decides.
    compile: bool = False
    #: The time to ask of Slurm for one trial.
    walltime_minutes: PositiveInt | None = None
    #: Values that replace the recipe's on this platform.
    recipe: dict[str, Any] = Field(default_factory=dict)
    #: Other configs, each for exactly the number of nodes that names it, as in `[on_nodes.8]`.
    on_nodes: dict[Count, "PlatformConfig"] = Field(default_factory=dict)


class Platform(Record):
    #: The name that results show. If unset, it is the file's name.
    name: str
    #: The kind of device. AMD's GPUs also count as `cuda`, as they do in PyTorch.
    accelerator: Literal["cuda", "cpu"] = "cuda"
    #: The GPU's name, for messages and plans.
    device_name: str = ""
    #: The default of `--nodes`.
    nodes: Count = 1
    #: The number of GPUs in each node.
    devices: Count = 1
    #: The memory of one GPU. A platform with GPUs must give it.
    memory_gb: PositiveFloat | None = None
    #: NVIDIA's number for the GPU's generation. Leave it out for CPUs and for AMD's GPUs.
    compute_capability: PositiveFloat | None = None
    #: A config for each benchmark, under its name, with the keys of the next table.
    benchmarks: dict[str, PlatformConfig] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_memory(self) -> Self:
        if self.accelerator == "cuda" and self.memory_gb is None:
            raise ValueError("memory_gb is missing. Add the memory of one GPU")
        return self

    @property
    def fastest_precision(self) -> Precision:
        if self.accelerator == "cpu":
            return "fp32"
        if self.compute_capability is None or self.compute_capability >= 8:
            return "bf16"
        return "fp16" if self.compute_capability >= 7 else "fp32"

    def check_supports(self, precision: Precision, compile: bool) -> None:
        device = self.device_name or self.name
        before_ampere = self.compute_capability is not None and self.compute_capability < 8
        if (precision == "tf32" and self.accelerator == "cpu") or (
            precision in ("tf32", "bf16") and before_ampere
        ):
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
    root = Path(str(resources.files("trainmark.platforms")))
    return {path.stem: path for path in sorted(root.glob("*.toml"))}


def find_builtin_platform(name: str) -> Platform:
    return _read_platform(builtin_platforms()[name])


def _read_platform(path: Path) -> Platform:
    return Platform.parse({"name": path.stem, **read_toml(path)}, path)


def find_platform(
    name_or_file: str | Path, benchmark: Benchmark
) -> tuple[Platform, PlatformConfig]:
    text = str(name_or_file)
    builtin = builtin_platforms()
    known = builtin.get(text.upper().replace("-", "").replace("_", "").replace(" ", ""))
    path = known or Path(text)
    if not path.is_file():
        raise InputError(
            f"--platform {text} is neither a known platform nor a file. "
            + suggest(text.upper(), builtin)
        )
    platform = _read_platform(path)
    names = {*builtin_folders(), benchmark.name}
    for name in platform.benchmarks:
        if name not in names:
            raise InputError(f"{path}: unknown benchmark {name}. {suggest(name, names)}")
    config_path = benchmark.folder / "configs" / f"{platform.name}.toml"
    if known and config_path.is_file():
        return platform, PlatformConfig.parse(read_toml(config_path), config_path)
    return platform, platform.benchmarks.get(benchmark.name, PlatformConfig())
