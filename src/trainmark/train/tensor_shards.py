"""Finds a rank's part of a tensor that may be sharded by rows."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    """Return whether `tensor` is a `DTensor`, without importing that, which takes a second."""
    return hasattr(tensor, "device_mesh")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor` as a view, or all of it if it is not sharded."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    """Gather the shards of `tensor` into an ordinary tensor. All ranks must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def local_rows(tensor: Tensor) -> range:
    """Return which rows of the full tensor are in this rank's shard."""
    if not is_sharded(tensor):
        return range(len(tensor))
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    axis = mesh.ndim - 1
    # As in `torch.chunk`, the last shards may be shorter, or empty.
    rows_per_shard = math.ceil(len(tensor) / mesh.size(axis))
    first = rows_per_shard * mesh.get_local_rank(axis)
    return range(first, first + len(local_shard(tensor)))


def shard_group(tensor: Tensor) -> dist.ProcessGroup:
    """Return the ranks that together hold one copy of a sharded tensor."""
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    group: dist.ProcessGroup = mesh.get_group(mesh.ndim - 1)
    return group


def keeping_weights(model: nn.Module) -> Callable[[], None]:
    """Copy this rank's weights to the host, and return a function that puts them back."""
    kept = {
        name: local_shard(weight).to("cpu", copy=True)
        for name, weight in model.state_dict().items()
    }

    @torch.no_grad()
    def put_back() -> None:
        now = model.state_dict()
        if not any(map(is_sharded, now.values())):
            model.load_state_dict(kept)
            return
        for name, weight in now.items():
            local_shard(weight).copy_(kept[name])

    return put_back
