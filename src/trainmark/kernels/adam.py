"""The steps of AdamW and LAMB, for many tensors at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.optim.adam import adam

from trainmark.kernels import requirements
from trainmark.kernels.operator import Operator

#: Weights, gradients, first moments, second moments, and counts of steps.
Tensors = list[list[torch.Tensor]]


class AdamSettings(NamedTuple):
    learning_rate: float
    weight_decay: float
    beta_1: float
    beta_2: float
    epsilon: float


def adam_step(tensors: Tensors, found_inf: torch.Tensor | None, settings: AdamSettings) -> None:
    """Take one step of AdamW in place, unless `found_inf` is set."""
    weights, gradients, means, mean_squares, steps = tensors
    adam(
        weights,
        gradients,
        means,
        mean_squares,
        [],
        steps,
        fused=True,
        found_inf=found_inf,
        decoupled_weight_decay=True,
        amsgrad=False,
        beta1=settings.beta_1,
        beta2=settings.beta_2,
        lr=settings.learning_rate,
        weight_decay=settings.weight_decay,
        eps=settings.epsilon,
        maximize=False,
    )


def _lamb_step(tensors: Tensors, found_inf: torch.Tensor | None, settings: AdamSettings) -> None:
    weights = tensors[0]
    # An Adam step of learning rate 1 from -weight_decay * w ends at LAMB's update, negated.
    moves = list(torch._foreach_mul(weights, -settings.weight_decay))
    adam_step(
        [moves, *tensors[1:]], found_inf, settings._replace(learning_rate=1.0, weight_decay=0.0)
    )
    weight_norms = torch.stack(torch._foreach_norm(weights))
    move_norms = torch.stack(torch._foreach_norm(moves))
    ratios = torch.where((weight_norms > 0) & (move_norms > 0), weight_norms / move_norms, 1.0)
    learning_rates = ratios * settings.learning_rate
    if found_inf is not None:
        learning_rates = learning_rates * (found_inf == 0)
    torch._foreach_mul_(moves, learning_rates.unbind())
    torch._foreach_add_(weights, moves)


def _changes_after_two_steps(
    step: Callable[..., None],
    tensors: Tensors,
    found_inf: torch.Tensor | None,
    settings: AdamSettings,
) -> Tensors:
    """Take two large steps on one weight of each shape. Small ones would drown in rounding."""
    by_shape = {row[0].shape: row for row in zip(*tensors, strict=True)}
    sample = [list(column) for column in zip(*by_shape.values(), strict=True)]
    before = [weight.clone() for weight in sample[0]]
    for _ in range(2):
        step(sample, found_inf, settings._replace(learning_rate=0.1))
        torch._foreach_add_(sample[1], 0.5)
    return [list(torch._foreach_sub(sample[0], before)), *sample[2:]]


lamb_step = Operator(
    "lamb",
    _lamb_step,
    "trainmark.kernels.fused.lamb:lamb_step",
    requirements.triton,
    call_in_check=_changes_after_two_steps,
    tolerance=1e-3,
)
