"""Opens the files that trainmark stores, whichever release wrote them.

This is the one place that refuses a newer release's file, and that applies `upgrades.py` to an
older one's. A record that is defined elsewhere is read with `read_record` or `read_table`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, read_json, read_json_masked
from trainmark.plan.frozen import Record
from trainmark.plan.plan import Plan
from trainmark.records.mllog import DEPARTURE_CODES_KEY, DEPARTURES_KEY, Log, parse_log
from trainmark.records.result import Result
from trainmark.records.run_config import RunConfig
from trainmark.records.run_folder import RunFolder
from trainmark.records.system import System
from trainmark.records.upgrades import upgrade_config, upgrade_departures, upgrade_result

#: The newest `format_version` that this release reads. All its files have had the same one.
NEWEST_FORMAT = 1
_LIMIT_BYTES = 16 * MEBIBYTE
RecordT = TypeVar("RecordT", bound=Record)
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


def refuse_newer(values: object, origin: object) -> None:
    """Raise `InputError` if `values`, read from `origin`, have a newer `format_version`."""
    version = values.get("format_version") if isinstance(values, dict) else None
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise InputError(f"{origin} was written by a newer trainmark. Upgrade to read it.")


def read_table(path: Path, limit_bytes: int = _LIMIT_BYTES, mask: bool = True) -> dict[str, Any]:
    """Return the JSON object in a stored file.

    Release 0.1.0 stored addresses with their passwords, which `mask` hides. Turn it off for
    values that are used rather than shown, such as the names of files.
    """
    values = read_json_masked(path, limit_bytes) if mask else read_json(path, limit_bytes)
    if not isinstance(values, dict):
        raise InputError(f"{path} is damaged: it holds no table of keys and values. Restore it.")
    refuse_newer(values, path)
    return values


def read_record(
    record_class: type[RecordT],
    path: Path,
    limit_bytes: int = _LIMIT_BYTES,
    mask: bool = True,
    upgrade: Upgrade | None = None,
) -> RecordT:
    """Return a stored file as a validated record. `upgrade` is one of those in `upgrades.py`."""
    values = read_table(path, limit_bytes, mask)
    return record_class.parse(upgrade(values) if upgrade else values, path)


def read_result(path: str | Path) -> Result:
    """Read a run folder, or its `result.json`."""
    file = RunFolder(Path(path)).result if Path(path).is_dir() else Path(path)
    if not file.exists():
        raise InputError(f"{file} does not exist. Name the folder of a run that has ended.")
    return read_record(Result, file, upgrade=upgrade_result)


def read_system(run_folder: Path) -> System | None:
    """Read a run's `system.json`, which a run that died in its set-up lacks."""
    path = RunFolder(run_folder).system
    return read_record(System, path) if path.exists() else None


def read_config(run_folder: Path) -> RunConfig:
    """Read a run's `config.json` without importing its benchmark."""
    return RunConfig.parse(_config_values(run_folder, mask=True), RunFolder(run_folder).config)


def read_plan(run_folder: Path) -> Plan:
    """Read a run's `config.json` as a plan that can be run. This imports its benchmark."""
    values = _config_values(run_folder, mask=False)
    return Plan.from_description(values, RunFolder(run_folder).config)


def _config_values(run_folder: Path, mask: bool) -> dict[str, Any]:
    path = RunFolder(run_folder).config
    if not path.is_file():
        raise InputError(f"{run_folder} has no config.json. Name a run folder, such as out/run_0.")
    values = read_table(path, mask=mask)
    if not values.keys() >= {"format_version", "nodes", "devices", "platform", "options", "recipe"}:
        raise InputError(f"{path} is not the config of a run. Restore it, or name a run folder.")
    return upgrade_config(values)


def read_log(path: Path, ruleset: str | None = None) -> Log:
    """Read an MLPerf log. `ruleset` takes the place of the one that the log names."""
    log = parse_log(path, ruleset)
    log.departures = upgrade_departures(log.value(DEPARTURE_CODES_KEY), log.value(DEPARTURES_KEY))
    return log
