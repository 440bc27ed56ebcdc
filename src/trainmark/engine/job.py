"""Runs a task on all of a plan's ranks, starting them if no launcher has. Imports no torch."""

import importlib
from typing import Any

from trainmark.config.hardware import visible_gpus
from trainmark.config.launcher import Placement, launched_placement
from trainmark.config.plan import Plan
from trainmark.engine.spawn import spawn
from trainmark.errors import InputError


def execute(task: str, plan: Plan, **arguments: Any) -> Any:
    """`task` names a module of the engine with a `perform(plan, ranks, **arguments)`.

    Its arguments and its result must be JSON.
    """
    placement = launched_placement()
    if placement is None and plan.nodes > 1:
        raise InputError(
            f"--nodes {plan.nodes} needs a launcher that reaches the other nodes. "
            "Start trainmark with sbatch slurm/run.sub, srun or torchrun."
        )
    if placement is None and plan.devices > 1:
        if plan.platform.accelerator == "cuda" and (found := len(visible_gpus())) < plan.devices:
            fix = f"--devices {found}" if found else "--platform CPU"
            raise InputError(
                f"{plan.platform.name} needs {plan.devices} GPU(s), but the driver sees {found}. "
                f"Pass {fix}, or check CUDA_VISIBLE_DEVICES."
            )
        return spawn(task, plan, arguments)
    return perform(task, plan, placement or Placement(), arguments)


def perform(task: str, plan: Plan, placement: Placement, arguments: dict[str, Any]) -> Any:
    from trainmark.engine.ranks import join

    module = importlib.import_module(f"trainmark.engine.{task}")
    with join(plan, placement) as ranks:
        return module.perform(plan, ranks, **arguments)
