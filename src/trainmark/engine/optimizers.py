"""The MLPerf references' layer-wise optimizers, on multi-tensor kernels and without host syncs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.sgd import sgd

Groups = list[dict[str, Any]]


def split_by_decay(parameters: Iterable[nn.Parameter], weight_decay: float) -> Groups:
    """Biases and normalisation weights get neither decay nor a trust ratio."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay, "adapt": True},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "adapt": False},
    ]


class _LayerwiseOptimizer(Optimizer):
    # GradScaler then hands over `found_inf` as a tensor instead of reading it on the host.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        scale = getattr(self, "grad_scale", None)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                gradients = [weight.grad for weight in weights]
                if scale is not None:
                    torch._foreach_div_(gradients, scale)
                self._update(group, weights, gradients, getattr(self, "found_inf", None))

    def _update(
        self,
        group: dict[str, Any],
        weights: list[torch.Tensor],
        gradients: list[torch.Tensor],
        found_inf: torch.Tensor | None,
    ) -> None:
        raise NotImplementedError

    def _buffers(self, weights: list[torch.Tensor], name: str) -> list[Any]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class Lars(_LayerwiseOptimizer):
    """v = momentum * v + lr * ratio * (g + decay * w);  w = w - v.

    Unlike in `torch.optim.SGD`, the rate sits inside the momentum. With `trust=None` the ratio
    is 1, which is the reference's SGD. A step overwrites the gradients.
    """

    def __init__(
        self, groups: Groups, lr: float, momentum: float = 0.9, trust: float | None = 0.001
    ) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, "trust": trust})

    def _update(
        self,
        group: dict[str, Any],
        weights: list[torch.Tensor],
        gradients: list[torch.Tensor],
        found_inf: torch.Tensor | None,
    ) -> None:
        decay, rates = group["weight_decay"], group["lr"]
        if group["adapt"] and group["trust"]:
            weight_norms, gradient_norms = _norms(weights), _norms(gradients)
            ratios = group["trust"] * weight_norms / (gradient_norms + decay * weight_norms)
            ratios = torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1.0)
            rates = (ratios * group["lr"]).unbind()
        if decay:
            torch._foreach_add_(gradients, weights, alpha=decay)
        torch._foreach_mul_(gradients, rates)
        sgd(
            weights,
            gradients,
            self._buffers(weights, "velocity"),
            fused=True,
            found_inf=found_inf,
            weight_decay=0.0,
            momentum=group["momentum"],
            lr=1.0,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )
