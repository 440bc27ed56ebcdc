"""How many steps a recipe is expected to need, by the reference's convergence points."""

from typing import NamedTuple

from trainmark.plan.plan import Plan
from trainmark.plan.prospects import reference_mean


class Forecast(NamedTuple):
    steps: int
    #: In words.
    basis: str


def steps_to_converge(plan: Plan, train_samples: int) -> Forecast:
    """The whole schedule, unless the rules say when this recipe reaches its target."""
    max_steps, mean = plan.schedule(train_samples).max_steps, reference_mean(plan, train_samples)
    if mean is None:
        return Forecast(max_steps, "the whole schedule; a run that meets its target stops sooner")
    if mean.is_out_of_reach:
        return Forecast(max_steps, "the whole schedule, which ends before the reference converged")
    basis = f"the reference's mean to converge at a global batch of {mean.global_batch_size:,}"
    return Forecast(mean.steps, basis)
