"""How a general image classifier is trained: as ResNet-50 is, but for what stands here.

The model, loss and evaluation are in benchmarks/resnet50/train.py. The learning-rate schedule is
`learning_rate_at` in this folder's recipe.py.
"""

from functools import cached_property

from torch import nn
from torch.optim import Optimizer

from trainmark.benchmarks.classifier.data import count_outputs, open_images
from trainmark.benchmarks.classifier.recipe import ClassifierRecipe
from trainmark.benchmarks.resnet50.train import ResNet
from trainmark.data.images.dataset import Dataset
from trainmark.data.images.loader import Batches
from trainmark.train.optimizers import Lamb, Sgd, split_by_decay


class Classifier(ResNet):
    """Any torchvision classifier, trained with SGD or LAMB on folders of the user's choice."""

    # Outside `build_optimizer`, ResNet reads only the keys of `ImageRecipe`, which both share.
    recipe: ClassifierRecipe  # type: ignore[assignment]

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        recipe = self.recipe
        if recipe.optimizer == "lamb":
            groups = split_by_decay(model.parameters(), recipe.weight_decay)
            return Lamb(groups, recipe.learning_rate)
        everything = [{"params": list(model.parameters()), "weight_decay": recipe.weight_decay}]
        return Sgd(everything, recipe.learning_rate, recipe.momentum)

    def train_batches(self, first: int) -> Batches:
        assert self.data.train is not None
        return self.loader(self.data.train).training(first, self.recipe.augment)

    @cached_property
    def outputs(self) -> int:
        return count_outputs(self.plan)

    def open_images(self, with_train: bool) -> Dataset:
        return open_images(self.plan, self.outputs, with_train, self.trained_classes)
