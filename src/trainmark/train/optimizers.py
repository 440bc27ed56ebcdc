"""The optimizers that benchmarks share, on multi-tensor kernels and without host syncs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.sgd import sgd

from trainmark.kernels.adam import AdamSettings, adam_step, lamb_step

Groups = list[dict[str, Any]]


def split_by_decay(parameters: Iterable[nn.Parameter], weight_decay: float) -> Groups:
    """Group the trained parameters into matrices, and vectors (biases and normalisation weights).

    Only the matrices get weight decay, and the trust ratio of LAMB or LARS (`adapt`).
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay, "adapt": True},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "adapt": False},
    ]


class GroupUpdate(NamedTuple):
    """A parameter group, and those of its weights that have a gradient in this step."""

    group: dict[str, Any]
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    #: Non-zero when fp16 overflowed and the step must change nothing.
    found_inf: torch.Tensor | None


class _FusedOptimizer(Optimizer, ABC):
    """An optimizer that updates a whole group at once, and skips an overflow on the device."""

    # GradScaler then hands over `found_inf` as a tensor instead of reading it on the host.
    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                gradients = [weight.grad for weight in weights]
                if scale is not None:
                    torch._foreach_div_(gradients, scale)
                self.update_group(GroupUpdate(group, weights, gradients, found_inf))

    @abstractmethod
    def update_group(self, update: GroupUpdate) -> None:
        """Update one group's weights from their unscaled gradients."""

    def _buffers(self, weights: list[torch.Tensor], name: str) -> list[Any]:
        """Return each weight's state of this name, which starts at zero."""
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


class Sgd(_FusedOptimizer):
    """SGD with momentum, by PyTorch's formula.

    `torch.optim.SGD(fused=True)` leaves its momentum uninitialised when the first step
    overflows, as it usually does in fp16. Here it starts at zero.
    """

    def __init__(self, groups: Groups, lr: float, momentum: float = 0.9, **defaults: Any) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, **defaults})

    def update_group(self, update: GroupUpdate) -> None:
        self.momentum_step(update, update.group["lr"], update.group["weight_decay"])

    def momentum_step(self, update: GroupUpdate, lr: float, weight_decay: float) -> None:
        """Run PyTorch's fused SGD kernel on one group."""
        group, weights, gradients, found_inf = update
        sgd(
            weights,
            gradients,
            self._buffers(weights, "velocity"),
            fused=True,
            found_inf=found_inf,
            weight_decay=weight_decay,
            momentum=group["momentum"],
            lr=lr,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class AdamW(_FusedOptimizer):
    """Adam with decoupled weight decay."""

    #: The count of steps before the first, on which the bias correction depends.
    initial_step = 0.0

    def __init__(
        self,
        groups: Groups,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
    ) -> None:
        # "fused" tells `load_state_dict` to keep the step counts on the device.
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "fused": True})

    def update_group(self, update: GroupUpdate) -> None:
        adam_step(self._tensors(update), update.found_inf, self._settings(update.group))

    def _tensors(self, update: GroupUpdate) -> list[list[torch.Tensor]]:
        """Return the weights, the gradients, both moments and the counts of steps."""
        weights = update.weights
        for weight in weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = torch.full((), self.initial_step, device=weight.device)
        first_moments = self._buffers(weights, "exp_avg")
        second_moments = self._buffers(weights, "exp_avg_sq")
        steps = [self.state[weight]["step"] for weight in weights]
        return [weights, update.gradients, first_moments, second_moments, steps]

    @staticmethod
    def _settings(group: dict[str, Any]) -> AdamSettings:
        beta_1, beta_2 = group["betas"]
        return AdamSettings(group["lr"], group["weight_decay"], beta_1, beta_2, group["eps"])


class Lamb(AdamW):
    """AdamW, in which a trust ratio scales each matrix's update.

    u = Adam's corrected direction + decay * w
    w = w - lr * |w| / |u| * u
    """

    def update_group(self, update: GroupUpdate) -> None:
        step = lamb_step if update.group["adapt"] else adam_step
        step(self._tensors(update), update.found_inf, self._settings(update.group))
