"""What a plain classifier gives the loop."""

from dataclasses import replace
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from trainmark.benchmarks.classifier.recipe import ClassifierRecipe
from trainmark.benchmarks.resnet50.train import ImageClassification
from trainmark.data.images import folders
from trainmark.data.images.dataset import Dataset, open_splits
from trainmark.data.images.loader import Batches
from trainmark.data.images.sets import split_off
from trainmark.errors import InputError
from trainmark.train.optimizers import Lamb, Sgd, split_by_decay


class Classifier(ImageClassification[ClassifierRecipe]):
    def build_optimizer(self, model: nn.Module) -> Optimizer:
        recipe = self.recipe
        if recipe.optimizer == "lamb":
            return Lamb(
                split_by_decay(model.parameters(), recipe.weight_decay), recipe.learning_rate
            )
        everything = [{"params": list(model.parameters()), "weight_decay": recipe.weight_decay}]
        return Sgd(everything, recipe.learning_rate, recipe.momentum)

    def _count_classes(self) -> int:
        folder = self.recipe.train_folder
        return len(folders.class_folders(Path(folder))) if folder else super()._count_classes()

    def _open_dataset(self, with_train: bool) -> Dataset:
        recipe = self.recipe
        train, val = (
            Path(own) if own else None for own in (recipe.train_folder, recipe.eval_folder)
        )
        if not (train or val) and (self.plan.data or self.plan.options.quick):
            return super()._open_dataset(with_train)
        is_split = val is None and recipe.train_share < 1
        if train is None and (with_train or val is None):
            raise InputError(
                "No training images are named. Add --data, --set train_folder or --quick."
            )
        if not (val or is_split) and recipe.engine.evaluate:
            raise InputError(
                "Nothing is left to evaluate on. Set eval_folder, or train_share below 1."
            )
        either = val or train
        assert either is not None
        data = open_splits(train, either, either, self._outputs, with_train, self._trained_classes)
        if val:
            return data
        assert data.val is not None
        if not is_split:
            return replace(data, val=None)
        kept, held_out = split_off(data.val, round(len(data.val) * (1 - recipe.train_share)))
        return replace(data, train=kept if with_train else None, val=held_out)

    def train_batches(self, first: int) -> Batches:
        assert self._data.train is not None
        return self._loader(self._data.train).training(first, self.recipe.augment)
