"""Llama's sizes, hyperparameters, learning-rate schedule, rules and memory needs."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from trainmark import ActivationBytes, ShardingSpec, Work
from trainmark.benchmarks.llama31_8b.family import MOST_LOGITS, LlamaFamilyRecipe, Size
from trainmark.plan.recipe import (
    LayoutKeys,
    ReferencePoint,
    Schedule,
    beyond_reference,
    least_batch,
    settings_near,
)

#: The sizes go from the largest to the smallest. All but the first are for smaller hardware.
SIZES = {
    "llama-8b": Size(32, 4096, 32, 8, 14336),
    "llama-3b": Size(22, 3072, 24, 8, 8192),
    "llama-1b": Size(10, 2048, 16, 8, 5632),
    "llama-400m": Size(10, 1024, 16, 8, 3584),
    "llama-150m": Size(6, 512, 8, 2, 1792),
    "llama-quick": Size(3, 128, 4, 2, 384),
}
_FINAL_LEARNING_RATE_SHARE = 0.1
# With more tokens than this, a micro-batch gets no faster for each token.
_SATURATING_TOKENS = 16_384
#: Counted on the mock GPU for each layer. The bytes are for each token and unit of width.
_LAYER_BYTES, _LAYER_LAUNCHES = 700, 110
_DATA_KEYS = ("train_data", "validation_data")


class AdamPoint(ReferencePoint):
    """Hyperparameters with which the reference converged at one global batch."""

    warmup_samples: int


class LlamaRecipe(LlamaFamilyRecipe):
    sizes: ClassVar[dict[str, Size]] = SIZES
    tunable: ClassVar[frozenset[str]] = frozenset(
        {*AdamPoint.model_fields, *LayoutKeys._fields, *_DATA_KEYS, "tokenizer"}
    )
    keys_naming_files: ClassVar[frozenset[str]] = frozenset(_DATA_KEYS)

    #: The sequences over which the learning rate rises, rounded up to whole steps.
    warmup_samples: NonNegativeInt
    #: The step at which the cosine has brought the learning rate to a tenth, and the run ends.
    training_steps: Annotated[int, Field(gt=0, le=1_200_000)]
    #: The validation sequences that each evaluation scores.
    eval_samples: PositiveInt
    #: The training set's `.idx` file or folder of pairs, where `--data` holds several sets.
    train_data: str | None = None
    #: The validation set's `.idx` file or folder of pairs, likewise.
    validation_data: str | None = None
    #: What `data prepare` tokenizes with, which `--tokenizer` also sets.
    tokenizer: str | None = None
    #: The hyperparameters with which the reference converged, by global batch. Rescaling starts
    #: from the nearest.
    reference_points: tuple[AdamPoint, ...]

    def schedule(self, train_samples: int) -> Schedule:
        last, every = self.training_steps, self.steps_for(self.eval_every_samples)
        warmup = min(self.steps_for(self.warmup_samples), last - 1)
        return Schedule(
            train_samples, warmup, last - warmup, last, tuple(range(every, last + 1, every))
        )

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        warmup = schedule.warmup_steps
        if step <= warmup:
            return self.learning_rate * (step + 1) / (warmup + 1)
        cosine = (1 + math.cos(math.pi * (step - warmup) / (self.training_steps - warmup))) / 2
        return self.learning_rate * (
            _FINAL_LEARNING_RATE_SHARE + (1 - _FINAL_LEARNING_RATE_SHARE) * cosine
        )

    def rescaled(self, global_batch_size: int) -> Self:
        current = AdamPoint(**{key: getattr(self, key) for key in AdamPoint.model_fields})
        return self.replace(**settings_near(self.reference_points or [current], global_batch_size))

    def get_least_converged_batch(self) -> int | None:
        return least_batch(self.reference_points)

    def log_values(self, schedule: Schedule, batch_size: int) -> dict[str, Any]:
        return super().log_values(schedule, batch_size) | {
            "max_steps": self.training_steps,
            "opt_end_learning_rate": self.learning_rate * _FINAL_LEARNING_RATE_SHARE,
            "opt_learning_rate_decay_schedule": "cosine with linear warmup",
            # The checker needs these two in this order.
            "opt_learning_rate_warmup_steps": schedule.warmup_steps,
            "opt_learning_rate_decay_steps": schedule.decay_steps,
        }

    def rule_violations(self, batch_size: int) -> list[str]:
        return beyond_reference(self.reference_points, self.global_batch_size)

    def count_sample_flops(self) -> float:
        """Count a sequence's FLOPs. Causal attention counts half, as kernels skip the rest."""
        size, tokens = self.size, self.max_length
        multiplied = size.layers * size.layer_weights + self.vocab_size * size.width
        return 6.0 * tokens * (multiplied + size.layers * size.width * tokens)

    def describe_work(self) -> Work:
        size = self.size
        return Work(
            flops=self.count_sample_flops(),
            memory_bytes=_LAYER_BYTES * size.layers * size.width * self.max_length,
            launches=_LAYER_LAUNCHES * size.layers,
            parameters=size.weights(self.vocab_size),
            eval_samples=self.eval_samples,
        )

    def describe_sharding(self) -> ShardingSpec:
        size = self.size
        return ShardingSpec(
            layers=size.layers,
            parameters=size.weights(self.vocab_size),
            largest_block=max(size.layer_weights, self.vocab_size * size.width),
            activations=self._activation_bytes,
            saturating_batch=_SATURATING_TOKENS / self.max_length,
            context_parallel_sizes=size.context_parallel_sizes(self.max_length),
            model_sizes=tuple(name for name in SIZES if name != "llama-quick"),
        )

    def _activation_bytes(
        self, batch_size: int, context_parallel_size: int, value_bytes: int
    ) -> ActivationBytes:
        """Count what the eager implementation keeps, which is more than the compiled one does."""
        size, tokens = self.size, batch_size * self.max_length // context_parallel_size
        full_widths = 5 if context_parallel_size > 1 else 4
        to_attend = full_widths * size.width + 2 * size.key_width
        after_attending = 2 * size.width + 4 * size.inner_width
        logits = min(MOST_LOGITS, tokens * self.vocab_size)
        return ActivationBytes(
            kept_per_layer=tokens * to_attend * value_bytes,
            recomputable_per_layer=tokens * after_attending * value_bytes,
            loss=logits * (8 + value_bytes),
        )
