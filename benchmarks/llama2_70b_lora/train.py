"""How Llama 2 is fine-tuned with LoRA: its model, optimizer, batches, loss and evaluation."""

import itertools
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Extent, InputError, Sharding, Tunable, Workload
from trainmark.benchmarks.llama2_70b_lora import adapters, stages
from trainmark.benchmarks.llama2_70b_lora.data import open_corpus
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama, Batch
from trainmark.benchmarks.llama2_70b_lora.recipe import LoraRecipe
from trainmark.benchmarks.llama2_70b_lora.rows import UNSCORED
from trainmark.benchmarks.llama2_70b_lora.starting_point import StartingPoint
from trainmark.benchmarks.llama31_8b.parallelize import apply_context_parallelism
from trainmark.data.prefetch import to_device
from trainmark.errors import abridge
from trainmark.plan.launcher import host_name


class FineTuning(Workload[LoraRecipe, Batch]):
    """The workload of LoRA on Llama 2."""

    auto_tuning = Tunable(operators=True, optimizer=False)

    def build_model(self) -> nn.Module:
        plan = self.plan
        self._sharding = Sharding(plan, self.ranks)
        model = AdaptedLlama(self.recipe, self.device, plan.precision)
        self._start = StartingPoint(plan, model, is_for_speed=self.purpose == "measure")
        self.departures += self._start.departures
        if (group := self._sharding.context_group) is not None:
            apply_context_parallelism(model, group)
        chosen = stages.EAGER
        if plan.may_compile and self.device.type == "cuda":
            # Each batch size of a sweep is compiled anew, and torch limits the recompilations.
            torch.compiler.reset()
            chosen = stages.COMPILED_IF_FASTER
        stages.apply_stages(model, chosen, plan.layout.checkpointed_layers)
        self._sharding.place(model, model.parts)
        if self.purpose != "measure":
            for note in self._start.notes():
                self.note(note)
        self._base_fingerprint = self._start.fill(self.seed)
        self._refuse_unlike_bases()
        return model

    def _refuse_unlike_bases(self) -> None:
        """Each node reads its own copy of the base, and a shard of another would spoil them all."""
        found = self.ranks.gather((self._base_fingerprint, host_name()))
        if others := sorted({host for each, host in found if each != found[0][0]}):
            raise InputError(
                f"The base weights on {abridge(others)} are absent, or not those on {found[0][1]}. "
                "Copy the same to each node, as `trainmark data stage` does."
            )

    def check_weights(self) -> None:
        model = AdaptedLlama(self.recipe, self.device, self.plan.precision)
        self.departures += StartingPoint(self.plan, model, is_for_speed=False).departures

    def weights_metadata(self) -> dict[str, str]:
        return {
            adapters.BASE_SOURCE: str(self._start.base_file or ""),
            adapters.BASE_FINGERPRINT: self._base_fingerprint,
            adapters.BASE_PRECISION: self.plan.precision,
        }

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        assert isinstance(model, AdaptedLlama)
        recipe, trained = self.recipe, model.adapters.values()
        betas = recipe.beta_1, recipe.beta_2
        return torch.optim.AdamW(
            trained, recipe.learning_rate, betas, recipe.epsilon, recipe.weight_decay, fused=True
        )

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, AdaptedLlama)
        stages.apply_stages(model, stages.always_compiled(), self.plan.layout.checkpointed_layers)

    def _batch(self, input_ids: NDArray[np.integer], labels: NDArray[np.integer]) -> Batch:
        """Shift and weigh the labels of whole rows, and only then cut out this rank's stretch."""
        following = np.roll(labels, -1, axis=1)
        following[:, -1] = UNSCORED
        is_scored = following != UNSCORED
        counts = is_scored.sum(axis=1, keepdims=True).clip(min=1)
        columns = (
            input_ids.astype(np.int64),
            np.where(is_scored, following, 0).astype(np.int64),
            (is_scored * self.recipe.max_length / counts).astype(np.float32),
        )
        sharing, rank = self.plan.layout.context_parallel_size, self._sharding.context_rank
        stretches = (np.split(column, sharing, axis=1)[rank].copy() for column in columns)
        return Batch(*(to_device(stretch, self.device) for stretch in stretches))

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        random = np.random.default_rng([number, self._sharding.data_rank])
        tokens = random.integers(self.recipe.vocab_size, size=(batch_size, self.recipe.max_length))
        return self._batch(tokens, tokens)

    def open_data(self) -> DataSummary:
        self._corpus = corpus = open_corpus(self.plan, with_train=self.purpose != "evaluate")
        return DataSummary(
            len(corpus.train.input_ids),
            len(corpus.validation.input_ids),
            # Adapters mean nothing on another base, so it is held to be a part of the data.
            f"{corpus.fingerprint()}+{self._base_fingerprint}",
            corpus.unofficial_because,
        )

    def stored_samples(self, count: int) -> list[Extent]:
        files: tuple[Path, ...] = self._corpus.train_files
        rows = len(self._corpus.train.input_ids)
        return [Extent(file, samples=rows / len(files)) for file in files]

    def train_batches(self, first: int) -> Generator[Batch, None, None]:
        input_ids, labels = self._corpus.train
        order = self.sample_order(len(input_ids))
        for number in itertools.count(first):
            rows = order.indices(number)
            yield self._batch(input_ids[rows], labels[rows])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        loss: Tensor = model(batch)
        return loss

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0))

    def evaluate(self, model: nn.Module) -> Evaluation:
        """Return the mean of each row's own mean loss. Rows without a label have none."""
        input_ids, labels = self._corpus.validation
        size, count, layout = self.plan.eval_batch_size, len(input_ids), self.plan.layout
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        seen = 0
        for first in range(0, count, size * layout.data_parallel_size):
            rows = first + self._sharding.data_rank * size + np.arange(size)
            # All ranks gather each layer together, so one that has run out repeats some rows.
            padded, unpadded = rows % count, int((rows < count).sum())
            total += model(self._batch(input_ids[padded], labels[padded]))[:unpadded].sum()
            seen += unpadded
        loss, rows_seen = (
            value / layout.context_parallel_size for value in self.ranks.sum([total.item(), seen])
        )
        scored_rows = int((labels[:, 1:] != UNSCORED).any(axis=1).sum())
        return Evaluation({"loss": loss / scored_rows}, round(rows_seen))
