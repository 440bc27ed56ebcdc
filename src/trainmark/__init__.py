"""Time to train to a fixed quality.

The names in `__all__` are the public API; every submodule is internal. See docs/api.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainmark.api import run
    from trainmark.data.extent import Extent
    from trainmark.errors import InputError, RunError
    from trainmark.plan.recipe import Recipe, Schedule
    from trainmark.records.result import Result, read_result
    from trainmark.train.workload import DataSummary, Evaluation, Workload

__version__ = "0.2.0"
__all__ = [
    "DataSummary",
    "Evaluation",
    "Extent",
    "InputError",
    "Recipe",
    "Result",
    "RunError",
    "Schedule",
    "Workload",
    "read_result",
    "run",
]

# Searched in order, so that only the workload's names import torch.
_MODULES = ("errors", "plan.recipe", "records.result", "api", "train.workload")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if found := getattr(importlib.import_module(f"trainmark.{module}"), name, None):
                return found
    raise AttributeError(f"module 'trainmark' has no attribute {name!r}")
