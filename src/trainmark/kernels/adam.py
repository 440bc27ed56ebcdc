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
    rate: float
    decay: float
    beta_1: float
    beta_2: float
    epsilon: float


def adam_step(tensors: Tensors, found_inf: torch.Tensor | None, settings: AdamSettings) -> None:
    """Changes nothing if `found_inf` is set."""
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
        lr=settings.rate,
        weight_decay=settings.decay,
        eps=settings.epsilon,
        maximize=False,
    )


def _lamb_step(tensors: Tensors, found_inf: torch.Tensor | None, settings: AdamSettings) -> None:
    weights = tensors[0]
    # An Adam step of rate 1 from -decay * w ends at -u.
    moves = list(torch._foreach_mul(weights, -settings.decay))
    adam_step([moves, *tensors[1:]], found_inf, settings._replace(rate=1.0, decay=0.0))
    weight_norms, move_norms = (torch.stack(torch._foreach_norm(own)) for own in (weights, moves))
    ratios = torch.where((weight_norms > 0) & (move_norms > 0), weight_norms / move_norms, 1.0)
    rates = ratios * settings.rate
    if found_inf is not None:
        rates = rates * (found_inf == 0)
    torch._foreach_mul_(moves, rates.unbind())
    torch._foreach_add_(weights, moves)


def _changes(
    form: Callable[..., None],
    tensors: Tensors,
    found_inf: torch.Tensor | None,
    settings: AdamSettings,
) -> Tensors:
    """Two large steps for one weight of each shape: small ones would drown in its rounding."""
    by_shape = {row[0].shape: row for row in zip(*tensors, strict=True)}
    own = [list(column) for column in zip(*by_shape.values(), strict=True)]
    before = [weight.clone() for weight in own[0]]
    for _ in range(2):
        form(own, found_inf, settings._replace(rate=0.1))
        torch._foreach_add_(own[1], 0.5)
    return [list(torch._foreach_sub(own[0], before)), *own[2:]]


lamb_step = Operator(
    "lamb",
    _lamb_step,
    "trainmark.kernels.fused.lamb:lamb_step",
    requirements.triton,
    call_in_check=_changes,
    tolerance=1e-3,
)
