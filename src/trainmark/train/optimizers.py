"""The MLPerf references' optimizers, on multi-tensor kernels and without host syncs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.sgd import sgd

from trainmark.kernels.adam import AdamSettings, adam_step, lamb_step

Groups = list[dict[str, Any]]
_TAKES_BIAS_DECAY = "takes_bias_decay"


def split_by_decay(parameters: Iterable[nn.Parameter], weight_decay: float) -> Groups:
    """Biases and normalisation weights get neither decay nor a trust ratio."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay, "adapt": True},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0, "adapt": False},
    ]


def split_for_l2_penalty(model: nn.Module, penalty: float) -> Groups:
    """For `Lars`: decay by the gradient of `penalty * sum(w²)` over all but normalisation layers.

    The biases are marked, not regrouped: a checkpoint loads only into the groups it was saved from.
    """
    matrices, vectors = split_by_decay(model.parameters(), 2 * penalty)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            setattr(layer.bias, _TAKES_BIAS_DECAY, True)
    return [matrices, {**vectors, "bias_decay": 2 * penalty}]


class _Work(NamedTuple):
    group: dict[str, Any]
    weights: list[torch.Tensor]
    gradients: list[torch.Tensor]
    #: Non-zero when fp16 overflowed and the step must change nothing.
    found_inf: torch.Tensor | None


class _FusedOptimizer(Optimizer, ABC):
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
                self._update(_Work(group, weights, gradients, getattr(self, "found_inf", None)))

    @abstractmethod
    def _update(self, work: _Work) -> None: ...

    def _buffers(self, weights: list[torch.Tensor], name: str) -> list[Any]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def _norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class Sgd(_FusedOptimizer):
    """PyTorch's form of SGD.

    `torch.optim.SGD(fused=True)` leaves its momentum uninitialised when the first step
    overflows, as it usually does in fp16. Here it starts at zero.
    """

    def __init__(self, groups: Groups, lr: float, momentum: float = 0.9, **defaults: Any) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum, **defaults})

    def _update(self, work: _Work) -> None:
        self._sgd(work, work.group["lr"], work.group["weight_decay"])

    def _sgd(
        self,
        work: _Work,
        lr: float,
        weight_decay: float,
    ) -> None:
        group, weights, gradients, found_inf = work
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


class Lars(Sgd):
    """v = momentum * v + lr * ratio * (g + decay * w);  w = w - v.

    Unlike in `torch.optim.SGD`, the rate sits inside the momentum. With `trust=None` the ratio
    is 1, and on the groups of `split_for_l2_penalty` that is the reference's SGD. A step overwrites
    the gradients.
    """

    def __init__(
        self, groups: Groups, lr: float, momentum: float = 0.9, trust: float | None = 0.001
    ) -> None:
        super().__init__(groups, lr, momentum, trust=trust)

    def _update(self, work: _Work) -> None:
        group, weights, gradients, _ = work
        decay, rates = group["weight_decay"], group["lr"]
        if group["adapt"] and group["trust"]:
            weight_norms, gradient_norms = _norms(weights), _norms(gradients)
            ratios = group["trust"] * weight_norms / (gradient_norms + decay * weight_norms)
            ratios = torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1.0)
            rates = (ratios * group["lr"]).unbind()
        if decay:
            torch._foreach_add_(gradients, weights, alpha=decay)
        if bias_decay := group.get("bias_decay"):
            for weight, gradient in zip(weights, gradients, strict=True):
                if hasattr(weight, _TAKES_BIAS_DECAY):
                    gradient.add_(weight, alpha=bias_decay)
        torch._foreach_mul_(gradients, rates)
        self._sgd(work, lr=1.0, weight_decay=0.0)


class _AdamFamily(_FusedOptimizer):
    _first_step = 0.0

    def __init__(
        self,
        groups: Groups,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
    ) -> None:
        # "fused" tells `load_state_dict` to keep the step counts on the device.
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "fused": True})

    def _tensors(self, work: _Work) -> list[list[torch.Tensor]]:
        """Weights, gradients, both moments and the counts of steps."""
        for weight in work.weights:
            if "step" not in self.state[weight]:
                self.state[weight]["step"] = torch.full((), self._first_step, device=weight.device)
        moments = (self._buffers(work.weights, name) for name in ("exp_avg", "exp_avg_sq"))
        steps = [self.state[weight]["step"] for weight in work.weights]
        return [work.weights, work.gradients, *moments, steps]

    @staticmethod
    def _settings(group: dict[str, Any]) -> AdamSettings:
        beta_1, beta_2 = group["betas"]
        return AdamSettings(group["lr"], group["weight_decay"], beta_1, beta_2, group["eps"])


class BertAdam(_AdamFamily):
    """AdamW without bias correction, as BERT is fine-tuned."""

    # This late, both corrections are exactly 1, so the fused kernel serves.
    _first_step = 2.0**30

    def _update(self, work: _Work) -> None:
        adam_step(self._tensors(work), work.found_inf, self._settings(work.group))


class Lamb(_AdamFamily):
    """u = Adam's corrected direction + decay * w;  w = w - lr * |w| / |u| * u."""

    def _update(self, work: _Work) -> None:
        step = lamb_step if work.group["adapt"] else adam_step
        step(self._tensors(work), work.found_inf, self._settings(work.group))
