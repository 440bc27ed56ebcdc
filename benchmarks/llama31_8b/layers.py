"""The arithmetic of a Llama layer, as functions of its weights, so that each can be compiled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainmark.kernels import requirements
from trainmark.kernels.linear import in_fp8, linear
from trainmark.kernels.operator import KernelContext, Operator

NORM_EPSILON = 1e-5


def normalise(values: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(values, weight.shape, weight.to(values.dtype), NORM_EPSILON)


def _multiply(rows: Tensor, weight: Tensor, may_use_fp8: bool) -> Tensor:
    if may_use_fp8 and rows.dtype == torch.bfloat16:
        return in_fp8(rows, weight)
    return linear(rows, weight.to(rows.dtype))


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([half.to(heads.dtype) for half in turned], dim=-1)


def before_attention(
    rows: Tensor, cos: Tensor, sin: Tensor, weights: list[Tensor], may_use_fp8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """From a row for each token, to queries, keys and values by sequence, token and head."""
    norm, *projections = weights
    normed, shape = normalise(rows, norm), (len(rows) // len(cos), len(cos), -1, 2 * cos.shape[-1])
    query, key, value = [_multiply(normed, own, may_use_fp8).view(shape) for own in projections]
    return _rotate(query, cos, sin), _rotate(key, cos, sin), value


def after_attention(
    rows: Tensor, attended: Tensor, weights: list[Tensor], may_use_fp8: bool
) -> Tensor:
    output, norm, gate, up, down = weights
    rows = rows + _multiply(attended.reshape(rows.shape), output, may_use_fp8)
    normed = normalise(rows, norm)
    gates = functional.silu(_multiply(normed, gate, may_use_fp8))
    inner = gates * _multiply(normed, up, may_use_fp8)
    return rows + _multiply(inner, down, may_use_fp8)


def softmax_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its gradient."""
    logs, places = torch.log_softmax(logits, dim=1, dtype=torch.float32), labels[:, None]
    losses = -logs.gather(1, places)[:, 0]
    if torch.compiler.is_compiling():
        # Unlike a scatter, this is fused into the same pass.
        is_label = torch.arange(logits.shape[1], device=logits.device) == places
        return losses, (logs.exp() - is_label.float()).to(logits.dtype)
    gradient = logs.exp_().scatter_add_(1, places, torch.full_like(losses[:, None], -1))
    return losses, gradient.to(logits.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_flash = query.is_cuda and query.element_size() == 2 and _has_flash(query.device)
    if not is_flash:
        # The other kernels that keep no square of scores want as many key heads as query heads.
        repeats = query.shape[2] // key.shape[2]
        key, value = (own[:, :, :, None].expand(-1, -1, -1, repeats, -1) for own in (key, value))
        key, value = key.flatten(2, 3), value.flatten(2, 3)
    query, key, value = (own.transpose(1, 2) for own in (query, key, value))
    attended = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=is_flash
    )
    return attended.transpose(1, 2)


def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def attend_through_cudnn(
    context: KernelContext, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _attend(query, key, value)


attend = Operator(
    "cudnn_attention", _attend, f"{__name__}:attend_through_cudnn", requirements.cudnn_attention
)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def _without_target(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, *arguments: _compiled(function)(*arguments)


class Forms(NamedTuple):
    before_attention: Callable[..., tuple[Tensor, Tensor, Tensor]]
    after_attention: Callable[..., Tensor]
    softmax_loss: Callable[..., tuple[Tensor, Tensor]]


PLAIN = Forms(before_attention, after_attention, softmax_loss)
TUNED = Forms(*map(_without_target, PLAIN))
#: Each is compiled if that proves right and faster on the device.
CHECKED = Forms(
    *(
        Operator(f"compiled_{name}", plain, f"{__name__}:TUNED.{name}", requirements.compiler)
        for name, plain in PLAIN._asdict().items()
    )
)


def compiled_forms() -> Forms:
    return Forms(*map(_compiled, PLAIN))
