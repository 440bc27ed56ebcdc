"""The sizes, hyperparameters, learning-rate schedule, rules and memory needs of Llama with LoRA."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt

from trainmark import ActivationBytes, ShardingSpec, Work
from trainmark.benchmarks.llama31_8b.family import MOST_LOGITS, LlamaFamilyRecipe, Size
from trainmark.plan.recipe import (
    Fraction,
    LayoutKeys,
    ReferencePoint,
    Schedule,
    beyond_reference,
    least_batch,
    settings_near,
)

QUICK_MODEL = "llama2-quick"
#: From the largest to the smallest. The first three are Meta's, and the fourth is TinyLlama's.
SIZES = {
    "llama2-70b": Size(80, 8192, 64, 8, 28672),
    "llama2-13b": Size(40, 5120, 40, 40, 13824),
    "llama2-7b": Size(32, 4096, 32, 32, 11008),
    "llama2-1b": Size(22, 2048, 32, 4, 5632),
    "llama2-170m": Size(8, 1024, 8, 1, 3584),
    QUICK_MODEL: Size(3, 128, 4, 2, 384),
}
# With more tokens than this, a micro-batch gets no faster for each token.
_SATURATING_TOKENS = 8192
#: Counted on the mock GPU for each layer. The bytes are for each token and unit of width.
_LAYER_BYTES, _LAYER_LAUNCHES = 760, 133


class LoraRecipe(LlamaFamilyRecipe):
    sizes: ClassVar[dict[str, Size]] = SIZES
    tunable: ClassVar[frozenset[str]] = frozenset(
        {"learning_rate", "warmup_share", "training_steps", *LayoutKeys._fields}
    )

    #: The inner width of each adapter.
    lora_rank: Annotated[int, Field(gt=0, le=1024)]
    #: An adapter's output is multiplied by this, and divided by the rank.
    lora_alpha: PositiveInt
    #: The share of an adapter's input that is dropped in training.
    lora_dropout: Fraction
    #: Set it to false to adapt random weights, which cannot reach the target.
    pretrained: bool = True
    #: The share of `training_steps` over which the learning rate rises from 0.
    warmup_share: Fraction
    #: The step at which the cosine has brought the learning rate to 0, and the run ends.
    training_steps: Annotated[int, Field(gt=0, le=1_000_000)]
    #: The size of the validation set that `plan` assumes. A run scores all of its data's.
    eval_samples: PositiveInt
    #: The hyperparameters with which the reference converged, by global batch. Rescaling starts
    #: from the nearest.
    reference_points: tuple[ReferencePoint, ...]

    @property
    def adapter_weights(self) -> int:
        """The trained weights: those of one adapter on q, k and v, and one on the output."""
        size = self.size
        return size.layers * self.lora_rank * (4 * size.width + 2 * size.key_width)

    def schedule(self, train_samples: int) -> Schedule:
        last, every = self.training_steps, self.steps_for(self.eval_every_samples)
        warmup = min(math.ceil(self.warmup_share * last), last - 1)
        # The rules skip the evaluations that come too early to meet the target.
        skipped = self.global_batch_size // 8 + 2
        evaluations = range((skipped + 1) * every, last + 1, every)
        return Schedule(train_samples, warmup, last - warmup, last, tuple(evaluations))

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        warmup = schedule.warmup_steps
        if step < warmup:
            return self.learning_rate * step / warmup
        progress = (step - warmup) / (self.training_steps - warmup)
        return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2

    def rescaled(self, global_batch_size: int) -> Self:
        if not self.reference_points:
            return super().rescaled(global_batch_size)
        return self.replace(**settings_near(self.reference_points, global_batch_size))

    def starts_from_pretrained(self) -> bool:
        return self.pretrained

    def get_least_converged_batch(self) -> int | None:
        return least_batch(self.reference_points)

    def log_values(self, schedule: Schedule, batch_size: int) -> dict[str, Any]:
        return super().log_values(schedule, batch_size) | {
            "lora_rank": self.lora_rank,
            "lora_alpha": self.lora_alpha,
            "lora_dropout": self.lora_dropout,
            "opt_learning_rate_training_steps": self.training_steps,
            "opt_learning_rate_warmup_factor": self.warmup_share,
        }

    def rule_violations(self, batch_size: int) -> list[str]:
        return beyond_reference(self.reference_points, self.global_batch_size)

    def count_sample_flops(self) -> float:
        """Count a sequence's FLOPs. Frozen weights get no gradient; causal attention is half."""
        size, tokens = self.size, self.max_length
        frozen = size.layers * size.layer_weights + self.vocab_size * size.width
        attention = size.layers * size.width * tokens
        return tokens * (4.0 * frozen + 6.0 * (self.adapter_weights + attention))

    def describe_work(self) -> Work:
        size = self.size
        return Work(
            flops=self.count_sample_flops(),
            memory_bytes=_LAYER_BYTES * size.layers * size.width * self.max_length,
            launches=_LAYER_LAUNCHES * size.layers,
            parameters=self.adapter_weights,
            eval_samples=self.eval_samples,
        )

    def describe_sharding(self) -> ShardingSpec:
        size = self.size
        frozen = size.weights(self.vocab_size)
        return ShardingSpec(
            layers=size.layers,
            parameters=frozen + self.adapter_weights,
            frozen_parameters=frozen,
            largest_block=max(size.layer_weights, self.vocab_size * size.width),
            activations=self._activation_bytes,
            saturating_batch=_SATURATING_TOKENS / self.max_length,
            context_parallel_sizes=size.context_parallel_sizes(self.max_length),
            model_sizes=tuple(name for name in SIZES if name != QUICK_MODEL),
        )

    def _activation_bytes(
        self, batch_size: int, context_parallel_size: int, value_bytes: int
    ) -> ActivationBytes:
        """Count what eager code keeps. A frozen layer keeps nothing of its input."""
        size, tokens = self.size, batch_size * self.max_length // context_parallel_size
        # The block's input, and attention's inputs and output, which ranks that share it copy.
        full_widths = 4 if context_parallel_size > 1 else 3
        to_attend = (full_widths * size.width + 2 * size.key_width) * value_bytes
        both_adapters = 2 * size.width * (value_bytes + 1)
        feed_forward = (size.width + 2 * size.inner_width) * value_bytes
        logits = min(MOST_LOGITS, tokens * self.vocab_size)
        return ActivationBytes(
            kept_per_layer=tokens * to_attend,
            recomputable_per_layer=tokens * (both_adapters + feed_forward),
            loss=logits * (8 + value_bytes),
        )
