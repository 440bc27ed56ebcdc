"""The recipe of a model that is spread over devices, and the memory that it takes on each."""

from abc import abstractmethod
from typing import NamedTuple

from pydantic import NonNegativeInt, PositiveInt

from trainmark.plan.frozen import Precision
from trainmark.plan.recipe import Footprint, Recipe

LAYOUT_KEYS = ("context_parallelism", "shard_devices", "recomputed_layers", "narrow_exchange")
#: The weight, its gradient and AdamW's two moments, in 32 bits each.
STATE_BYTES = 16
#: The same without the gradient.
_SAVED_BYTES = 12
#: For CUDA's context, NCCL's buffers and the allocator's gaps.
_OVERHEAD_GB = 3


class Needs(NamedTuple):
    layers: int
    weights: int
    #: The most weights that are gathered at one time.
    largest_part: int
    #: What one layer always keeps for the backward pass, and what it can compute again.
    kept_bytes: int
    recomputable_bytes: int
    loss_bytes: int


class ShardedRecipe(Recipe):
    #: How many devices of a node share each sequence. If unset, the fastest for the batch.
    context_parallelism: PositiveInt | None = None
    #: How many devices share one copy of the weights. If unset, those of one node, or of more
    #: where that saves recomputing.
    shard_devices: PositiveInt | None = None
    #: How many layers compute their activations again in the backward pass. If unset, as few as
    #: the memory allows.
    recomputed_layers: NonNegativeInt | None = None
    #: Exchange gradients in bf16, which halves their traffic and rounds them.
    narrow_exchange: bool = False

    @abstractmethod
    def _splits(self) -> list[int]:
        """The numbers of devices that can share a sample, from 1 up."""

    @abstractmethod
    def _models(self) -> list[str]:
        """From the largest to the smallest."""

    @abstractmethod
    def _largest_pass(self, split: int) -> int:
        """The batch past which a pass gains nothing."""

    @abstractmethod
    def _needs(self, batch_size: int, split: int, value_bytes: int) -> Needs: ...

    def _devices_per_sample(self) -> int:
        return self.context_parallelism or 1

    def _footprint(self, precision: Precision) -> Footprint:
        weights = self._needs(1, 1, 4).weights
        return Footprint(_SAVED_BYTES * weights, (2 if precision == "bf16" else 4) * weights)

    def _memory_gb(self, batch_size: int, precision: Precision) -> float:
        """An estimate for each device. tests/null_cuda holds it against the allocator's count."""
        value_bytes = 4 if precision in ("fp32", "tf32") else 2
        needs = self._needs(batch_size, self._devices_per_sample(), value_bytes)
        shards, recomputed = self.shard_devices or 1, self.recomputed_layers or 0
        state = STATE_BYTES * needs.weights / shards
        if shards > 1:
            # A part and its gradient, and the gradient's two copies for the exchange.
            state += needs.largest_part * (2 * value_bytes + 8)
        elif value_bytes == 2:
            state += 2 * needs.weights
        # The layer that is being recomputed has all its activations too.
        whole_layers = min(needs.layers, max(0, needs.layers - recomputed) + 1)
        activations = needs.layers * needs.kept_bytes + whole_layers * needs.recomputable_bytes
        return round((state + activations + needs.loss_bytes) / 2**30 + _OVERHEAD_GB, 1)
