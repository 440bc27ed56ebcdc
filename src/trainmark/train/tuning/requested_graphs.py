"""CUDA graphs for a run that asks for them with `engine.cuda_graphs`, whatever the race found."""

from typing import Any

from torch import nn

from trainmark.kernels.choice import KernelChoice, KernelDispatcher, rejection
from trainmark.train.tensor_shards import keeping_weights
from trainmark.train.tuning.race import CUDA_GRAPHS
from trainmark.train.tuning.whole_step import Implementation, WholeStep
from trainmark.train.workload import Workload

_GRAPHED_ON = ("cuda",)


def with_cuda_graphs(
    workload: Workload[Any, Any], model: nn.Module, tuned: nn.Module, kernels: KernelDispatcher
) -> nn.Module:
    """Return a module that replays `tuned`. Where that cannot be, say why and return `tuned`."""
    reason = _why_not_capturable(workload)
    if not reason:
        put_weights_back = keeping_weights(model)
        step = WholeStep(workload, model, kernels.context)
        ordinary = Implementation(tuned, dict(kernels.selection))
        reason = _why_replay_fails(workload, step, ordinary)
        if not reason:
            tuned = step.graphed(ordinary).module
        put_weights_back()
        step.release_memory()
    if reason:
        workload.note(f"Warning: training without CUDA graphs, as {reason}.")
        kernels.record(KernelChoice(CUDA_GRAPHS, "plain", reason))
    else:
        kernels.record(KernelChoice(CUDA_GRAPHS, "tuned", "it was asked for"))
    return tuned


def _why_not_capturable(workload: Workload[Any, Any]) -> str:
    plan = workload.plan
    if workload.device.type not in _GRAPHED_ON:
        return "they need a GPU"
    if not workload.auto_tuning.cuda_graphs:
        return "this benchmark's model cannot be captured"
    if plan.layout.is_sharded or plan.recipe.engine.data_parallel:
        return "they do not go with a sharded model or engine.data_parallel"
    return ""


def _why_replay_fails(
    workload: Workload[Any, Any], step: WholeStep, ordinary: Implementation
) -> str:
    """Compare a replay with an ordinary step. All ranks return the same reason, or none."""
    # The first step that is examined becomes the reference for the second.
    checks = [
        step.examine("ordinary step", lambda: ordinary),
        step.examine("step in CUDA graphs", lambda: step.graphed(ordinary)),
    ]
    refusals = [rejection(CUDA_GRAPHS, check) for check in checks]
    reason = next((refusal.why for refusal in refusals if refusal), "")
    return next(filter(None, workload.ranks.gather(reason)), "")
