"""Finds runs under the paths that a user names: run folders, submission trees or bare logs."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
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
from trainmark.records.likeness import Traits, logged_traits, run_traits
from trainmark.records.mllog import TRAITS_KEY, Log
from trainmark.records.reader import read_config, read_log, read_result, read_system
from trainmark.records.result import Result
from trainmark.records.run_config import RunConfig
from trainmark.records.run_folder import RunFolder
from trainmark.records.system import System
from trainmark.report import official

_LOG_SUFFIXES = (".txt", ".log", ".out")
_MAX_DEPTH = 12
_RESULT_PREFIX = "result_"


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    log: Log
    #: These three exist for trainmark's own runs, and the result only once one has ended.
    config: RunConfig | None = None
    system: System | None = None
    result: Result | None = None

    @property
    def is_own(self) -> bool:
        return self.path.is_dir()

    @cached_property
    def benchmark(self) -> str:
        """As MLPerf names it."""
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
        """A submission keeps its logs in results/SYSTEM/BENCHMARK.

        MLPerf HPC has a folder `strong` or `weak` between the last two.
        """
        above = self.path.parts[:-2]
        if above[-1:] in (("strong",), ("weak",)) and above[-3:-2] == ("results",):
            above = above[:-1]
        return above[-1] if above[-2:-1] == ("results",) and not self.is_own else None

    @cached_property
    def set_folder(self) -> Path | None:
        """The folder of a log that is filed as in a submission."""
        folder = self.path.parent
        is_result = self.path.name.startswith(_RESULT_PREFIX) and not self.is_own
        is_filed = self._submitted_system or rulesets_with(folder.name)
        return folder if is_result and is_filed else None

    @property
    def is_weak_scaling(self) -> bool:
        """Its set's pruned logs lie one folder further down."""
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
        else:
            result, data = self.result, (self.result and self.result.data) or {}
            model = result.model if result else None
            traits = run_traits(self.config, self.system, data.get("fingerprint"), model)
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
        """From its first event to its last."""
        times = [event.time_ms for event in self.log.events]
        return (min(times), max(times)) if times else None

    @cached_property
    def flaw(self) -> str:
        """Why the run has no time that counts; empty if it has."""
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
    def minutes(self) -> float | None:
        if self.flaw:
            return None
        # A resumed run's log spans its wait in the queue; its result sums the time it ran.
        if self.result and self.result.resumed:
            return self.result.wall_s / 60
        return (self.log.all("run_stop")[-1].time_ms - self.log.all("run_start")[0].time_ms) / 60e3

    @cached_property
    def objections(self) -> list[str]:
        """Those that are the run's own fault."""
        return [own for own in self.all_objections if not official.is_unmeetable(own, self.log)]

    @cached_property
    def all_objections(self) -> list[str]:
        found = [f"line {number} cannot be read" for number in self.log.unreadable_lines]
        if official.required_runs(self.benchmark, self.log.ruleset) and self.log.events:
            found += official.compliance_objections(self.log)
        return found


def find_runs(
    paths: Iterable[Path], ruleset: str | None = None, may_be_empty: Container[Path] = ()
) -> list[Run]:
    """`ruleset` takes the place of each run's own."""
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

    seen = {identity(run) for run in runs if run.is_own}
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
        if log.events or log.unreadable_lines or (depth and path.name.startswith(_RESULT_PREFIX)):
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
