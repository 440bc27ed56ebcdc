"""Time to train to a fixed quality.

The names in `__all__` are the public API; every submodule is internal. See docs/api.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainmark.api import run
    from trainmark.data.extent import Extent
    from trainmark.errors import InputError, RunError
    from trainmark.plan.layout import Layout
    from trainmark.plan.recipe import ActivationBytes, Recipe, Schedule, ShardedRecipe, ShardingSpec
    from trainmark.records.reader import read_result
    from trainmark.records.result import Result
    from trainmark.train.workload import DataSummary, Evaluation, Workload

__version__ = "0.2.0"
__all__ = [
    "ActivationBytes",
    "DataSummary",
    "Evaluation",
    "Extent",
    "InputError",
    "Layout",
    "Recipe",
    "Result",
    "RunError",
    "Schedule",
    "ShardedRecipe",
    "ShardingSpec",
    "Workload",
    "read_result",
    "run",
]

# Searched in order, so that only the workload's names import torch.
_MODULES = ("errors", "plan.recipe", "plan.layout", "records.reader", "api", "train.workload")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"trainmark.{module}"), name, None):
                return found
    raise AttributeError(f"module 'trainmark' has no attribute {name!r}")
