"""Shards a model over the ranks with FSDP2, as the plan's `Layout` says."""

import functools
import os
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from trainmark.errors import InputError
from trainmark.hardware.device import COMPUTE_TYPES
from trainmark.launch.ranks import Ranks, limit_waiting
from trainmark.plan.estimates import memory_advice
from trainmark.plan.layout import STATE_BYTES
from trainmark.plan.plan import Plan


class Sharding:
    """Applies a plan's layout to a model, and says which part of the batch is this rank's.

    Neighbouring ranks share a sample and a copy of the weights, so that both stay within a node.
    """

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self._plan, self._layout, self._device = plan, plan.layout, ranks.device
        #: Which samples are this rank's, from 0 to the layout's `data_parallel_size`.
        self.data_rank = ranks.rank // plan.layout.context_parallel_size
        #: Which part of each sample is this rank's, from 0 to the `context_parallel_size`.
        self.context_rank = ranks.rank % plan.layout.context_parallel_size

    @property
    def context_group(self) -> dist.ProcessGroup | None:
        """The ranks that share this rank's samples, or None without context parallelism."""
        size = self._layout.context_parallel_size
        return self._mesh(size).get_group("near") if size > 1 else None

    def place(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        """Shard a model on the meta device, and allocate this rank's shards without filling them.

        FSDP gathers each of the `blocks` when it runs, and the rest of the model as one more.
        """
        self._refuse_if_far_too_large(model)
        if self._layout.is_sharded:
            self._shard(model, blocks)
        model.to_empty(device=self._device)

    def _shard(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        layout, has_frozen_weights = self._layout, self._plan.has_frozen_weights
        dtype = COMPUTE_TYPES[self._plan.precision]
        policy = MixedPrecisionPolicy(
            # Frozen weights are gathered as they are held, which may be in fp8.
            param_dtype=None if has_frozen_weights else dtype,
            reduce_dtype=dtype if layout.reduce_precision == "bf16" else torch.float32,
            # Inputs such as the tables of rotary embeddings must keep their 32 bits.
            cast_forward_inputs=False,
        )
        # FSDP would copy a whole weight in each pass, to no purpose.
        is_whole = has_frozen_weights and layout.shard_size == 1
        ignored = {weight for weight in model.parameters() if is_whole and not weight.requires_grad}
        mesh = self._mesh(layout.shard_size)
        for module in (*blocks, model):
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=True,
                ignored_params=ignored,
            )

    def _mesh(self, near: int) -> DeviceMesh:
        return _mesh(dist.group.WORLD, self._device.type, self._plan.world_size // near, near)

    def _refuse_if_far_too_large(self, model: nn.Module) -> None:
        whole = sum(
            STATE_BYTES * weight.numel() if weight.requires_grad else weight.nbytes
            for weight in model.parameters()
        )
        needed = whole / self._layout.shard_size
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
        else:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self._plan.devices
        if needed > memory:
            raise InputError(
                f"Training {self._plan.recipe.model} takes {needed / 2**30:.0f} GiB on each device "
                f"for the weights alone, and there are {memory / 2**30:.0f}. "
                f"{memory_advice(self._plan)}"
            )


@functools.lru_cache(maxsize=4)
def _mesh(world: object, device_type: str, far: int, near: int) -> DeviceMesh:
    """Return a mesh of `far` groups of `near` neighbouring ranks.

    It is kept for as long as `world` is the same, since each new group takes memory on the GPU.
    """
    if far == 1:
        mesh = init_device_mesh(device_type, (near,), mesh_dim_names=("near",))
    else:
        mesh = init_device_mesh(device_type, (far, near), mesh_dim_names=("far", "near"))
    for group in mesh.get_all_groups():
        limit_waiting(group)
    return mesh
