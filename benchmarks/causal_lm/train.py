"""How any causal language model of transformers is trained: from random weights, on random tokens.

`lookup.py` has found the config before the plan was made, so no rank reads a file or the network.
"""

import itertools
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, InputError, Sharding, Workload
from trainmark.benchmarks.causal_lm import weights
from trainmark.benchmarks.causal_lm.architecture import (
    build_on_meta,
    loop_over_unaligned_experts,
    separable_layers,
)
from trainmark.benchmarks.causal_lm.attention import choose_attention
from trainmark.benchmarks.causal_lm.model import LanguageModel
from trainmark.benchmarks.causal_lm.recipe import CausalLmRecipe
from trainmark.data.prefetch import to_device
from trainmark.hardware.device import COMPUTE_TYPES
from trainmark.train.optimizers import split_by_decay

_BETAS, _WEIGHT_DECAY = (0.9, 0.95), 0.1


class CausalLm(Workload[CausalLmRecipe, Tensor]):
    """The workload of `causal_lm`. A batch is sequences of `max_length` tokens, and one more."""

    def build_model(self) -> nn.Module:
        plan, recipe = self.plan, self.recipe
        for option in ("data", "weights"):
            if getattr(plan.options, option):
                raise InputError(
                    f"causal_lm trains random weights on random tokens. Leave out --{option}, and "
                    "name the model with --model."
                )
        if self.purpose == "measure":  # a run has shown them with its plan
            for note in recipe.warnings():
                self.note(note)
        dtype = COMPUTE_TYPES[plan.precision]
        choose_attention(self.device, dtype)
        inner, twin = (build_on_meta(recipe.facts.config, recipe.layers) for _ in range(2))
        loop_over_unaligned_experts(inner)
        model = LanguageModel(inner, dtype, plan.layout.checkpointed_layers)
        with weights.keeping_ties(model):
            Sharding(plan, self.ranks).place(model, separable_layers(inner))
        torch.manual_seed(self.seed)
        weights.initialise(inner, twin, self.device, dtype)
        return model

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        groups = split_by_decay(model.parameters(), _WEIGHT_DECAY)
        return torch.optim.AdamW(groups, self.recipe.learning_rate, _BETAS, fused=True)

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, LanguageModel)
        model.compile_layers()

    def synthetic_batch(self, batch_size: int, number: int) -> Tensor:
        return self._random_tokens(batch_size, number, self.ranks.rank)

    def _random_tokens(self, batch_size: int, *seeds: int) -> Tensor:
        shape = batch_size, self.recipe.max_length + 1
        tokens = np.random.default_rng(seeds).integers(self.recipe.facts.vocab_size, size=shape)
        return to_device(torch.from_numpy(tokens), self.device)

    def open_data(self) -> DataSummary:
        evaluated = self.ranks.world_size
        return DataSummary(self.recipe.train_samples, evaluated, "random", "the tokens are random")

    def train_batches(self, first: int) -> Generator[Tensor, None, None]:
        for number in itertools.count(first):
            yield self._random_tokens(self.plan.batch_size, number + 1, self.ranks.rank, self.seed)

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        loss: Tensor = model(batch)
        return loss

    def evaluate(self, model: nn.Module) -> Evaluation:
        """Score one sequence on each rank. It shows only that training has not diverged."""
        total, count = self.ranks.sum([model(self.synthetic_batch(1, 0)).item(), 1])
        return Evaluation({"loss": total / count}, int(count))

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        """Write nothing, since weights that were trained on random tokens are of no use."""
