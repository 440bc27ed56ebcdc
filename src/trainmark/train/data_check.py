"""What `data check` does for every benchmark: published checksums, and the starting weights."""

from typing import Any

from trainmark.data.checksum_cache import verify
from trainmark.data.checksums import (
    PublishedFile,
    difference,
    downloads_in_data,
    of_published_size,
    published_files,
)
from trainmark.errors import InputError
from trainmark.plan.departures import (
    as_departure,
)
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan
from trainmark.progress_bar import showing_progress


def complete_check(plan: Plan, report: dict[str, Any]) -> dict[str, Any]:
    """Add to the `report` of a benchmark's own check what is checked for all benchmarks."""
    looks_official = not report.get("unofficial_because")
    parts = [_check_weights(plan, looks_official), _check_published(plan, looks_official), report]
    merged = {key: value for part in reversed(parts) for key, value in part.items()}
    for key in ("problems", "warnings"):
        merged[key] = [line for part in parts for line in part.get(key, [])]
    return merged


def _check_published(plan: Plan, looks_official: bool) -> dict[str, Any]:
    """Compare the files that have official names with their published checksums.

    Another size is no fault, since people give their own subsets the official names.
    """
    namesakes = downloads_in_data(plan)
    claimed = [*of_published_size(plan, namesakes), *published_files(plan, looks_official)]
    files = {file.path: file for file in claimed}
    damaged = [path for path, file in files.items() if not _is_intact(file)]
    same = [path.name for path in files if path not in damaged]
    different = [f"{path.name} lacks its published checksum" for path in damaged]
    for path, download in namesakes.items():
        if path in files:
            continue
        if fault := difference(path, download):
            different.append(f"{path.name} {fault}")
        else:
            same.append(path.name)
    report: dict[str, Any] = {"as_published": same, "not_as_published": different}
    if damaged:
        report["unofficial_because"] = "the data is damaged"
        report["problems"] = [
            f"{path} is damaged: it passes for the official file, but lacks its published "
            f"checksum. Copy it again, or get it with `trainmark data fetch {plan.benchmark.name}`."
            for path in damaged
        ]
    return report


def _is_intact(file: PublishedFile) -> bool:
    try:
        with showing_progress(f"Verifying {file.path.name}") as report:
            return verify(file, report)
    except InputError:  # a shard that cannot be parsed
        return False


def _check_weights(plan: Plan, looks_official: bool) -> dict[str, Any]:
    """Load the weights as a run would. Their absence is a fault of the official data alone."""
    if absence := plan.absent_weights():
        is_fault = looks_official and absence.is_refused
        return {"problems" if is_fault else "warnings": [absence.message], "weights": "absent"}
    if plan.starting_weights is None:
        return {}
    import torch

    from trainmark.launch.ranks import Ranks
    from trainmark.train.workload import make_workload

    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), seed=0)
    try:
        workload.check_weights()
    except InputError as error:
        return {"problems": [str(error)]}
    return {
        "weights": str(plan.starting_weights),
        "weights_unofficial_because": "; ".join(
            as_departure(reason).sentence for reason in workload.departures
        ),
    }
