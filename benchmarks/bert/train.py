"""How BERT is pretrained: the model, its optimizer, data, loss and evaluation.

The hyperparameters are in benchmark.toml, and the learning-rate schedule is in recipe.py.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Tunable, Workload
from trainmark.benchmarks.bert import weights
from trainmark.benchmarks.bert.data import find_corpus, packaged_corpus
from trainmark.benchmarks.bert.layer import encoder_layer
from trainmark.benchmarks.bert.loader import (
    Batches,
    SequenceLoader,
    pack_samples,
    synthetic_lengths,
    synthetic_sample,
)
from trainmark.benchmarks.bert.model import PretrainingModel
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.shards import Shard, open_shard
from trainmark.benchmarks.bert.vocabulary import find_vocabulary, local_vocabulary
from trainmark.data.extent import Extent
from trainmark.data.text.packing import Batch, place, sizes_around
from trainmark.plan.departures import (
    Departure,
    DepartureCode,
)
from trainmark.train.optimizers import Lamb, split_by_decay

_PROBED_BYTES = 32 << 20


class Bert(Workload[BertRecipe, Batch]):
    """BERT pretraining from MLPerf's checkpoint, by masked tokens and next-sentence prediction."""

    auto_tuning = Tunable(operators=True, compile=True, compiles_by_layer=True)

    def build_model(self) -> nn.Module:
        recipe, source = self.recipe, self._weights_source()
        pretrained = weights.read_pretrained(source) if source else None
        self._architecture = weights.choose_architecture(
            recipe.model, self.plan.options.model is not None, pretrained
        )
        self.model_name = self._architecture.name
        self._vocabulary = local_vocabulary(recipe, source)
        weights.check_fits(self._architecture, self._vocabulary)
        is_official = (
            pretrained and pretrained.is_mlperf_checkpoint and self.model_name == recipe.model
        )
        if not (is_official or self.plan.options.quick):
            self.departures.append(
                Departure(
                    DepartureCode.UNOFFICIAL_WEIGHTS,
                    "the run does not start from MLPerf's checkpoint, as `data fetch` or "
                    "`data prepare` converts it after verifying its checksum",
                )
            )
        # The reference computes GELU in its tanh form, whatever its config file says.
        with self.device:
            stock = weights.build_stock(
                "BertForPreTraining", self._architecture, recipe.dropout, "gelu_pytorch_tanh"
            )
        model = PretrainingModel(stock, in_fp8=self.plan.precision == "fp8")
        weights.initialise(model, pretrained, is_new=lambda name: False)
        return model

    def _weights_source(self) -> str | Path | None:
        options, data = self.plan.options, self.plan.data
        if options.weights or options.quick or data is None or self.purpose == "measure":
            return options.weights
        # MLPerf's checkpoint fits no other model.
        fits = self.recipe.model == self.plan.benchmark.recipe(quick=False).model
        if (found := self.plan.starting_weights) and fits and self.recipe.starts_from_pretrained():
            self.note(f"Starting from {found}.")
            return found
        self.note("Starting from random weights.")
        return None

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        recipe = self.recipe
        groups = split_by_decay(model.parameters(), recipe.weight_decay)
        return Lamb(groups, recipe.learning_rate, (recipe.beta_1, recipe.beta_2), recipe.epsilon)

    def compile(self, model: nn.Module) -> None:
        assert isinstance(model, PretrainingModel)
        model.compile_layers()

    def compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        return {encoder_layer.name: self.compile}

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        random, sizes = np.random.default_rng([number, self.ranks.rank]), self._architecture
        longest = min(self.recipe.max_length, sizes.max_position_embeddings)
        samples = [
            synthetic_sample(length, sizes.vocab_size, self.recipe.max_predictions, random)
            for length in synthetic_lengths(batch_size, longest, random)
        ]
        return place(pack_samples(samples, self.device.type), self.device)

    def extra_warm_up_batches(self) -> Iterator[Batch]:
        return (self.synthetic_batch(size, 0) for size in sizes_around(self.plan.batch_size))

    def open_data(self) -> DataSummary:
        root, with_train = self.plan.data, self.purpose != "evaluate"
        if root is None:
            vocabulary = find_vocabulary(self.recipe, self.plan.options.weights)
            corpus = packaged_corpus(self.recipe, vocabulary, with_train)
        else:
            corpus = self.ranks.from_main(lambda: find_corpus(root, with_train))
        corpus.check_vocabulary(self._architecture.vocab_size, self._vocabulary)
        self._corpus = corpus
        estimate = self.ranks.from_main(corpus.estimated_train_samples)
        train_samples = estimate or self._count(corpus.train)
        eval_samples = self._count(corpus.eval)
        return DataSummary(
            train_samples,
            eval_samples,
            self.ranks.from_main(corpus.fingerprint),
            corpus.unofficial_because(train_samples, eval_samples),
            {"train_shards": len(corpus.train), "train_samples_estimated": bool(estimate)},
        )

    def _count(self, sources: Sequence[Path | Shard]) -> int:
        """Count the sequences in the shards, each rank a share of them."""
        share = sources[self.ranks.rank :: self.ranks.world_size]
        return int(self.ranks.sum([sum(len(open_shard(source)) for source in share)])[0])

    def stored_samples(self, count: int) -> list[Extent]:
        """Return the start of a few shards, since they are read ahead whole and not by row."""
        extents = []
        for path in self._corpus.train[self.ranks.rank :: self.ranks.world_size][:4]:
            if isinstance(path, Path):
                size = path.stat().st_size
                length = min(size, _PROBED_BYTES)
                extents.append(Extent(path, 0, length, len(open_shard(path)) * length / size))
        return extents

    def train_batches(self, first: int) -> Batches:
        return SequenceLoader(self, self._corpus.train, self._architecture).training(first)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        token_logits, next_logits = model(batch)
        labels = batch["masked_labels"]
        summed = functional.cross_entropy(token_logits.float(), labels, reduction="sum")
        next_loss = functional.cross_entropy(next_logits.float(), batch["next_labels"])
        return summed / (len(labels) + 1e-5) + next_loss

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0))

    def evaluate(self, model: nn.Module) -> Evaluation:
        totals = torch.zeros(4, dtype=torch.float64, device=self.device)
        loader = SequenceLoader(self, self._corpus.eval, self._architecture)
        with closing(loader.evaluation()) as batches:
            for batch in batches:
                logits, labels = model(batch)[0].float(), batch["masked_labels"]
                totals[0] += len(batch["lengths"])
                totals[1] += len(labels)
                totals[2] += (logits.argmax(dim=1) == labels).sum()
                totals[3] += functional.cross_entropy(logits, labels, reduction="sum")
        samples, masked, correct, loss = self.ranks.sum(totals)
        masked = max(masked, 1)
        return Evaluation(
            {"masked_lm_accuracy": correct / masked, "loss": loss / masked}, int(samples)
        )

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, PretrainingModel)
        weights.save_folder(model, self._vocabulary, folder)
