"""How Llama is pretrained: its model, optimizer, batches, loss and evaluation."""

import itertools
import math
from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Sharding, Tunable, Workload
from trainmark.benchmarks.llama31_8b import parallelize, weights
from trainmark.benchmarks.llama31_8b.data import open_corpus
from trainmark.benchmarks.llama31_8b.model import Llama, llama31_config
from trainmark.benchmarks.llama31_8b.recipe import LlamaRecipe
from trainmark.data.extent import Extent
from trainmark.data.prefetch import prefetch, to_device
from trainmark.data.text.windows import Windows
from trainmark.hardware.device import COMPUTE_TYPES
from trainmark.kernels.fp8 import convert_to_fp8
from trainmark.plan.departures import TRAINED_WEIGHTS
from trainmark.train.optimizers import split_by_decay


class Pretraining(Workload[LlamaRecipe, Tensor]):
    """Llama's workload. A batch is this rank's stretch of each sequence, and the next token."""

    auto_tuning = Tunable(operators=True, optimizer=False)

    def build_model(self) -> nn.Module:
        plan = self.plan
        self._sharding = Sharding(plan, self.ranks)
        dtype = COMPUTE_TYPES[plan.precision]
        model = Llama(llama31_config(self.recipe), self.recipe.max_length, self.device, dtype)
        if plan.precision == "fp8":
            convert_to_fp8(model.model.layers)
        if (group := self._sharding.context_group) is not None:
            parallelize.apply_context_parallelism(model, group)
        stages = parallelize.EAGER
        if plan.may_compile and self.device.type == "cuda":
            # Each batch size of a sweep is compiled anew, and torch limits the recompilations.
            torch.compiler.reset()
            stages = parallelize.COMPILED_IF_FASTER
        parallelize.apply_stages(model, stages, plan.layout.checkpointed_layers)
        self._sharding.place(model, model.parts)
        if plan.options.weights:
            weights.load(model, plan.options.weights)
            self.departures.append(TRAINED_WEIGHTS)
        else:
            weights.initialise(model, self.seed)
        return model

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        recipe = self.recipe
        groups = split_by_decay(model.parameters(), recipe.weight_decay)
        betas = recipe.beta_1, recipe.beta_2
        return torch.optim.AdamW(groups, recipe.learning_rate, betas, recipe.epsilon, fused=True)

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, Llama)
        checkpointed = self.plan.layout.checkpointed_layers
        parallelize.apply_stages(model, parallelize.always_compiled(), checkpointed)

    def synthetic_batch(self, batch_size: int, number: int) -> Tensor:
        random = np.random.default_rng([number, self._sharding.data_rank])
        shape = batch_size, self.recipe.max_length + 1
        tokens = torch.from_numpy(random.integers(self.recipe.vocab_size, size=shape))
        return to_device(self._local_stretch(tokens), self.device)

    def _local_stretch(self, sequences: Tensor) -> Tensor:
        """Cut out this rank's tokens, which without context parallelism are all of them."""
        length = self.recipe.max_length // self.plan.layout.context_parallel_size
        first = length * self._sharding.context_rank
        return sequences[:, first : first + length + 1].contiguous()

    def open_data(self) -> DataSummary:
        corpus, recipe = open_corpus(self.plan), self.recipe
        self._train, self._validation = (
            Windows(documents, recipe.max_length, recipe.vocab_size, self.seed)
            for documents in (corpus.train, corpus.validation)
        )
        self._eval_samples = min(recipe.eval_samples, len(self._validation))
        return DataSummary(
            len(self._train),
            self._eval_samples,
            corpus.fingerprint(),
            corpus.unofficial_because,
            {
                "train_documents": len(corpus.train.lengths),
                "train_tokens": corpus.train.token_count,
            },
        )

    def stored_samples(self, count: int) -> list[Extent]:
        return self._train.extents(self.ranks.rank * count, count)

    def _batches(
        self, windows: Windows, positions: Iterable[Iterable[int]], workers: int
    ) -> Generator[Tensor, None, None]:
        # The order is drawn before the workers fork, so that they share it.
        windows.order(0)
        read = partial(self._read, windows)
        on_gpu = self.device.type == "cuda"
        with closing(prefetch(read, positions, workers, on_gpu)) as batches:
            for batch in batches:
                yield to_device(batch, self.device)

    def _read(self, windows: Windows, positions: Iterable[int]) -> Tensor:
        return self._local_stretch(
            torch.from_numpy(np.stack([windows.read(position) for position in positions]))
        )

    def _positions(self, number: int, size: int) -> range:
        """Return where this rank's batch `number` lies in the order of the sequences."""
        first = (number * self.plan.layout.data_parallel_size + self._sharding.data_rank) * size
        return range(first, first + size)

    def train_batches(self, first: int) -> Generator[Tensor, None, None]:
        positions = (
            self._positions(number, self.plan.batch_size) for number in itertools.count(first)
        )
        return self._batches(self._train, positions, self.loader_workers(2))

    def loss(self, model: nn.Module, batch: Tensor) -> Tensor:
        loss: Tensor = model(batch)
        return loss

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0))

    def evaluate(self, model: nn.Module) -> Evaluation:
        size, count, layout = self.plan.eval_batch_size, self._eval_samples, self.plan.layout
        batch_count = math.ceil(count / (size * layout.data_parallel_size))
        wanted = [self._positions(number, size) for number in range(batch_count)]
        # All ranks gather each layer together, so one that has run out repeats the first sequence.
        padded = [[position if position < count else 0 for position in batch] for batch in wanted]
        # All is read before the first collective, so that the run can be saved after a fault.
        with self.ranks.failing_together():
            # So few are read that starting workers would take longer.
            batches = list(self._batches(self._validation, padded, workers=0))
        total, scored = torch.zeros((), dtype=torch.float64, device=self.device), 0
        for positions, batch in zip(wanted, batches, strict=True):
            unpadded = len([position for position in positions if position < count])
            total += model(batch)[:unpadded].sum()
            scored += unpadded
        loss, stretches = self.ranks.sum([total.item(), scored])
        sequences = round(stretches / layout.context_parallel_size)
        return Evaluation({"loss": loss / stretches}, sequences)

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, Llama)
        weights.save(model, folder if self.ranks.is_main else None)
