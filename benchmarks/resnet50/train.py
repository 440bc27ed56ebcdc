"""What ResNet-50 gives the loop."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from trainmark.benchmarks.resnet50 import dali
from trainmark.benchmarks.resnet50.model import (
    COMPILABLE_PARTS,
    BottleneckNetwork,
    build_classifier,
    build_pretrained,
)
from trainmark.benchmarks.resnet50.recipe import ImageRecipe, ResNetRecipe
from trainmark.data.extent import Extent
from trainmark.data.images.dataset import Dataset, count_classes, numbered_classes, open_dataset
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.loader import Batch, Batches, ImageLoader, synthetic_images
from trainmark.data.images.sets import ImageSet
from trainmark.data.images.transform import Transform
from trainmark.data.weights.reading import load_exactly, locate_weights, read_weights
from trainmark.errors import InputError
from trainmark.plan.departures import TRAINED_WEIGHTS
from trainmark.train.optimizers import Lars, split_by_decay, split_for_l2_penalty
from trainmark.train.workload import DataSummary, Evaluation, Tunable, Workload

RecipeT = TypeVar("RecipeT", bound=ImageRecipe)


class ImageClassification(Workload[RecipeT, Batch]):
    auto_tuning = Tunable(operators=True, memory_format=True, compile=True, cuda_graphs=True)
    #: In label order: those that loaded weights name, and those of this run.
    _trained_classes: tuple[str, ...] = ()
    _classes: tuple[str, ...] = ()

    def build_model(self) -> nn.Module:
        torch.backends.cudnn.benchmark = True
        self._outputs = max(self.recipe.num_classes, self._count_classes())
        if source := self.plan.options.weights:
            model = self._load_model(source)
            self.departures.append(TRAINED_WEIGHTS)
        else:
            model = build_classifier(self.recipe.model, self._outputs)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    def _count_classes(self) -> int:
        return count_classes(self.plan.data)

    def _load_model(self, source: str | Path) -> nn.Module:
        if source == "torchvision":
            self._outputs = 1000
            return build_pretrained(self.recipe.model)
        tensors, metadata = read_weights(locate_weights(source))
        self._trained_classes = tuple(json.loads(metadata.get("classes", "[]")))
        if self.purpose == "evaluate" and "fc.weight" in tensors:
            self._outputs = len(tensors["fc.weight"])
        self._outputs = int(metadata.get("outputs", self._outputs))
        model = build_classifier(self.recipe.model, self._outputs)
        load_exactly(model, tensors, source)
        return model

    def compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        if isinstance(model, BottleneckNetwork):
            return COMPILABLE_PARTS
        return super().compilable_parts(model)

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        return synthetic_images(self, batch_size, self.recipe.image_size, self._outputs, number)

    def open_data(self) -> DataSummary:
        self._data, summary = self.ranks.from_main(self._index)
        data, recipe = self._data, self.recipe
        # The weights must not claim ImageNet's order for outputs that learn another.
        self._classes = numbered_classes(self._outputs) if data.is_renumbered else data.classes
        for warning in (*data.gaps, *data.warnings):
            self.note(f"Warning: {warning}")
        self._transform = Transform(recipe.image_size, recipe.eval_resize, recipe.min_crop_area)
        return summary

    def _index(self) -> tuple[Dataset, DataSummary]:
        data = self._open_dataset(with_train=self.purpose != "evaluate")
        if self.purpose == "evaluate" and not self._trained_classes:
            self._check_foreign_labels(data.classes)
        fingerprint = "-".join(part.fingerprint() for part in (data.train, data.val) if part)
        train_samples = len(data.train) if data.train else 0
        return data, DataSummary(
            train_samples, len(data.val or ()), fingerprint, data.unofficial_because
        )

    def find_data(self) -> Dataset:
        """Open the data as a run would, without building the model."""
        self._outputs = max(self.recipe.num_classes, self._count_classes())
        return self._open_dataset(with_train=True)

    def _open_dataset(self, with_train: bool) -> Dataset:
        return open_dataset(self.plan.data, self._outputs, with_train, self._trained_classes)

    def _check_foreign_labels(self, classes: tuple[str, ...]) -> None:
        """Weights that do not name their classes must leave no doubt about the order."""
        is_certain = classes in ((), imagenet_synsets(), numbered_classes(self._outputs))
        if not is_certain and (len(classes) != self._outputs or self._outputs == 1000):
            raise InputError(
                f"The weights have {self._outputs:,} unnamed outputs, which cannot be matched to "
                f"the {len(classes):,} classes of the data. Name the class folders by ImageNet id "
                "(n01440764) or by output number (0, 1, ...)."
            )

    def _loader(self, images: ImageSet) -> ImageLoader:
        return ImageLoader(self, images, self._transform, dali.pipeline)

    def train_batches(self, first: int) -> Batches:
        assert self._data.train is not None
        return self._loader(self._data.train).training(first)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits = model(self._arranged(batch.images)).float()
        smoothing = self.recipe.label_smoothing
        return functional.cross_entropy(logits, batch.labels, label_smoothing=smoothing)

    def warm_up_evaluation(self, model: nn.Module) -> None:
        model(self._arranged(self.synthetic_batch(self.plan.eval_batch_size, 0).images))

    def evaluate(self, model: nn.Module) -> Evaluation:
        assert self._data.val is not None
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        with closing(self._loader(self._data.val).evaluation()) as batches:
            for images, labels in batches:
                logits = model(self._arranged(self._padded(images)))[: len(labels)].float()
                totals[0] += len(labels)
                totals[1] += (logits.argmax(dim=1) == labels).sum()
                totals[2] += functional.cross_entropy(logits, labels, reduction="sum")
        samples, correct, loss = self.ranks.sum(totals)
        return Evaluation({"top1": correct / samples, "loss": loss / samples}, int(samples))

    def _padded(self, images: torch.Tensor) -> torch.Tensor:
        """A last, short batch would be tuned or compiled anew on the clock."""
        missing = self.plan.eval_batch_size - len(images)
        if not missing or (self.device.type == "cpu" and not self.plan.compile):
            return images
        return functional.pad(images, (0, 0, 0, 0, 0, 0, 0, missing))

    def _arranged(self, images: torch.Tensor) -> torch.Tensor:
        return images.contiguous(memory_format=self.image_memory_format)

    def weights_metadata(self) -> dict[str, str]:
        return {
            "classes": json.dumps(self._classes or self._trained_classes),
            "outputs": str(self._outputs),
        }

    def stored_samples(self, count: int) -> list[Extent]:
        return self._data.train.extents(count) if self._data.train else []


class ResNet(ImageClassification[ResNetRecipe]):
    def build_optimizer(self, model: nn.Module) -> Optimizer:
        recipe = self.recipe
        if recipe.optimizer == "sgd" and recipe.l2_penalty:
            groups = split_for_l2_penalty(model, recipe.weight_decay)
        else:
            groups = split_by_decay(model.parameters(), recipe.weight_decay)
        trust = 0.001 if recipe.optimizer == "lars" else None
        return Lars(groups, recipe.learning_rate, recipe.momentum, trust)
