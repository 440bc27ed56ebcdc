"""Sorts runs into the sets that may be averaged."""

import re
from collections.abc import Sequence
from datetime import datetime

from trainmark.records.likeness import differences, group_alike
from trainmark.records.mllog import TRAITS_KEY
from trainmark.report.runs import Run

#: A machine that stood idle for longer may well have been changed.
_LONGEST_PAUSE_MS = 14 * 86_400_000


def group_runs(runs: Sequence[Run], pool: bool = False) -> list[list[Run]]:
    """With `pool`, hosts and dates may differ. A run that died early joins its neighbours.

    The logs in one folder of a submission are one set, as they are to the official summarizer.
    """
    filed: dict[object, list[Run]] = {}
    described, undescribed = [], []
    for run in sorted(runs, key=_natural):
        if run.set_folder and run.benchmark != "unknown":
            filed.setdefault((run.set_folder, run.benchmark), []).append(run)
        elif _is_described(run):
            described.append(run)
        else:
            undescribed.append(run)
    groups = group_alike(described, lambda run: (run.benchmark, run.traits), pool)
    if not pool:
        groups = [part for group in groups for part in _by_date(group)]
    groups += filed.values()
    groups.sort(key=lambda group: min(_natural(run) for run in group))
    for run in undescribed:
        joinable = [group for group in groups if _may_join(run, group[0])]
        beside = [group for group in joinable if group[0].path.parent == run.path.parent]
        if joinable:
            (beside or joinable)[0].append(run)
        else:
            groups.append([run])
    return [sorted(group, key=_sound_logs_first) for group in groups]


def _sound_logs_first(run: Run) -> tuple[bool, bool, list[str]]:
    """The first run speaks for its set."""
    return not run.log.events, not run.log.all("submission_benchmark"), _natural(run)


def disagreements(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the values of each trait that the runs state differently."""
    stated: dict[str, dict[str, None]] = {}
    for run in runs:
        for key, value in run.traits.merged.items():
            stated.setdefault(key, {})[value] = None
    return {key: list(values) for key, values in stated.items() if len(values) > 1}


def what_differs(groups: Sequence[list[Run]], pool: bool = False) -> list[dict[str, str]]:
    """For each set, its value of all that tells it from the others of its benchmark."""
    described = [group[0].traits.compared(pool) for group in groups]
    apart = []
    for group, own in zip(groups, described, strict=True):
        peers = [
            theirs
            for other, theirs in zip(groups, described, strict=True)
            if other[0].benchmark == group[0].benchmark
        ]
        # The system's name is a set's heading already.
        values = {key: own.get(key, "none") for key in differences(peers) if key != "system"}
        if peers.count(own) > 1 and (span := group[0].span_ms):
            values["date"] = f"{datetime.fromtimestamp(span[0] / 1000):%Y-%m-%d}"
        apart.append(values)
    return apart


def _is_described(run: Run) -> bool:
    if run.is_own:
        return bool(run.config and run.result and run.result.data)
    is_whole = run.log.all("run_stop") and not run.log.unreadable_lines
    return bool(is_whole and run.log.value("submission_benchmark"))


def _by_date(runs: list[Run]) -> list[list[Run]]:
    """Other people's logs are left as their submitters grouped them."""
    if not (runs[0].is_own or runs[0].log.value(TRAITS_KEY)):
        return [runs]
    groups: list[list[Run]] = []
    last_end = 0.0
    for run in sorted(runs, key=lambda run: run.span_ms or (0, 0)):
        start, end = run.span_ms or (0, 0)
        if not groups or (last_end and start - last_end > _LONGEST_PAUSE_MS):
            groups.append([])
        groups[-1].append(run)
        last_end = max(last_end, end)
    return groups


def _may_join(run: Run, other: Run) -> bool:
    """It agrees in all that it got to say."""
    is_beside = run.path.parent == other.path.parent
    if run.set_folder or (other.set_folder and not is_beside):
        return run.set_folder == other.set_folder and run.benchmark in (other.benchmark, "unknown")
    # A damaged log of a finished run names its system, so its set may lie in other folders.
    is_damaged = bool(run.minutes and run.log.unreadable_lines)
    is_near = is_beside or (is_damaged and run.system_name == other.system_name)
    known, theirs = run.traits.compared(pool=True), other.traits.merged
    if not run.config:
        known.pop("system", None)
        known.pop("ruleset", None)
    agrees = all(theirs.get(key, value) == value for key, value in known.items() if key != "model")
    return is_near and agrees and run.benchmark in (other.benchmark, "unknown")


def _natural(run: Run) -> list[str]:
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(run.path))
    ]
