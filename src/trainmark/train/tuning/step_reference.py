"""What eager code gives for one step, and how far right code may stray from that.

Each implementation draws its own dropout and rounds in its own way, and an untrained, deep network
magnifies both. So eager code is run several times, with other seeds and with its weights nudged by
as much as rounding would, and its own scatter is the yardstick.
"""

import math
from collections.abc import Callable

import torch
from torch import nn

from trainmark.plan.frozen import Precision

_DRAWS, _TIMES_THE_SCATTER = 5, 3
_ROUNDING = {"fp32": 2**-20, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8, "fp8": 2**-6}
_LOSS_TOLERANCES = {"fp32": 2e-3, "tf32": 2e-2, "fp16": 2e-2, "bf16": 6e-2, "fp8": 6e-2}
#: Of each weight's gradient, beyond the scatter.
_GRADIENT_TOLERANCE = 0.2
# Of the median gradient's norm, since some gradients are nothing but rounding.
_GRADIENT_FLOOR = 0.05
# A few draws say little about a tensor of a few elements. So this share of the tensors may be
# beyond their limits, by this share of the whole gradient's norm in all.
_OUTLIERS = 0.05
_VECTOR_NOISE = 0.1


class StepReference:
    """Making one changes the model's weights, and later steps must run on the changed ones."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, step: Callable[[], float], precision: Precision) -> None:
        """`step` returns the loss, and leaves the gradients in the model."""
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        torch.manual_seed(0)
        # Norms start as 1 and 0, and biases as 0, which would hide code that ignores them.
        for vector in (weight for weight in self._weights if weight.ndim == 1):
            vector.add_(torch.randn_like(vector), alpha=_VECTOR_NOISE)
        self._mean = [torch.zeros_like(weight) for weight in self._weights]
        losses, norms = [], []
        for seed in range(1, _DRAWS + 1):
            torch.manual_seed(seed)
            for weight in self._weights:
                weight.addcmul_(weight, torch.randn_like(weight), value=_ROUNDING[precision])
            with torch.enable_grad():
                losses.append(step())
            norms.append(_norms(self._gradients()))
            torch._foreach_add_(self._mean, self._gradients(), alpha=1 / _DRAWS)
        by_draw = torch.stack(norms)
        if not (math.isfinite(sum(losses)) and by_draw.isfinite().all()):
            raise FloatingPointError("its loss or gradient is not finite")

        self._loss = sum(losses) / _DRAWS
        self._loss_allowed = _LOSS_TOLERANCES[precision] * abs(self._loss)
        self._loss_allowed += _TIMES_THE_SCATTER * (max(losses) - min(losses))
        self._norms = by_draw.mean(dim=0)
        variances = (by_draw.square().mean(dim=0) - _norms(self._mean).square()).clamp(min=0)
        deviations = (variances * _DRAWS / (_DRAWS - 1)).sqrt()
        tolerated = _GRADIENT_TOLERANCE * self._norms + _GRADIENT_FLOOR * self._norms.median()
        self._distances_allowed = tolerated + _TIMES_THE_SCATTER * deviations
        self._norms_allowed = tolerated + _TIMES_THE_SCATTER * by_draw.std(dim=0)

    @torch.no_grad()
    def error_of(self, loss: float) -> float:
        """Judge a step by its loss and the gradients that it left. Above 1 is wrong.

        Where rounding alone turns a gradient around, its norm is all that can be compared.
        """
        gradients = self._gradients()
        pairs = zip(gradients, self._mean, strict=True)
        distances = torch.stack([torch.dist(found, mean) for found, mean in pairs]).cpu().double()
        excesses = torch.maximum(
            distances - self._distances_allowed,
            (_norms(gradients) - self._norms).abs() - self._norms_allowed,
        )
        allowed = _OUTLIERS * self._norms.norm().item()
        errors = (
            (excesses > 0).sum().item() / max(2, _OUTLIERS * len(excesses)),
            excesses.clamp(min=0).norm().item() / max(allowed, 1e-30),
            abs(loss - self._loss) / max(self._loss_allowed, 1e-30),
        )
        return math.inf if math.isnan(sum(errors)) else max(errors)

    def _gradients(self) -> list[torch.Tensor]:
        return [
            torch.zeros_like(weight) if weight.grad is None else weight.grad
            for weight in self._weights
        ]


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tensors)).cpu().double()
