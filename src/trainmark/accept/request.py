"""Checks what the user asked for, before anything runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from trainmark.accept.checks.promises import read_expectations
from trainmark.accept.evidence import ALL_REDUCE, PEER_LEVELS, SURVEY, Expectations, Terms
from trainmark.errors import InputError
from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark
from trainmark.plan.detection import usable_cores
from trainmark.plan.frozen import Record
from trainmark.plan.options import Options
from trainmark.plan.platforms import find_platform
from trainmark.plan.weak_scaling import is_cpu, plan_for
from trainmark.records.acceptance import Acceptance, Level
from trainmark.records.likeness import work_among
from trainmark.records.reader import read_acceptance


class Request(Record):
    """What is to be measured. Every node gets it, unlike the `Terms`."""

    options: Options
    #: Each benchmark's locator, by its name.
    benchmarks: dict[str, str]
    #: The benchmark with the most gradients to all-reduce. Pairs and the burn-in run it.
    heaviest: str
    #: The levels at which peers are compared.
    each: tuple[Level, ...]
    soak_s: float = 0


def read_request(
    options: Options,
    names: Sequence[str] | None = None,
    each: Sequence[Level] | None = None,
    soak_s: float = 0,
    expect: Path | None = None,
    baseline: Path | None = None,
    is_one_node: bool = False,
) -> tuple[Request, Terms]:
    """Turn the command's options into what to measure, and what to hold the results to."""
    named = [find_benchmark(name) for name in names or ()]
    known = {*builtin_folders(), *(benchmark.name for benchmark in named)}
    expected = read_expectations(expect, known) if expect else Expectations()
    earlier = read_acceptance(baseline) if baseline else None
    benchmarks = named or _default_benchmarks(expected, earlier)
    locators = {benchmark.name: benchmark.locator for benchmark in benchmarks}
    for name in expected.promised:
        if name in known and name not in locators:
            raise InputError(f"{expect}: [{name}] would not be measured. Add it to --benchmarks.")
    for name in (SURVEY, ALL_REDUCE):
        if name in locators:
            raise InputError(f"accept reserves the name {name}. Rename that folder.")
    # What this node's hardware lacks is a finding about it, and no reason to refuse.
    on_any_hardware = options.replace(platform=options.platform or "CPU", precision=None)
    for locator in locators.values():
        plan_for(locator, on_any_hardware)

    heaviest = max(benchmarks, key=lambda benchmark: benchmark.manifest.memory.fixed_gb)
    if is_one_node and not options.devices and is_cpu(heaviest.locator, options):
        # One share of the cores would have no peer.
        options = options.replace(devices=min(2, usable_cores()))
    request = Request(
        options=options.replace(out=options.out.absolute()),
        benchmarks=locators,
        heaviest=heaviest.name,
        each=tuple(each or PEER_LEVELS),
        soak_s=soak_s,
    )
    terms = Terms(
        expected=expected,
        baseline=earlier,
        quick=options.quick,
        changed_keys=_changed_keys(options, benchmarks),
        named_benchmarks=tuple(benchmark.name for benchmark in named),
        wants_pairs="pair" in (each or ()),
    )
    return request, terms


def _default_benchmarks(expected: Expectations, baseline: Acceptance | None) -> list[Benchmark]:
    """List the benchmarks of MLPerf, and any other that a promise or the baseline has."""
    wanted = set(expected.promised)
    if baseline:
        wanted.update(figure.benchmark for figure in baseline.figures)
    builtin = map(find_benchmark, builtin_folders())
    return [found for found in builtin if found.manifest.mlperf_name or found.name in wanted]


def _changed_keys(options: Options, benchmarks: Iterable[Benchmark]) -> tuple[str, ...]:
    """List the recipe keys given with `--set`, and those of a platform that change the work."""
    keys = list(options.settings)
    if options.platform:
        for benchmark in benchmarks:
            _, config = find_platform(options.platform, benchmark)
            keys += work_among(benchmark.name, config.recipe)
    return tuple(dict.fromkeys(keys))
