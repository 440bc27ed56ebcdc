"""Finds a classifier's images, and keeps its outputs matched to their classes."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.nn import functional

from trainmark import DataSummary, Workload
from trainmark.benchmarks.resnet50.model import build_classifier, build_pretrained
from trainmark.benchmarks.resnet50.recipe import ResNetRecipe
from trainmark.data.extent import Extent
from trainmark.data.images.damage import check_dataset
from trainmark.data.images.dataset import Dataset, count_classes, numbered_classes, open_dataset
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.loader import Batch, synthetic_images
from trainmark.data.weights.reading import load_exactly, locate_weights, read_weights
from trainmark.errors import InputError
from trainmark.plan.departures import TRAINED_WEIGHTS
from trainmark.plan.plan import Plan

_IMAGENET_CLASSES = 1000


class LabelledImageWorkload(Workload[ResNetRecipe, Batch]):
    """The part of a classifier's workload that opens the data and the `--weights`."""

    #: The training and validation images, from `open_data` on.
    data: Dataset
    #: The classes that the loaded weights name, in label order.
    trained_classes: tuple[str, ...] = ()
    #: The classes of this run, in label order.
    _classes: tuple[str, ...] = ()

    @cached_property
    def outputs(self) -> int:
        """The number of the model's outputs. Loading weights may set another."""
        return count_outputs(self.plan)

    def open_images(self, with_train: bool) -> Dataset:
        """Index the images on rank 0, with the labels that any loaded weights expect."""
        return open_dataset(self.plan.data, self.outputs, with_train, self.trained_classes)

    def open_data(self) -> DataSummary:
        self.data, summary = self.ranks.from_main(self._index)
        data = self.data
        # The weights must not claim ImageNet's order for outputs that learn another.
        self._classes = numbered_classes(self.outputs) if data.is_renumbered else data.classes
        for warning in data.gaps + data.warnings:
            self.note(f"Warning: {warning}")
        return summary

    def _index(self) -> tuple[Dataset, DataSummary]:
        data = self.open_images(with_train=self.purpose != "evaluate")
        if self.purpose == "evaluate" and not self.trained_classes:
            self._check_foreign_labels(data.classes)
        fingerprint = "-".join(split.fingerprint() for split in (data.train, data.val) if split)
        summary = DataSummary(
            len(data.train or ()), len(data.val or ()), fingerprint, data.unofficial_because
        )
        return data, summary

    def _check_foreign_labels(self, classes: tuple[str, ...]) -> None:
        """Refuse to score weights that name no classes, if the order of the data's is in doubt."""
        if classes in ((), imagenet_synsets(), numbered_classes(self.outputs)):
            return
        if len(classes) != self.outputs or self.outputs == _IMAGENET_CLASSES:
            raise InputError(
                f"The weights have {self.outputs:,} unnamed outputs, which cannot be matched to "
                f"the {len(classes):,} classes of the data. Name the class folders by ImageNet id "
                "(n01440764) or by output number (0, 1, ...)."
            )

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        return synthetic_images(self, batch_size, self.recipe.image_size, self.outputs, number)

    def stored_samples(self, count: int) -> list[Extent]:
        return self.data.train.extents(count) if self.data.train else []

    def padded(self, images: torch.Tensor) -> torch.Tensor:
        """Pad a short evaluation batch, whose new shape would be tuned or compiled on the clock."""
        missing = self.plan.eval_batch_size - len(images)
        if not missing or (self.device.type == "cpu" and not self.plan.compile):
            return images
        return functional.pad(images, (0, 0, 0, 0, 0, 0, 0, missing))

    def build_network(self) -> nn.Module:
        """Build the recipe's network with its library's initial weights."""
        return build_classifier(self.recipe.model, self.outputs)

    def load_trained_model(self, source: str | Path) -> nn.Module:
        """Build the model from `--weights`, and take its outputs and classes from them."""
        self.departures.append(TRAINED_WEIGHTS)
        if source == "torchvision":
            self.outputs = _IMAGENET_CLASSES
            return build_pretrained(self.recipe.model)
        tensors, metadata = read_weights(locate_weights(source))
        self.trained_classes = tuple(json.loads(metadata.get("classes", "[]")))
        if "outputs" in metadata:
            self.outputs = int(metadata["outputs"])
        elif self.purpose == "evaluate" and "fc.weight" in tensors:
            self.outputs = len(tensors["fc.weight"])
        model = self.build_network()
        load_exactly(model, tensors, source)
        return model

    def weights_metadata(self) -> dict[str, str]:
        return {
            "classes": json.dumps(self._classes or self.trained_classes),
            "outputs": str(self.outputs),
        }


def count_outputs(plan: Plan) -> int:
    """Return the recipe's number of classes, or the data's if it has more."""
    return max(cast(ResNetRecipe, plan.recipe).num_classes, count_classes(plan.data))


def check_data(plan: Plan) -> dict[str, Any]:
    """Decode every image that a run would read, and name all that are bad (`data check`)."""
    return check_dataset(open_dataset(plan.data, count_outputs(plan)), plan.options.workers)
