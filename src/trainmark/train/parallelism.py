"""Spreads one model's training over devices. The trainer knows only `Parallelism`."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from trainmark.data.weights.reading import Tensors, load_exactly
from trainmark.launch.ranks import Ranks
from trainmark.plan.plan import Plan


class TrainingState(NamedTuple):
    """Holds one rank's view of the model and the optimizer, as a checkpoint's main file has it."""

    #: These two are the same on all ranks.
    model: Tensors
    optimizer: dict[str, Any] | None
    #: These two differ between ranks. Under ZeRO, `optimizer_shard` takes the place of `optimizer`.
    buffers: Tensors
    optimizer_shard: dict[str, Any] | None


class Parallelism:
    """Trains in one process on one device. Each other kind overrides what differs."""

    shards_optimizer = False
    #: Over how many ranks the weights themselves are spread; 0 if each rank has them all.
    weight_shards = 0

    def wrap(self, module: nn.Module) -> nn.Module:
        """Return the module to train through."""
        return module

    def unconnected(self, model: nn.Module) -> nn.Module:
        """Return a module that takes this rank's whole batch, and never talks to other ranks."""
        return model

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    def without_all_reduce(self) -> AbstractContextManager[Any]:
        """Return a context whose forward passes accumulate their gradients with no all-reduce."""
        return nullcontext()

    def clip(self, model: nn.Module, max_norm: float) -> None:
        """Clip the gradients to a total norm of `max_norm`."""
        nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)

    def prepare_evaluation(self, model: nn.Module) -> None:
        """Make all ranks score the same model."""

    def give_state(self, model: nn.Module, optimizer: Optimizer) -> TrainingState:
        """Return the state that this rank saves."""
        weights, moments = model.state_dict(), self._holder_of_state(optimizer).state_dict()
        buffers = _saved_buffers(model)
        if self.shards_optimizer:
            return TrainingState(weights, None, buffers, moments)
        return TrainingState(weights, moments, buffers, None)

    def take_state(
        self, model: nn.Module, optimizer: Optimizer, state: TrainingState, source: object
    ) -> None:
        """Load saved state. An error names `source` as its origin."""
        load_exactly(model, {**state.model, **state.buffers}, source)
        moments = state.optimizer_shard if self.shards_optimizer else state.optimizer
        assert moments is not None
        holder = self._holder_of_state(optimizer)
        holder.load_state_dict(moments)
        _match_layouts(holder)

    def _holder_of_state(self, optimizer: Optimizer) -> Optimizer:
        return optimizer


class DataParallel(Parallelism):
    """Splits each batch over several GPUs in one process."""

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus

    def wrap(self, module: nn.Module) -> nn.Module:
        return nn.DataParallel(module, range(self._gpus))

    def unconnected(self, model: nn.Module) -> nn.Module:
        return self.wrap(model)


class Replicated(Parallelism):
    """Holds the whole model on each rank, and all-reduces the gradients through DDP."""

    def __init__(self, find_unused_parameters: bool) -> None:
        self._find_unused_parameters = find_unused_parameters

    def wrap(self, module: nn.Module) -> nn.Module:
        options: dict[str, Any] = {
            "gradient_as_bucket_view": True,
            "find_unused_parameters": self._find_unused_parameters,
        }
        # Each rank keeps its batch norm statistics. Newer torch releases renamed this option.
        if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
            options["forward_sync_buffers"] = False
        else:
            options["broadcast_buffers"] = False
        self._wrapped = DistributedDataParallel(module, **options)
        return self._wrapped

    def without_all_reduce(self) -> AbstractContextManager[Any]:
        return self._wrapped.no_sync()

    def prepare_evaluation(self, model: nn.Module) -> None:
        """Average the batch norms' running statistics over the ranks."""
        statistics = [
            buffer
            for module in model.modules()
            if getattr(module, "momentum", None)  # frozen batch norms have none
            for name, buffer in module.named_buffers(recurse=False)
            if name.endswith(("running_mean", "running_var"))
        ]
        if statistics:
            joined = torch.cat(statistics)
            dist.all_reduce(joined)
            joined /= dist.get_world_size()
            torch._foreach_copy_(statistics, joined.split([len(buffer) for buffer in statistics]))


class Zero(Replicated):
    """Replicates the model, but shards the optimizer's state over the ranks (ZeRO stage 1)."""

    shards_optimizer = True

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        # Each group already carries every hyperparameter.
        def make_shard(groups: Any, lr: float) -> Optimizer:
            return type(optimizer)(groups, lr=lr)  # type: ignore[call-arg]

        shard_class: Any = make_shard
        learning_rate = optimizer.defaults["lr"]
        return ZeroRedundancyOptimizer(optimizer.param_groups, shard_class, lr=learning_rate)

    def _holder_of_state(self, optimizer: Any) -> Optimizer:
        shard: Optimizer = optimizer.optim
        return shard


class Sharded(Parallelism):
    """Trains a model that its workload has sharded through FSDP2, so that no rank has it all."""

    shards_optimizer = True

    def __init__(self, shards: int) -> None:
        self.weight_shards, self._is_skipping = shards, False

    def wrap(self, module: Any) -> nn.Module:
        # FSDP2 reads this in the backward pass, when `without_all_reduce` has already ended.
        def decide_all_reduce(module: Any, inputs: object) -> None:
            module.set_requires_all_reduce(not self._is_skipping)

        module.register_forward_pre_hook(decide_all_reduce)
        return module  # type: ignore[no-any-return]

    @contextmanager
    def without_all_reduce(self) -> Iterator[None]:
        """Skip the all-reduce between replicas. The reduce-scatter within a replica still runs."""
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def give_state(self, model: nn.Module, optimizer: Optimizer) -> TrainingState:
        """Return only this rank's buffers. `checkpoints.sharded` saves and loads the rest."""
        return TrainingState({}, None, _saved_buffers(model), None)


def choose_parallelism(plan: Plan, ranks: Ranks) -> Parallelism:
    engine = plan.recipe.engine
    if plan.layout.is_sharded:
        return Sharded(plan.layout.shard_size)
    if engine.data_parallel and ranks.device.type == "cuda":
        return DataParallel(engine.data_parallel)
    if engine.zero and ranks.world_size > 1:
        return Zero(engine.find_unused_parameters)
    if engine.always_distribute or ranks.world_size > 1:
        return Replicated(engine.find_unused_parameters)
    return Parallelism()


def _match_layouts(optimizer: Optimizer) -> None:
    """Give the optimizer's state the memory layout of its weights.

    Fused optimizers pair values by address, and this run may have chosen another layout.
    """
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            has_same_shape = isinstance(value, torch.Tensor) and value.shape == weight.shape
            if has_same_shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _saved_buffers(model: nn.Module) -> Tensors:
    saved_names = model.state_dict().keys()
    return {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved_names}
