"""LARS (layer-wise adaptive rate scaling), as the MLPerf reference defines it."""

import torch
from torch import nn

from trainmark.train.optimizers import Groups, GroupUpdate, Sgd, split_by_decay

_TAKES_BIAS_DECAY = "takes_bias_decay"


class Lars(Sgd):
    """SGD with momentum, in which a trust ratio scales each weight tensor's learning rate.

        ratio = trust * |w| / (|g| + decay * |w|)
        v = momentum * v + lr * ratio * (g + decay * w)
        w = w - v

    Unlike in `torch.optim.SGD`, the learning rate sits inside the momentum. With `trust=None` the
    ratio is 1, and on the groups of `split_for_l2_penalty` that is the reference's SGD. A step
    overwrites the gradients.
    """

    def __init__(
        self, groups: Groups, lr: float, momentum: float = 0.9, trust: float | None = 0.001
    ) -> None:
        super().__init__(groups, lr, momentum, trust=trust)

    def update_group(self, update: GroupUpdate) -> None:
        group, weights, gradients, _ = update
        decay, learning_rates = group["weight_decay"], group["lr"]
        if group["adapt"] and group["trust"]:
            weight_norms, gradient_norms = _l2_norms(weights), _l2_norms(gradients)
            ratios = group["trust"] * weight_norms / (gradient_norms + decay * weight_norms)
            ratios = torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1.0)
            learning_rates = (ratios * group["lr"]).unbind()
        if decay:
            torch._foreach_add_(gradients, weights, alpha=decay)
        if bias_decay := group.get("bias_decay"):
            for weight, gradient in zip(weights, gradients, strict=True):
                if hasattr(weight, _TAKES_BIAS_DECAY):
                    gradient.add_(weight, alpha=bias_decay)
        torch._foreach_mul_(gradients, learning_rates)
        self.momentum_step(update, lr=1.0, weight_decay=0.0)


def _l2_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch._foreach_norm(tensors))


def split_for_l2_penalty(model: nn.Module, penalty: float) -> Groups:
    """Return groups that decay by the gradient of `penalty * sum(w²)`, outside the batch norms.

    The biases are marked, not regrouped: a checkpoint loads only into the groups it was saved from.
    """
    matrices, vectors = split_by_decay(model.parameters(), 2 * penalty)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            setattr(layer.bias, _TAKES_BIAS_DECAY, True)
    return [matrices, {**vectors, "bias_decay": 2 * penalty}]
