"""A rank's part of a tensor that may be sharded by rows."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_sharded(tensor: Tensor) -> bool:
    """Without importing `DTensor`, which takes a second."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """It shares the tensor's memory."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    """All ranks must call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def own_rows(tensor: Tensor) -> range:
    if not is_sharded(tensor):
        return range(len(tensor))
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    axis = mesh.ndim - 1
    # As in `torch.chunk`, the last shards may be shorter, or empty.
    first = -(-len(tensor) // mesh.size(axis)) * mesh.get_local_rank(axis)
    return range(first, first + len(local(tensor)))


def shard_group(tensor: Tensor) -> dist.ProcessGroup:
    """Return the ranks that together hold one copy of a sharded tensor."""
    mesh = tensor.device_mesh  # type: ignore[attr-defined]
    group: dist.ProcessGroup = mesh.get_group(mesh.ndim - 1)
    return group


def keeping_weights(model: nn.Module) -> Callable[[], None]:
    """Copies this rank's weights to the host, and returns what puts them back."""
    kept = {name: local(own).to("cpu", copy=True) for name, own in model.state_dict().items()}

    @torch.no_grad()
    def put_back() -> None:
        now = model.state_dict()
        if not any(map(is_sharded, now.values())):
            model.load_state_dict(kept)
            return
        for name, own in now.items():
            local(own).copy_(kept[name])

    return put_back
