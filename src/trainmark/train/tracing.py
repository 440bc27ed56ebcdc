"""Counts what training a model takes from one forward pass on the meta device.

Tensors there have shapes but no values, so a model of any size is counted in seconds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
#: The backward pass launches and moves about twice what the forward pass does.
_PASSES = 3
#: Where the two factors stand among the arguments of each matmul and convolution.
_FACTORS = {
    aten.mm: (0, 1),
    aten.bmm: (0, 1),
    aten.addmm: (1, 2),
    aten.baddbmm: (1, 2),
    aten.convolution: (0, 1),
    aten._grouped_mm: (0, 1),
}


@dataclass
class Counts:
    """What a part of a model takes for the traced batch, forward and backward."""

    #: Of matmuls and convolutions, apart from attention.
    flops: float = 0
    #: Of attention, if each position attended to every other.
    attention_flops: float = 0
    #: Read from and written to memory.
    memory_bytes: float = 0
    launches: int = 0
    #: Kept for the backward pass, weights aside.
    saved_bytes: int = 0


class Tracer(TorchDispatchMode):
    """Adds each operation to `counts`, which may be replaced to tell parts of a model apart."""

    def __init__(self, model: nn.Module, length: int | None = None) -> None:
        """With a sequence's `length`, attention that is written as matmuls is recognised."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts, self._length = Counts(), length
        #: The part of each matmul that counts.
        self.useful_share = 1.0
        # Holding the storages keeps their ids from being used again.
        storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
        self._weights = {id(storage): storage for storage in storages}
        self._saved = dict(self._weights)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        saving = torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor)
        with torch.enable_grad(), saving, _FusedAttention(self), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            # Models ask whether their input is of the usual kind, such as without padding.
            return True if args[0].dtype == torch.bool else 1
        if op.overloadpacket is aten._grouped_mm:
            # Its own rule refuses widths that only its kernel cannot take.
            result = args[0].new_empty(len(args[0]), args[1].shape[-1])
        else:
            result = op(*args, **(kwargs or {}))
        if not op.is_view and op is not aten._unsafe_view.default:
            # An embedding reads only the rows that it returns.
            touched = [result, result] if op is aten.embedding.default else [args, result]
            tensors = filter(torch.is_tensor, tree_leaves(touched))
            self.counts.launches += _PASSES
            self.counts.memory_bytes += _PASSES * sum(
                tensor.nbytes for tensor in tensors if not self._is_weight(tensor)
            )
        if op.overloadpacket in _FACTORS:
            self._count_matmul(op.overloadpacket, args, result)
        return result

    def _count_matmul(self, op: Any, args: Any, result: Tensor) -> None:
        left, right = (args[place] for place in _FACTORS[op])
        if op is aten._grouped_mm:
            forward = 2 * result.numel() * left.shape[-1]
        else:
            forward = flop_registry[op](*args, out_val=result)
        gradients = left.requires_grad + right.requires_grad if torch.is_grad_enabled() else 0
        square = (self._length, self._length)
        has_scores = left.ndim == 3 and square in (result.shape[-2:], left.shape[-2:])
        if has_scores and not (self._is_weight(left) or self._is_weight(right)):
            self.counts.attention_flops += (1 + gradients) * forward
        else:
            self.counts.flops += (1 + gradients) * forward * self.useful_share

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        """Stand in for a GPU's fused attention, which never holds the scores."""
        pairs = query.shape[:-1].numel() * key.shape[-2]
        self.counts.attention_flops += _PASSES * 2 * pairs * (query.shape[-1] + value.shape[-1])
        # The kernels take a mask as numbers to add.
        masks = [] if attn_mask is None else [attn_mask.to(query.dtype)]
        output: Tensor = _KeptByAttention.apply(query, key, value, *masks)
        return output

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._weights

    def _save(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._saved:
            self._saved[id(storage)] = storage
            self.counts.saved_bytes += storage.nbytes()
        return tensor.detach()


class _FusedAttention(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.scaled_dot_product_attention:
            function = self._tracer.attend
        return function(*args, **(kwargs or {}))


class _KeptByAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> Tensor:
        # As on a GPU, the heads of one position lie side by side.
        *batch, heads, positions, _ = query.shape
        output = query.new_empty(*batch, positions, heads, value.shape[-1]).transpose(-2, -3)
        ctx.save_for_backward(query, key, value, output, *masks)
        return output
