"""How much disk a plan's checkpoints and weights take."""

from trainmark.config.plan import Plan
from trainmark.config.recipe import Footprint

# The last good one stays until the next is whole.
_CHECKPOINTS_AT_ONCE = 2


def needed_bytes(plan: Plan, footprint: Footprint, runs: int) -> int:
    """The most that `runs` runs hold at once: the last one's checkpoints, the others' weights."""
    if not (plan.recipe.engine.checkpoint_minutes or plan.options.checkpoint_every):
        return 0
    return _CHECKPOINTS_AT_ONCE * footprint.checkpoint_bytes + (runs - 1) * footprint.weights_bytes
