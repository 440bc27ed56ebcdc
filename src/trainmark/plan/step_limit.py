"""When a run that has missed its target is given up, although its schedule goes on."""

from trainmark.plan.benchmarks import Benchmark
from trainmark.plan.convergence import reference_steps
from trainmark.plan.options import Options
from trainmark.plan.recipe import Recipe

#: Of its mean. That leaves twice the steps that its slowest run took.
_TIMES_THE_REFERENCE = 3
LIMIT_IN_WORDS = f"about {_TIMES_THE_REFERENCE} times what MLPerf's reference needs"
#: Whoever sets one of these has said how long to train.
_LENGTH_KEYS = {"training_steps", "epochs"}


def step_limit(
    benchmark: Benchmark, recipe: Recipe, options: Options, train_samples: int
) -> int | None:
    """A step at which the schedule evaluates. None if the run may use its whole schedule."""
    if options.quick or options.max_steps or _LENGTH_KEYS & options.settings.keys():
        return None
    official = benchmark.recipe(quick=False)
    if not _is_within_reach(benchmark, recipe, official):
        return None
    # On a smaller data set, an epoch is so short that the reference's epochs would be too few.
    samples = max(train_samples, official.train_samples)
    needed = reference_steps(benchmark.manifest, recipe, samples)
    if needed is None:
        return None
    schedule = recipe.schedule(train_samples)
    late = (step for step in schedule.evaluation_steps if step >= _TIMES_THE_REFERENCE * needed)
    limit = next(late, schedule.max_steps)
    return limit if limit < schedule.max_steps else None


def _is_within_reach(benchmark: Benchmark, recipe: Recipe, official: Recipe) -> bool:
    """Whether the reference had met this recipe's targets. It says nothing of harder ones."""
    if not recipe.targets.keys() <= official.targets.keys():
        return False
    return Recipe.meets_targets(recipe, official.targets, benchmark.manifest.better)
