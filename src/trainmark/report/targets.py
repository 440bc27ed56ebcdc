"""Tells whether a run was held to an easier target than its MLPerf benchmark sets."""

import re
from functools import cache

from trainmark.plan.benchmarks import Benchmark, builtin_folders, find_benchmark
from trainmark.plan.departures import DepartureCode
from trainmark.report.runs import Run
from trainmark.source import shipped_files

#: One entry of a table of targets, as `format_value` words it.
_TARGET = re.compile(r"(\w+) (-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def lowered_targets(run: Run) -> dict[str, float]:
    """Return the benchmark's targets if meeting the run's would not meet them, and else none.

    A run's folder and its log both have its targets among their traits.
    """
    targets = _TARGET.findall(run.traits.work.get("targets", ""))
    benchmark = _mlperf_benchmarks().get(run.benchmark)
    if not (targets and benchmark):
        return {}
    is_quick = (
        run.config.options.quick if run.config else run.has_departure(DepartureCode.QUICK_RECIPE)
    )
    recipe = benchmark.recipe(is_quick)
    reached = {metric: float(value) for metric, value in targets}
    if not reached.keys() >= recipe.targets.keys():
        return recipe.targets
    return {} if recipe.meets_targets(reached, benchmark.manifest.better) else recipe.targets


@cache
def _mlperf_benchmarks() -> dict[str, Benchmark]:
    """By the name that logs give them. A site's copy under the same name sets no target."""
    listed = shipped_files()
    names = [name for name in builtin_folders() if f"benchmarks/{name}/benchmark.toml" in listed]
    benchmarks = [find_benchmark(name) for name in names]
    return {
        benchmark.manifest.mlperf_name: benchmark
        for benchmark in benchmarks
        if benchmark.manifest.mlperf_name
    }
