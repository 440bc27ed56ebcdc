"""Puts a model on its devices through FSDP2, as its plan has laid it out."""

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
from trainmark.launch.ranks import Ranks
from trainmark.plan.estimates import memory_advice
from trainmark.plan.layout import STATE_BYTES
from trainmark.plan.plan import Plan


class Sharding:
    """Neighbouring ranks share a sample and a copy of the weights, so both stay within a node."""

    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        self._plan, self._recipe, self._device = plan, plan.recipe, ranks.device
        self.split = plan.layout.context_parallel_size
        #: Which samples are this rank's, and which stretch of each.
        self.data_rank, self.context_rank = divmod(ranks.rank, self.split)

    @property
    def context_group(self) -> dist.ProcessGroup | None:
        return self._mesh(self.split).get_group("near") if self.split > 1 else None

    def place(self, model: nn.Module, parts: Iterable[nn.Module]) -> None:
        """Gives a model on the meta device memory for this rank's rows, and leaves it unfilled."""
        self._check_has_a_chance(model)
        if self._plan.layout.is_sharded:
            dtype = COMPUTE_TYPES[self._plan.precision]
            exchanged = dtype if self._plan.layout.reduce_precision == "bf16" else torch.float32
            # The rotation tables that each layer is given must keep their 32 bits.
            policy = MixedPrecisionPolicy(dtype, exchanged, cast_forward_inputs=False)
            mesh = self._mesh(self._plan.layout.shard_size)
            for part in (*parts, model):
                fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        model.to_empty(device=self._device)

    def _mesh(self, near: int) -> DeviceMesh:
        return _mesh(dist.group.WORLD, self._device.type, self._plan.world_size // near, near)

    def _check_has_a_chance(self, model: nn.Module) -> None:
        weights = sum(own.numel() for own in model.parameters())
        needed = STATE_BYTES * weights / (self._plan.layout.shard_size)
        if self._device.type == "cuda":
            there = torch.cuda.get_device_properties(self._device).total_memory
        else:
            there = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // self._plan.devices
        if needed > there:
            raise InputError(
                f"Training {self._recipe.model} takes {needed / 2**30:.0f} GiB on each device for "
                f"the weights alone, and there are {there / 2**30:.0f}. {memory_advice(self._plan)}"
            )


@functools.lru_cache(maxsize=4)
def _mesh(world: object, device_type: str, far: int, near: int) -> DeviceMesh:
    """Kept for as long as `world` is the same, since each new group takes memory on the GPU."""
    if far == 1:
        return init_device_mesh(device_type, (near,), mesh_dim_names=("near",))
    return init_device_mesh(device_type, (far, near), mesh_dim_names=("far", "near"))
