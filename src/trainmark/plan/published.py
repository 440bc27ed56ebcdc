"""Other people's figures, to stand beside ours."""

import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

_COLUMNS = {1: "one", 8: "eight"}
CITATION = (
    "These are MLPerf® Training results of the closed division, each of the version named. They "
    "were recomputed from the submitters' logs at github.com/mlcommons, retrieved on 2026-12-25, "
    "which carry no result IDs. Your own result is not verified by MLCommons Association. The "
    "MLPerf name and logo are trademarks of MLCommons Association."
)


class PublishedTime(NamedTuple):
    benchmark: str
    gpu: str
    gpus: int
    minutes: float
    round: str
    submitter: str
    system: str
    differs: str = ""
    #: The built-in platform that it ran on, or that it stands in for.
    platform: str | None = None

    @property
    def hardware(self) -> str:
        return f"{self.gpus} x {self.gpu}"

    @property
    def source(self) -> str:
        return f"{self.submitter}, {self.system}, in mlcommons/training_results_v{self.round}"


def published_times(benchmark: str | None, platform: str, device_name: str) -> list[PublishedTime]:
    """Those of one platform or kind of GPU. The benchmark has MLPerf's name."""
    times = (PublishedTime(**entry) for entry in published("times"))
    return [
        time
        for time in times
        if time.benchmark == benchmark
        and (time.platform == platform or re.search(rf"\b{time.gpu}\b", device_name))
    ]


def published(kind: str) -> list[dict[str, Any]]:
    listing = resources.files("trainmark.plan") / "published.toml"
    entries: list[dict[str, Any]] = tomllib.loads(listing.read_text())[kind]
    return entries


def published_rates(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """For the same kind of GPU, count, model and precision."""
    precision = "mixed" if result["precision"] in ("fp16", "bf16") else result["precision"]
    benchmark = result["benchmark"].replace("classifier", "resnet50")
    return [
        {
            "samples_per_s": entry[_COLUMNS[result["device_count"]]],
            "gpu": f"{entry['gpu']}-{entry['memory_gb']}GB",
            "batch_size": entry["batch"],
            "source": f"NVIDIA/DeepLearningExamples, {entry['source']}",
        }
        for entry in published("rates")
        if (entry["benchmark"], entry["model"], entry["precision"])
        == (benchmark, result["model"], precision)
        and result["device_count"] in _COLUMNS
        and re.search(rf"\b{entry['gpu']}\b", result["device_name"])
    ]
