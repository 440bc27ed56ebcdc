"""What the reference's convergence points say about a plan: its length, and its chances."""

from typing import NamedTuple

from trainmark.plan.convergence import epochs_to_converge, nearest_batch, reference_steps
from trainmark.plan.plan import Plan


class ReferenceMean(NamedTuple):
    """When the reference converged on average, in the steps of one plan."""

    steps: int
    #: Of the convergence point nearest to the plan.
    global_batch_size: int
    #: The plan's last evaluation that counts, or 0 if there is none.
    last_counted_step: int

    @property
    def is_out_of_reach(self) -> bool:
        return self.last_counted_step < self.steps


def reference_mean(plan: Plan, train_samples: int) -> ReferenceMean | None:
    """None where the rules do not say when this recipe reaches its target."""
    recipe, official = plan.recipe, plan.benchmark.recipe(quick=False)
    is_official_goal = recipe.targets == official.targets and recipe.model == official.model
    manifest = plan.benchmark.manifest
    if plan.options.quick or not is_official_goal:
        return None
    if (steps := reference_steps(manifest, recipe, train_samples)) is None:
        return None
    nearest = nearest_batch(epochs_to_converge(manifest), recipe.global_batch_size)
    schedule = recipe.schedule(train_samples)
    # A run also evaluates at its last step, but the rules count only the scheduled evaluations.
    last_step = plan.schedule(train_samples).max_steps
    counted = [step for step in schedule.evaluation_steps if step <= last_step]
    return ReferenceMean(steps, nearest, max(counted, default=0))


def convergence_warnings(plan: Plan) -> list[str]:
    mean = reference_mean(plan, plan.recipe.train_samples)
    if mean is None:
        return []
    warnings, batch = [], plan.recipe.global_batch_size
    least = plan.benchmark.recipe(quick=False).get_least_converged_batch()
    if least and batch < least:
        warnings.append(
            f"Warning: no run is known to have converged at a global batch of {batch:,}. The least "
            f"known is {least:,}, which gradient accumulation gives in the same memory."
        )
    if mean.is_out_of_reach:
        last = mean.last_counted_step
        ending = (
            f"the last evaluation that counts is at step {last:,}"
            if last
            else "the run ends before the first evaluation that counts"
        )
        warnings.append(
            f"Warning: {ending}, but the reference's mean to converge is at step {mean.steps:,}. "
            "The run will probably miss its target. Train for longer."
        )
    return warnings
