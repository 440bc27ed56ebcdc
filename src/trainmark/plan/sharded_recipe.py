"""Going away in a moment: ask `plan.layout`."""

from trainmark.plan.layout import STATE_BYTES
from trainmark.plan.recipe import ShardedRecipe

__all__ = ["STATE_BYTES", "ShardedRecipe"]
