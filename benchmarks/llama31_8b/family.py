"""What the recipes of all Llamas share: the model's dimensions, its sequences and AdamW."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from trainmark import ShardedRecipe
from trainmark.errors import suggest
from trainmark.plan.recipe import Fraction, Schedule

#: The loss holds no more logits than this at a time.
MOST_LOGITS = 2**28


class Size(NamedTuple):
    """The dimensions of one model of the Llama family."""

    layers: int
    width: int
    heads: int
    key_heads: int
    inner_width: int

    @property
    def key_width(self) -> int:
        return self.width // self.heads * self.key_heads

    @property
    def layer_weights(self) -> int:
        """The number of weights in the matrices of one layer."""
        return self.width * (2 * self.width + 2 * self.key_width + 3 * self.inner_width)

    def weights(self, vocab_size: int) -> int:
        norms = (2 * self.layers + 1) * self.width
        return self.layers * self.layer_weights + 2 * vocab_size * self.width + norms

    def context_parallel_sizes(self, length: int) -> tuple[int, ...]:
        """Return what divides both the key heads, for attention, and a sequence, for the rest."""
        shared = math.gcd(self.key_heads, length)
        return tuple(count for count in range(1, shared + 1) if shared % count == 0)


class LlamaFamilyRecipe(ShardedRecipe):
    #: What `--model` may name.
    sizes: ClassVar[dict[str, Size]]

    #: The number of different tokens. Every id in the data must be below it.
    vocab_size: Annotated[int, Field(ge=2, le=2**20)]
    #: The tokens in one sequence.
    max_length: Annotated[int, Field(ge=8, le=131_072)]
    #: AdamW's decay of the mean gradient.
    beta_1: Fraction
    #: AdamW's decay of the mean squared gradient.
    beta_2: Fraction
    #: What AdamW adds to its denominator.
    epsilon: PositiveFloat
    #: The weight decay of all that is trained, but for the normalisation layers.
    weight_decay: NonNegativeFloat
    #: The sequences from one evaluation to the next, rounded up to whole steps.
    eval_every_samples: PositiveInt

    @field_validator("model")
    @classmethod
    def _is_a_size(cls, model: str) -> str:
        if model not in cls.sizes:
            raise ValueError(f"It is no size of Llama. {suggest(model, cls.sizes)}")
        return model

    @property
    def size(self) -> Size:
        return self.sizes[self.model]

    def epoch_number(self, step: int, schedule: Schedule) -> float:
        return step * self.global_batch_size

    def count_sample_tokens(self) -> int:
        return self.max_length

    def log_values(self, schedule: Schedule, batch_size: int) -> dict[str, Any]:
        return {
            "max_sequence_length": self.max_length,
            "opt_name": "adamw",
            "opt_base_learning_rate": self.learning_rate,
            "opt_adamw_beta_1": self.beta_1,
            "opt_adamw_beta_2": self.beta_2,
            "opt_adamw_epsilon": self.epsilon,
            "opt_adamw_weight_decay": self.weight_decay,
            "opt_gradient_clip_norm": self.max_grad_norm,
        }
