"""Other people's figures, to stand beside ours."""

import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

_COLUMNS = {1: "one", 8: "eight"}


def published(kind: str) -> list[dict[str, Any]]:
    listing = resources.files("trainmark.results") / "published.toml"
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
