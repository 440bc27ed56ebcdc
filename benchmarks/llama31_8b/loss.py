"""The output layer and its loss, a few rows at a time. All logits of one sequence take 4 GB."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainmark.benchmarks.llama31_8b.family import MOST_LOGITS
from trainmark.kernels.linear import linear

SoftmaxLoss = Callable[..., tuple[Tensor, Tensor]]
_ROW_MULTIPLE = 256


def _chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    size = max(1, MOST_LOGITS // len(weight) // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return (slice(first, first + size) for first in range(0, len(hidden), size))


def token_losses(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Return each token's cross-entropy, for an evaluation."""
    losses = [
        functional.cross_entropy((hidden[rows] @ weight.T).float(), labels[rows], reduction="none")
        for rows in _chunks(hidden, weight)
    ]
    return torch.cat(losses)


def softmax_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy, and its gradient with respect to the logits."""
    logs, columns = torch.log_softmax(logits, dim=1, dtype=torch.float32), labels[:, None]
    losses = -logs.gather(1, columns)[:, 0]
    if torch.compiler.is_compiling():
        # Unlike a scatter, this is fused into the same pass.
        is_label = torch.arange(logits.shape[1], device=logits.device) == columns
        return losses, (logs.exp() - is_label.float()).to(logits.dtype)
    gradient = logs.exp_().scatter_add_(1, columns, torch.full_like(losses[:, None], -1))
    return losses, gradient.to(logits.dtype)


class _MeanLoss(torch.autograd.Function):
    """This takes each chunk's gradients at once, so that no logit is kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        loss_of_logits: SoftmaxLoss,
        token_weights: Tensor | None,
    ) -> Tensor:
        to_hidden, to_weight, sums = torch.empty_like(hidden), None, []
        is_frozen = not ctx.needs_input_grad[1]
        for rows in _chunks(hidden, weight):
            losses, gradient = loss_of_logits(linear(hidden[rows], weight), labels[rows])
            if token_weights is not None:
                losses = losses * token_weights[rows]
                gradient.mul_(token_weights[rows, None])
            sums.append(losses.sum())
            to_hidden[rows] = linear(gradient, weight.T)
            if to_weight is not None:
                to_weight.addmm_(gradient.T, hidden[rows])
            elif not is_frozen:
                to_weight = linear(gradient.T, hidden[rows].T)
            del gradient
        ctx.save_for_backward(to_hidden, to_weight)
        return torch.stack(sums).sum() / len(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        to_hidden, to_weight = ctx.saved_tensors
        # Only now is the mean taken, with the loss scale: in fp16 it would have rounded to zero.
        share = gradient / len(to_hidden)
        if to_weight is not None:
            to_weight.mul_(share)
        return to_hidden.mul_(share), to_weight, None, None, None


def mean_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_of_logits: SoftmaxLoss = softmax_loss,
    token_weights: Tensor | None = None,
) -> Tensor:
    """Return the mean cross-entropy of the logits `hidden @ weight.T`, for training.

    Each token's is first multiplied by its entry in `token_weights`, if those are given.
    """
    loss: Tensor = _MeanLoss.apply(hidden, weight, labels, loss_of_logits, token_weights)
    return loss
