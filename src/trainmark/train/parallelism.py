"""How one model's training is spread over devices. The trainer knows only `Parallelism`."""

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
    """One rank's view of the model and the optimizer. Exactly one optimizer entry is set."""

    #: These two are the same on all ranks.
    model: Tensors
    optimizer: dict[str, Any] | None
    #: These two are this rank's own.
    buffers: Tensors
    optimizer_shard: dict[str, Any] | None


class Parallelism:
    """A single process on a single device, which each other kind departs from."""

    shards_optimizer = False
    #: Over how many ranks the weights themselves are spread; 0 if each rank has them all.
    weight_shards = 0

    def wrap(self, module: nn.Module) -> nn.Module:
        """The module to train through."""
        return module

    def unconnected(self, model: nn.Module) -> nn.Module:
        """A module that takes this rank's whole batch, and never talks to other ranks."""
        return model

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        return optimizer

    def skipping_exchange(self) -> AbstractContextManager[Any]:
        """The gradients of a forward pass made inside this stay on their rank."""
        return nullcontext()

    def clip(self, model: nn.Module, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)

    def prepare_evaluation(self, model: nn.Module) -> None:
        """Make all ranks score the same model."""

    def give_state(self, model: nn.Module, optimizer: Optimizer) -> TrainingState:
        weights, moments = model.state_dict(), self._holder_of_state(optimizer).state_dict()
        buffers = _saved_buffers(model)
        if self.shards_optimizer:
            return TrainingState(weights, None, buffers, moments)
        return TrainingState(weights, moments, buffers, None)

    def take_state(
        self, model: nn.Module, optimizer: Optimizer, state: TrainingState, source: object
    ) -> None:
        load_exactly(model, {**state.model, **state.buffers}, source)
        moments = state.optimizer_shard if self.shards_optimizer else state.optimizer
        assert moments is not None
        holder = self._holder_of_state(optimizer)
        holder.load_state_dict(moments)
        _match_layouts(holder)

    def _holder_of_state(self, optimizer: Optimizer) -> Optimizer:
        return optimizer


class DataParallel(Parallelism):
    """One process splits each batch over several GPUs."""

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus

    def wrap(self, module: nn.Module) -> nn.Module:
        return nn.DataParallel(module, range(self._gpus))

    def unconnected(self, model: nn.Module) -> nn.Module:
        return self.wrap(model)


class Replicated(Parallelism):
    """Each rank holds the whole model, and DistributedDataParallel averages the gradients."""

    def __init__(self, find_unused_parameters: bool) -> None:
        self._find_unused_parameters = find_unused_parameters

    def wrap(self, module: nn.Module) -> nn.Module:
        options: dict[str, Any] = {
            "gradient_as_bucket_view": True,
            "find_unused_parameters": self._find_unused_parameters,
        }
        # Each rank keeps its own statistics. Newer torch releases have renamed this option.
        if "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters:
            options["forward_sync_buffers"] = False
        else:
            options["broadcast_buffers"] = False
        self._wrapped = DistributedDataParallel(module, **options)
        return self._wrapped

    def skipping_exchange(self) -> AbstractContextManager[Any]:
        return self._wrapped.no_sync()

    def prepare_evaluation(self, model: nn.Module) -> None:
        statistics = [
            buffer
            for module in model.modules()
            if getattr(module, "momentum", None)  # frozen norms have none
            for name, buffer in module.named_buffers(recurse=False)
            if name.endswith(("running_mean", "running_var"))
        ]
        if statistics:
            joined = torch.cat(statistics)
            dist.all_reduce(joined)
            joined /= dist.get_world_size()
            torch._foreach_copy_(statistics, joined.split([len(own) for own in statistics]))


class Zero(Replicated):
    """As `Replicated`, but each rank keeps the optimizer's state of only a share of the weights."""

    shards_optimizer = True

    def wrap_optimizer(self, optimizer: Optimizer) -> Optimizer:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        # Each group already carries every hyperparameter.
        def make_shard(groups: Any, lr: float) -> Optimizer:
            return type(optimizer)(groups, lr=lr)  # type: ignore[call-arg]

        shard_class: Any = make_shard
        rate = optimizer.defaults["lr"]
        return ZeroRedundancyOptimizer(optimizer.param_groups, shard_class, lr=rate)

    def _holder_of_state(self, optimizer: Any) -> Optimizer:
        shard: Optimizer = optimizer.optim
        return shard


class Sharded(Parallelism):
    """The workload has spread the weights through FSDP2, and no rank has them all."""

    shards_optimizer = True

    def __init__(self, shards: int) -> None:
        self.weight_shards, self._is_skipping = shards, False

    def wrap(self, module: Any) -> nn.Module:
        # FSDP2 reads this in the backward pass, when `skipping_exchange` has already ended.
        def decide_exchange(module: Any, inputs: object) -> None:
            module.set_requires_all_reduce(not self._is_skipping)

        module.register_forward_pre_hook(decide_exchange)
        return module  # type: ignore[no-any-return]

    @contextmanager
    def skipping_exchange(self) -> Iterator[None]:
        """Only between the copies. Within one, a rank has no room for a whole gradient."""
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
    """Fused optimizers pair values by address, and this run may have chosen another layout."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            has_same_shape = isinstance(value, torch.Tensor) and value.shape == weight.shape
            if has_same_shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)


def _saved_buffers(model: nn.Module) -> Tensors:
    saved_names = model.state_dict().keys()
    return {name: buffer.cpu() for name, buffer in model.named_buffers() if name in saved_names}
