"""Finds the runs under the paths that a user names, and sorts them into sets of like runs."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from trainmark.errors import InputError, abridge
from trainmark.files import visible_entries
from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.departures import RESUMED, Departure, DepartureCode
from trainmark.plan.rulesets import (
    DEFAULT_RULESET,
    find_ruleset,
    is_hpc,
    rulesets_with,
    scored_rulesets,
)
from trainmark.records.likeness import Traits, differences, group_alike, logged_traits, run_traits
from trainmark.records.mllog import TRAITS_KEY, Log
from trainmark.records.reader import read_config, read_log, read_result, read_system
from trainmark.records.result import Result
from trainmark.records.run_config import RunConfig
from trainmark.records.run_folder import RunFolder
from trainmark.records.system import System
from trainmark.report import mlperf_checkers

_LOG_SUFFIXES = (".txt", ".log", ".out")
_MAX_DEPTH = 12
_RESULT_PREFIX = "result_"
#: A machine that stood idle for longer may well have been changed.
_LONGEST_PAUSE_MS = 14 * 86_400_000


@dataclass(frozen=True, eq=False)
class Run:
    """One training run: a run folder of trainmark's, or a bare MLPerf log of anyone's."""

    path: Path
    log: Log
    #: Only a run folder has these three, and the result only once the run has ended.
    config: RunConfig | None = None
    system: System | None = None
    result: Result | None = None

    @property
    def is_folder(self) -> bool:
        """Whether this is a run folder, as opposed to a bare log."""
        return self.path.is_dir()

    @cached_property
    def benchmark(self) -> str:
        """The benchmark's name in MLPerf, such as `resnet`."""
        if logged := self.log.value("submission_benchmark"):
            return str(logged)
        if self.set_folder and rulesets_with(self.set_folder.name):
            return self.set_folder.name
        name = self.config.benchmark if self.config else None
        if self.result:
            name = self.result.benchmark
        if name and name in builtin_folders():
            return find_benchmark(name).manifest.mlperf_name or name
        return str(name or "unknown")

    @cached_property
    def _submitted_system(self) -> str | None:
        """The system's name, if the log lies in a submission's results/SYSTEM/BENCHMARK."""
        if self.is_folder:
            return None
        match self.path.parent.parts:
            # MLPerf HPC has one folder more.
            case (*_, "results", system, "strong" | "weak", _) | (*_, "results", system, _):
                return system
        return None

    @cached_property
    def set_folder(self) -> Path | None:
        """The folder that holds the log's set, if the log is filed as in a submission."""
        folder = self.path.parent
        is_result = self.path.name.startswith(_RESULT_PREFIX) and not self.is_folder
        is_filed = self._submitted_system or rulesets_with(folder.name)
        return folder if is_result and is_filed else None

    @property
    def is_weak_scaling(self) -> bool:
        """Whether the log is one of MLPerf HPC's, under a folder `weak`."""
        # A set's pruned logs lie one folder further down than the others.
        return is_hpc(self.log.ruleset) and "weak" in self.path.parts[-4:-1]

    @property
    def system_name(self) -> str:
        if self._submitted_system:
            return self._submitted_system
        if self.config:
            shape = f"{self.config.nodes}x{self.config.devices}"
            return f"{self.config.platform_name} ({shape})"
        return str(self.log.value("submission_platform") or "unknown")

    @cached_property
    def traits(self) -> Traits:
        if self.config is None:
            traits = logged_traits(self.log)
        elif self.result is None:
            traits = run_traits(self.config, self.system, fingerprint=None, model=None)
        else:
            fingerprint = (self.result.data or {}).get("fingerprint")
            traits = run_traits(self.config, self.system, fingerprint, self.result.model)
        names = {"system": self.system_name, "organisation": self.log.value("submission_org")}
        named = {key: str(value) for key, value in names.items() if value}
        return Traits(
            {**traits.work, "ruleset": self.log.ruleset}, traits.settings, named | traits.system
        )

    @cached_property
    def departures(self) -> list[Departure]:
        """Why the run is not in the closed division, apart from how it ended."""
        known = list(self.result.departures if self.result else self.log.departures)
        is_noted = any(departure.code == DepartureCode.RESUMED for departure in known)
        if self.result and self.result.resumed and not is_noted:
            known.append(RESUMED)
        kept = (departure for departure in known if departure.code != DepartureCode.UNSUCCESSFUL)
        return list(dict.fromkeys(kept))

    def has_departure(self, code: DepartureCode) -> bool:
        return any(departure.code == code for departure in self.departures)

    @property
    def span_ms(self) -> tuple[float, float] | None:
        """The times of the log's first and last event."""
        times = [event.time_ms for event in self.log.events]
        return (min(times), max(times)) if times else None

    @cached_property
    def flaw(self) -> str:
        """The reason why the run has no time that counts, or an empty string."""
        starts, stops = self.log.all("run_start"), self.log.all("run_stop")
        if len({event.time_ms for event in starts}) > 1:
            return f"several runs in one file (lines {abridge(event.line for event in starts)})"
        if self.result and self.result.status != "success":
            return self.result.status
        if not starts or not stops:
            return "unfinished"
        if stops[-1].metadata.get("status") != "success":
            return "aborted"
        return "" if stops[-1].time_ms > starts[0].time_ms else "stops before it starts"

    @property
    def was_resized(self) -> bool:
        return self.result is not None and self.result.was_resized

    @property
    def minutes(self) -> float | None:
        """The time to train, or `None` if the run has a flaw."""
        if self.flaw:
            return None
        # A resumed run's log spans its wait in the queue; its result sums the time it ran.
        if self.result and self.result.resumed:
            return self.result.wall_s / 60
        return (self.log.all("run_stop")[-1].time_ms - self.log.all("run_start")[0].time_ms) / 60e3

    @cached_property
    def objections(self) -> list[str]:
        """The compliance checker's objections, without those that no honest run can avoid."""
        return [
            objection
            for objection in self.all_objections
            if not mlperf_checkers.is_unmeetable(objection, self.log)
        ]

    @cached_property
    def all_objections(self) -> list[str]:
        """The log's unreadable lines, and all that the compliance checker objects to."""
        found = [f"line {number} cannot be read" for number in self.log.unreadable_lines]
        if mlperf_checkers.required_runs(self.benchmark, self.log.ruleset) and self.log.events:
            found += mlperf_checkers.compliance_objections(self.log)
        return found


def find_runs(
    paths: Iterable[Path], ruleset: str | None = None, may_be_empty: Container[Path] = ()
) -> list[Run]:
    """Read the runs under `paths`, which may be run folders, logs or folders of either.

    `ruleset` takes the place of the one that each run recorded. A path without runs is refused,
    unless it is among `may_be_empty`.
    """
    ruleset = ruleset and find_ruleset(ruleset)
    runs: dict[Path, Run] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Name run folders or mllog files.")
        found = list(_runs_in(path.resolve(), 0, ruleset))
        if not found and path not in may_be_empty:
            raise InputError(
                f"{path} holds no run: no run folder, and no file with :::MLLOG lines."
            )
        runs.update((run.path.resolve(), run) for run in found)
    return _without_packaged_copies(list(runs.values()))


def _without_packaged_copies(runs: list[Run]) -> list[Run]:
    """Leave out a package's set if its run folders, or another package of them, were found too."""

    def identity(run: Run) -> object:
        return run.span_ms, str(run.log.value("seed"))

    seen = {identity(run) for run in runs if run.is_folder}
    sets: dict[Path, list[Run]] = {}
    for run in runs:
        if run.set_folder and run.log.events:
            sets.setdefault(run.set_folder, []).append(run)
    copies = set()
    for folder, logs in sets.items():
        if all(identity(run) in seen for run in logs):
            copies.add(folder)
        seen |= {identity(run) for run in logs if run.log.value(TRAITS_KEY)}
    return [run for run in runs if run.set_folder not in copies]


def _runs_in(path: Path, depth: int, ruleset: str | None) -> Iterator[Run]:
    if path.name in ("mllog.txt", "result.json") and _is_run_folder(path.parent):
        path = path.parent
    if _is_run_folder(path):
        yield _read_run_folder(RunFolder(path), ruleset)
    elif path.is_dir():
        for entry in visible_entries(path) if depth < _MAX_DEPTH else []:
            if entry.is_dir() or (entry.is_file() and entry.name.lower().endswith(_LOG_SUFFIXES)):
                # A linked log belongs to the set among which the link lies.
                is_result = entry.is_file() and entry.name.startswith(_RESULT_PREFIX)
                inner = Path(entry) if is_result else Path(entry).resolve()
                yield from _runs_in(inner, depth + 1, ruleset)
    else:
        log = read_log(path, ruleset)
        # A result file that a crash left empty is a failed run, not one to overlook.
        is_filed_result = depth > 0 and path.name.startswith(_RESULT_PREFIX)
        if log.events or log.unreadable_lines or is_filed_result:
            yield Run(path, log)


def _is_run_folder(path: Path) -> bool:
    if not path.is_dir():
        return False
    folder = RunFolder(path)
    has_files = folder.config.exists() and (folder.mllog.exists() or folder.system.exists())
    return has_files or (path.name.startswith("run_") and folder.checkpoints.is_dir())


def _read_run_folder(folder: RunFolder, ruleset: str | None) -> Run:
    config = read_config(folder.path) if folder.config.exists() else None
    system = read_system(folder.path)
    result = read_result(folder.path) if folder.result.exists() else None
    ruleset = ruleset or (config.ruleset if config else DEFAULT_RULESET)
    if ruleset not in scored_rulesets():
        raise InputError(
            f"{folder.config} names the ruleset {ruleset}, which is unknown here. "
            "Upgrade mlperf-logging."
        )
    log = read_log(folder.mllog, ruleset) if folder.mllog.exists() else Log(folder.mllog, ruleset)
    return Run(folder.path, log, config, system, result)


def group_runs(runs: Sequence[Run], pool: bool = False) -> list[list[Run]]:
    """Sort runs into the sets that may be averaged. With `pool`, hosts and dates may differ.

    A run that died early joins its neighbours. The logs in one folder of a submission are one
    set, as they are to the official summarizer.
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
    """Return a sort key that puts whole logs first, since the first run speaks for its set."""
    return not run.log.events, not run.log.all("submission_benchmark"), _natural(run)


def disagreements(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Return the values of each trait that the runs state differently."""
    stated: dict[str, dict[str, None]] = {}
    for run in runs:
        for key, value in run.traits.merged.items():
            stated.setdefault(key, {})[value] = None
    return {key: list(values) for key, values in stated.items() if len(values) > 1}


def what_differs(groups: Sequence[list[Run]], pool: bool = False) -> list[dict[str, str]]:
    """Return, for each set, the traits that tell it from the other sets of its benchmark."""
    firsts = [group[0] for group in groups]
    apart = []
    for first in firsts:
        traits = first.traits.compared(pool)
        peers = [run.traits.compared(pool) for run in firsts if run.benchmark == first.benchmark]
        # The system's name is a set's heading already.
        values = {key: traits.get(key, "none") for key in differences(peers) if key != "system"}
        if peers.count(traits) > 1 and (span := first.span_ms):
            values["date"] = f"{datetime.fromtimestamp(span[0] / 1000):%Y-%m-%d}"
        apart.append(values)
    return apart


def _is_described(run: Run) -> bool:
    """Return whether the run got far enough to record all its traits."""
    if run.is_folder:
        return bool(run.config and run.result and run.result.data)
    is_whole = run.log.all("run_stop") and not run.log.unreadable_lines
    return bool(is_whole and run.log.value("submission_benchmark"))


def _by_date(runs: list[Run]) -> list[list[Run]]:
    """Split like runs at long pauses. Other people's logs stay as they were grouped."""
    if not (runs[0].is_folder or runs[0].log.value(TRAITS_KEY)):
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
    """Return whether a run that ended early agrees with `other` in all that it recorded."""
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
    """Return a sort key under which `run_2` comes before `run_10`."""
    return [
        part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(run.path))
    ]
