"""Checks what the user asked for, before anything runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from trainmark.accept.checks.promises import Expectations, read_expectations
from trainmark.accept.evidence import ALL_REDUCE, SURVEY
from trainmark.accept.jobs import Request
from trainmark.accept.verdict import PEER_LEVELS, Terms
from trainmark.errors import InputError
from trainmark.measure.weak_scaling import is_cpu, plan_for
from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark
from trainmark.plan.detection import usable_cores
from trainmark.plan.options import Options
from trainmark.plan.platforms import find_platform
from trainmark.records.acceptance import Acceptance, Level, read_acceptance
from trainmark.records.likeness import work_among


def read_request(
    options: Options,
    names: Sequence[str] | None,
    each: Sequence[Level] | None,
    soak_s: float,
    expect: Path | None,
    baseline: Path | None,
    is_alone: bool,
) -> tuple[Request, Terms]:
    chosen = [find_benchmark(name) for name in names or ()]
    known = {*builtin_folders(), *(own.name for own in chosen)}
    expected = read_expectations(expect, known) if expect else Expectations()
    earlier = read_acceptance(baseline) if baseline else None
    benchmarks = {own.name: own for own in chosen or _default_benchmarks(expected, earlier)}
    for name in expected.promised.keys() - {*benchmarks, ALL_REDUCE}:
        raise InputError(f"{expect}: [{name}] would not be measured. Add it to --benchmarks.")
    for name in benchmarks.keys() & {SURVEY, ALL_REDUCE}:
        raise InputError(f"accept has its own use for the name {name}. Rename that folder.")

    for benchmark in benchmarks.values():
        # What this node's hardware lacks is a finding about it, and no reason to refuse.
        plan_for(
            benchmark.locator, options.replace(platform=options.platform or "CPU", precision=None)
        )
    heaviest = max(benchmarks.values(), key=lambda own: own.manifest.memory.fixed_gb)
    if is_alone and not options.devices and is_cpu(heaviest.locator, options):
        # One share of the cores would have no peer.
        options = options.replace(devices=min(2, usable_cores()))
    request = Request(
        options=options.replace(out=options.out.absolute()),
        benchmarks={name: own.locator for name, own in benchmarks.items()},
        heaviest=heaviest.name,
        each=tuple(each or PEER_LEVELS),
        soak_s=soak_s,
    )
    terms = Terms(
        expected=expected,
        baseline=earlier,
        quick=options.quick,
        changed_keys=_changed_keys(options, benchmarks.values()),
        named_benchmarks=tuple(benchmark.name for benchmark in chosen),
        wants_pairs="pair" in (each or ()),
    )
    return request, terms


def _default_benchmarks(expected: Expectations, baseline: Acceptance | None) -> list[Benchmark]:
    """Those of MLPerf, and any other that a promise or the baseline has."""
    earlier = baseline.figures if baseline else ()
    wanted = {*expected.promised, *(figure.benchmark for figure in earlier)}
    builtin = map(find_benchmark, builtin_folders())
    return [found for found in builtin if found.manifest.mlperf_name or found.name in wanted]


def _changed_keys(options: Options, benchmarks: Iterable[Benchmark]) -> tuple[str, ...]:
    """By `--set`, or by a platform's file where it changes the work."""
    keys = list(options.settings)
    if options.platform:
        for benchmark in benchmarks:
            _, config = find_platform(options.platform, benchmark)
            keys += work_among(benchmark.name, config.recipe)
    return tuple(dict.fromkeys(keys))
