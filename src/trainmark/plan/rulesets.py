"""Lists the rounds of the MLPerf Training and HPC rules that mlperf-logging can check."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import resources

from mlperf_logging.benchmark_meta import get_allowed_benchmarks

from trainmark.errors import InputError

#: The ruleset of a manifest or a run folder that names none.
DEFAULT_RULESET = "3.1.0"
_HPC = "hpc_"


def known_rulesets() -> tuple[str, ...]:
    """Return the rulesets of MLPerf Training, from the oldest to the newest."""
    return _versions("training")


def scored_rulesets() -> tuple[str, ...]:
    """Return those of Training and of HPC, such as `hpc_3.0.0`, whose logs are only read."""
    return (*known_rulesets(), *(_HPC + version for version in _versions("hpc")))


@cache
def _versions(usage: str) -> tuple[str, ...]:
    folders = (resources.files("mlperf_logging") / "compliance_checker").iterdir()
    matches = (re.fullmatch(rf"{usage}_([\d.]+)", folder.name) for folder in folders)
    return tuple(sorted((match[1] for match in matches if match), key=round_of))


def is_hpc(ruleset: str) -> bool:
    return ruleset.startswith(_HPC)


def usage_and_version(ruleset: str) -> tuple[str, str]:
    """Return the two arguments by which mlperf-logging knows a ruleset."""
    return "hpc" if is_hpc(ruleset) else "training", ruleset.removeprefix(_HPC)


def benchmarks_of(ruleset: str) -> list[str]:
    return list(get_allowed_benchmarks(*usage_and_version(ruleset)))


def round_of(ruleset: str) -> tuple[int, ...]:
    """Return a ruleset's round as numbers that sort, such as (5, 1)."""
    return tuple(map(int, ruleset.removeprefix(_HPC).split(".")[:2]))


def find_ruleset(name: str) -> str:
    """Return the ruleset that `--ruleset` names, which may be spelled as a round, like v5.1."""
    number = name.strip().lower().removeprefix("training_").removeprefix("v")
    number = re.sub(r"^hpc[_ -]?v?", _HPC, number)
    for ruleset in (number, f"{number}.0"):
        if ruleset in scored_rulesets():
            return ruleset
    raise InputError(
        f"--ruleset {name} is unknown to mlperf-logging. "
        f"Choose from: {', '.join(scored_rulesets())}."
    )


def rulesets_with(benchmark: object) -> list[str]:
    """Return the rulesets that have a benchmark, which goes by MLPerf's name."""
    return [ruleset for ruleset in scored_rulesets() if benchmark in benchmarks_of(ruleset)]


def usual_ruleset(benchmark: object) -> str:
    """Return the ruleset to assume for a log that names none."""
    holding = rulesets_with(benchmark)
    return holding[-1] if holding and DEFAULT_RULESET not in holding else DEFAULT_RULESET


def describe_ruleset(ruleset: str) -> str:
    return f"the MLPerf {ruleset.replace(_HPC, 'HPC ').removesuffix('.0')} rules"


def is_round_over(ruleset: str) -> bool:
    """Return whether a later round of MLPerf Training has replaced this one.

    mlperf-logging holds no dates, so its newest round counts as open.
    """
    return ruleset in known_rulesets()[:-1]


def describe_closed_round(ruleset: str, benchmarks: Iterable[str]) -> str:
    """Say that a round is over, and which of these benchmarks the newest round has."""
    newest = known_rulesets()[-1]
    sentences = [
        f"MLPerf Training {ruleset.removesuffix('.0')} is over, so this package cannot be "
        f"submitted. The newest round that mlperf-logging knows is {newest.removesuffix('.0')}."
    ]
    for benchmark in benchmarks:
        if benchmark in benchmarks_of(newest):
            sentences.append(f"To enter it with {benchmark}, run with --ruleset {newest}.")
        else:
            sentences.append(f"It no longer has {benchmark}.")
    return " ".join(sentences)
