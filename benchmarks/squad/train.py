"""How BERT is fine-tuned on SQuAD: the model, its optimizer, data, loss and evaluation.

The hyperparameters are in benchmark.toml, and the learning-rate schedule is in recipe.py.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Tunable, Workload
from trainmark.benchmarks.bert import weights
from trainmark.benchmarks.bert.architectures import architecture_of, hub_name
from trainmark.benchmarks.bert.dali import deliver
from trainmark.benchmarks.bert.layer import encoder_layer
from trainmark.benchmarks.bert.vocabulary import find_vocabulary
from trainmark.benchmarks.squad.answers import Answer, best_answer, write_answers
from trainmark.benchmarks.squad.data import GENERATED, check_has_data, load_split
from trainmark.benchmarks.squad.features import Windows, cached_windows
from trainmark.benchmarks.squad.model import AnsweringBert, ForeignModel, span_loss
from trainmark.benchmarks.squad.questions import QuestionSet
from trainmark.benchmarks.squad.recipe import SquadRecipe
from trainmark.benchmarks.squad.scoring import score
from trainmark.data.text.packing import (
    Batch,
    HostBatch,
    Ints,
    balanced_share,
    longest_first,
    pack,
    place,
    sizes_around,
)
from trainmark.errors import InputError
from trainmark.train.optimizers import AdamW, split_by_decay

_PRETRAINING_HEADS = ("cls.", "bert.pooler.")
# A log-normal fit to the windows of SQuAD 1.1.
_MEDIAN_LENGTH, _LENGTH_SPREAD = 162, 0.36


class BertAdam(AdamW):
    """AdamW without bias correction, as BERT is fine-tuned."""

    # This late, both corrections are exactly 1, so the fused kernel serves.
    initial_step = 2.0**30


class Squad(Workload[SquadRecipe, Batch]):
    auto_tuning = Tunable(operators=True, compile=True, compiles_by_layer=True)
    output_file_names = ("predictions.json", "nbest_predictions.json", "null_odds.json")
    _foreign_tokenizer: Any = None
    _answers: dict[str, Answer] | None = None

    def build_model(self) -> nn.Module:
        recipe, source = self.recipe, self.plan.options.weights
        has_data = not recipe.engine.synthetic_samples and self.purpose != "measure"
        if has_data:
            check_has_data(self.plan)
        if source is None and self.purpose == "train" and recipe.starts_from_pretrained():
            architecture_of(recipe.model)
            source = self.plan.starting_weights or hub_name(recipe.model)
        self._source = source
        config = weights.read_config(source) if source else {}
        if source and self.purpose == "evaluate" and config.get("model_type", "bert") != "bert":
            foreign = ForeignModel(source)
            self._foreign_tokenizer, self.model_name = foreign.tokenizer, str(source)
            self._check_length(config.get("max_position_embeddings", recipe.max_length))
            return foreign.to(self.device)

        pretrained = weights.read_pretrained(source) if source else None
        is_explicit = self.plan.options.model is not None
        self._architecture = weights.choose_architecture(recipe.model, is_explicit, pretrained)
        self.model_name = self._architecture.name
        self._check_length(self._architecture.max_position_embeddings)
        if pretrained:
            heads = [name for name in pretrained.tensors if name.startswith(_PRETRAINING_HEADS)]
            for name in heads:
                del pretrained.tensors[name]
        activation = config.get("hidden_act", "gelu")
        with self.device:
            stock = weights.build_stock(
                "BertForQuestionAnswering", self._architecture, recipe.dropout, activation
            )
        model = AnsweringBert(stock, in_fp8=self.plan.precision == "fp8")
        may_be_new = self.purpose != "evaluate"
        weights.initialise(model, pretrained, lambda name: may_be_new and "qa_outputs" in name)
        self._vocabulary = None
        if has_data or self.plan.data:
            self._vocabulary = find_vocabulary(recipe, source)
            weights.check_fits(self._architecture, self._vocabulary)
        return model

    def _check_length(self, positions: int) -> None:
        if self.recipe.max_length > positions:
            raise InputError(
                f"The model has {positions} positions. Use --set max_length={positions}."
            )

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        groups = split_by_decay(model.parameters(), self.recipe.weight_decay)
        return BertAdam(groups, self.recipe.learning_rate)

    def compile(self, model: nn.Module) -> None:
        if isinstance(model, AnsweringBert):
            model.compile_layers()
        else:
            model.compile(dynamic=True)

    def compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        return {encoder_layer.name: self.compile}

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        random, longest = np.random.default_rng([number, self.ranks.rank]), self.recipe.max_length
        drawn = random.lognormal(np.log(_MEDIAN_LENGTH * longest / 384), _LENGTH_SPREAD, batch_size)
        lengths = np.sort(drawn.clip(4, longest).astype(int))[::-1]
        tokens = [random.integers(1, self._architecture.vocab_size, int(n)) for n in lengths]
        segments = [np.arange(length) > length // 12 for length in lengths]
        answers = random.integers(lengths).repeat(2)
        return place(pack(tokens, segments, self.device.type, {"answers": answers}), self.device)

    def extra_warm_up_batches(self) -> Iterator[Batch]:
        return (self.synthetic_batch(size, 0) for size in sizes_around(self.plan.batch_size))

    def open_data(self) -> DataSummary:
        self._train, self._dev, self._questions, summary = self.ranks.from_main(self._featurise)
        return summary

    def _featurise(self) -> tuple[Windows | None, Windows | None, QuestionSet, DataSummary]:
        tokenizer = self._foreign_tokenizer
        if tokenizer is None:
            tokenizer = (self._vocabulary or find_vocabulary(self.recipe, self._source)).tokenizer()
        tokenizer.encode_special_tokens = True  # "[SEP]" in a context is only text
        is_scored = self.recipe.engine.evaluate or self.purpose == "evaluate"
        dev = load_split(self.plan, "dev") if is_scored else QuestionSet("", ())
        train, fingerprint = None, ""
        details: dict[str, Any] = {"source": dev.source} if dev.source == GENERATED else {}
        if self.purpose != "evaluate":
            questions, problems = load_split(self.plan, "train").with_true_offsets()
            if problems:
                raise InputError(
                    f"{problems[0]} Correct it; `trainmark data check` names all such."
                )
            for split in (questions, dev):
                split.check_version(self.recipe.version)
            train, details["features_cached"] = cached_windows(
                questions, tokenizer, self.recipe, training=True
            )
            details["train_questions"] = len(questions)
            fingerprint = f"{questions.fingerprint}-"
        windows = cached_windows(dev, tokenizer, self.recipe, training=False)[0] if dev else None
        details["eval_sequences"] = len(windows or ())
        summary = DataSummary(
            len(train or ()), len(dev), fingerprint + dev.fingerprint, "", details
        )
        return train, windows, dev, summary

    def train_batches(self, first: int) -> Generator[Batch, None, None]:
        windows, ranks = self._train, self.ranks
        assert windows is not None
        order, lengths = self.sample_order(len(windows)), np.diff(windows.starts)
        size = self.plan.batch_size * ranks.world_size
        drawn = (order.between(number * size, size) for number in itertools.count(first))
        shares = (
            rows[balanced_share(lengths[rows], ranks.rank, ranks.world_size)] for rows in drawn
        )
        return deliver(
            (self._pack(windows, rows) for rows in shares), self.plan.loader, self.device
        )

    def _pack(self, windows: Windows, rows: Ints) -> HostBatch:
        tokens = [windows.tokens[windows.of(row)] for row in rows]
        segments = [windows.segments[windows.of(row)] for row in rows]
        return pack(tokens, segments, self.device.type, {"answers": windows.answers[rows].ravel()})

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        return span_loss(model(batch), batch)

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self.synthetic_batch(self.plan.eval_batch_size, 0))

    def evaluate(self, model: nn.Module) -> Evaluation:
        questions = self._questions
        assert self._dev is not None
        may_abstain = questions.has_unanswerable or self.recipe.version == "2.0"
        of_this_rank = []
        for number, logits in self._logits_by_question(model).items():
            question = questions.questions[number]
            answer = best_answer(question.context, self._dev, logits, self.recipe, may_abstain)
            of_this_rank.append((question.id, answer))
        answers = [pair for share in self.ranks.gather(of_this_rank) for pair in share]
        self._answers = dict(answers)
        if self.purpose == "evaluate":
            self._write_answers()
        return Evaluation(
            score(questions, {key: answer.text for key, answer in answers}), len(answers)
        )

    def _logits_by_question(self, model: nn.Module) -> dict[int, list[tuple[int, Any]]]:
        """Run the model on this rank's questions, and return the logits of each one's windows.

        All windows of a question stay on one rank. Sorting by length leaves little padding.
        """
        windows, size = self._dev, self.plan.eval_batch_size
        assert windows is not None
        lengths = np.diff(windows.starts)
        rows = np.flatnonzero(windows.questions % self.ranks.world_size == self.ranks.rank)
        if not len(rows):
            return {}
        rows = rows[longest_first(lengths[rows])]
        packed = (self._pack(windows, rows[at : at + size]) for at in range(0, len(rows), size))
        with closing(deliver(packed, self.plan.loader, self.device)) as batches:
            flat = torch.cat([model(batch).float() for batch in batches]).cpu().numpy()
        found = defaultdict(list)
        for row, logits in zip(rows, np.split(flat, np.cumsum(lengths[rows])[:-1]), strict=True):
            found[int(windows.questions[row])].append((int(row), logits))
        return found

    def _write_answers(self) -> None:
        if not (self.output_folder and self._answers):
            return
        answers = {item.id: self._answers[item.id] for item in self._questions.questions}
        write_answers(answers, self.output_folder)

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, AnsweringBert)
        self._write_answers()
        weights.save_folder(model, self._vocabulary, folder)
