"""The keys of `causal_lm`, and the FLOPs and memory that follow from a model's facts."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from trainmark import ActivationBytes, Schedule, ShardedRecipe, ShardingSpec, Work
from trainmark.plan.frozen import Record
from trainmark.plan.own_model import ARCHITECTURE, LAYERS, OwnModelRecipe
from trainmark.plan.recipe import LayoutKeys

#: The loss holds no more logits than this in 32 bits at a time.
MOST_LOGITS = 2**27
# With more tokens than this, a micro-batch gets no faster for each token.
_SATURATING_TOKENS = 16_384
_LARGEST_BATCH = 64
#: For each parameter of a block: two copies of its gradient in 32 bits.
_REDUCE_SCATTER_BYTES = 8


class Part(Record):
    """What a layer, or the rest of a model, takes for training on one sequence in 16 bits."""

    parameters: int
    flops: int
    #: Read from and written to memory.
    memory_bytes: int
    launches: int
    #: Kept for the backward pass.
    saved_bytes: int


class Facts(Record):
    """A model's config, and what was counted of it at one sequence length."""

    #: The JSON from which the ranks build the model.
    config: str
    vocab_size: int
    #: The bytes of one sequence's hidden state, which is all that a checkpointed layer keeps.
    hidden_bytes: int
    kinds_of_layer: tuple[Part, ...]
    #: For each layer, its place in `kinds_of_layer`.
    layer_kinds: tuple[int, ...]
    #: The embeddings and the output layer.
    rest: Part
    #: Where the model that is trained differs from what its config describes.
    notes: tuple[str, ...] = ()


class CausalLmRecipe(ShardedRecipe, OwnModelRecipe):
    """The keys of `[recipe]` in benchmark.toml."""

    tunable: ClassVar[frozenset[str]] = frozenset(LayoutKeys._fields)
    lookup_function: ClassVar[str] = "lookup:look_up"
    keys_of_the_work: ClassVar[frozenset[str]] = frozenset({"max_length", ARCHITECTURE, LAYERS})

    #: The tokens in one sequence. With `--model` it is 4,096, or the model's own limit if lower.
    max_length: Annotated[int, Field(ge=8, le=2**20)]
    #: Train only so many of the model's first layers. If unset, all.
    layers: PositiveInt | None = None
    #: The model's type, its size and a digest of its config. trainmark fills it in. If you set it,
    #: any other config is refused.
    architecture: str | None = None
    #: The tokens of a whole run, which the forecast is for.
    train_tokens: PositiveInt
    #: The steps over which the learning rate rises. It is constant afterwards.
    warmup_steps: NonNegativeInt
    #: The model's config, and its sizes and FLOPs. trainmark fills it in.
    facts: Facts

    @model_validator(mode="after")
    def _has_the_layers(self) -> Self:
        if (self.layers or 0) > (count := len(self.facts.layer_kinds)):
            raise ValueError(f"layers is {self.layers}, but the model has {count}. Lower it")
        return self

    @classmethod
    def needs_lookup(cls, model: str | None, given: Collection[str]) -> bool:
        # benchmark.toml has the facts of its own models, at their own lengths.
        return model is not None or "max_length" in given or ARCHITECTURE in given

    @property
    def trained_layers(self) -> list[Part]:
        return [self.facts.kinds_of_layer[kind] for kind in self.facts.layer_kinds[: self.layers]]

    def _total(self, field: str) -> int:
        return sum(getattr(part, field) for part in (*self.trained_layers, self.facts.rest))

    def schedule(self, train_samples: int) -> Schedule:
        last = self.steps_for(self.train_tokens / self.max_length)
        return Schedule(train_samples, min(self.warmup_steps, last), 0, last)

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        return self.learning_rate * min(1, (step + 1) / (self.warmup_steps + 1))

    def rescaled(self, global_batch_size: int) -> Self:
        """Keep the learning rate, since there is nothing to converge to."""
        return self.replace(global_batch_size=global_batch_size)

    def warnings(self) -> list[str]:
        return list(self.facts.notes)

    def count_sample_tokens(self) -> int:
        return self.max_length

    def count_sample_flops(self) -> float:
        return float(self._total("flops"))

    def describe_work(self) -> Work:
        return Work(
            flops=self.count_sample_flops(),
            memory_bytes=self._total("memory_bytes"),
            launches=self._total("launches"),
            parameters=self._total("parameters"),
            eval_samples=0,
        )

    def describe_sharding(self) -> ShardingSpec:
        layers = self.trained_layers
        return ShardingSpec(
            layers=len(layers),
            parameters=self._total("parameters"),
            largest_block=max(part.parameters for part in (*layers, self.facts.rest)),
            activations=self._activation_bytes,
            saturating_batch=min(_LARGEST_BATCH, max(1, _SATURATING_TOKENS / self.max_length)),
        )

    def _activation_bytes(
        self, batch_size: int, context_parallel_size: int, value_bytes: int
    ) -> ActivationBytes:
        facts, layers, scale = self.facts, self.trained_layers, batch_size * value_bytes // 2
        largest = scale * max(layer.saved_bytes for layer in layers)
        # Checkpointing starts at the first layer, so any last few must fit at this size each.
        saved = [scale * layer.saved_bytes for layer in layers]
        per_layer = max(sum(saved[first:]) // len(saved[first:]) for first in range(len(saved)))
        logits = batch_size * self.max_length * facts.vocab_size
        # The logits, their gradient in pieces and joined, and one piece's softmax in 32 bits.
        in_loss = 3 * value_bytes * logits + 12 * min(MOST_LOGITS, logits)
        prefetched = 0
        if (self.shard_devices or 1) > 1:
            # FSDP gathers the next layer while one runs.
            prefetched = value_bytes * max(layer.parameters for layer in layers)
            # The room that the layout keeps for a reduce-scatter is free while the loss is taken.
            in_loss -= _REDUCE_SCATTER_BYTES * facts.rest.parameters
        return ActivationBytes(
            kept_per_layer=scale * facts.hidden_bytes,
            recomputable_per_layer=max(0, per_layer - scale * facts.hidden_bytes),
            # A layer's gradients come after the loss has gone, and are as large as what it kept.
            loss=scale * facts.rest.saved_bytes + max(in_loss, largest) + prefetched,
        )
