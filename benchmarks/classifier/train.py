"""How a general image classifier is trained: as ResNet-50 is, but for what stands here.

The model, loss and evaluation are in benchmarks/resnet50/train.py. The learning-rate schedule is
`learning_rate_at` in this folder's recipe.py.
"""

from functools import cached_property

from torch import nn
from torch.optim import Optimizer

from trainmark import Schedule
from trainmark.benchmarks.classifier.data import count_outputs, open_images
from trainmark.benchmarks.classifier.recipe import ClassifierRecipe
from trainmark.benchmarks.resnet50.train import ResNet
from trainmark.data.images.dataset import Dataset
from trainmark.data.images.loader import Batches
from trainmark.train.optimizers import Lamb, Sgd, split_by_decay

_MEASURING_LEARNING_RATE = 1e-5


class Classifier(ResNet):
    """Any classifier of torchvision or timm, trained with SGD or LAMB on the user's folders."""

    # Outside `build_optimizer`, ResNet reads only the keys of `ImageRecipe`, which both share.
    recipe: ClassifierRecipe  # type: ignore[assignment]

    def build_network(self) -> nn.Module:
        if not self.recipe.is_timm:
            return super().build_network()
        from trainmark.benchmarks.classifier.timm_models import build_timm

        return build_timm(self.recipe.model, self.outputs, self.recipe.image_size)

    def adjust_optimizer(self, optimizer: Optimizer, step: int, schedule: Schedule) -> float:
        learning_rate = super().adjust_optimizer(optimizer, step, schedule)
        if self.purpose == "measure" and self.recipe.is_timm:
            # ResNet's learning rate makes many others diverge, and a step costs the same at any.
            for group in optimizer.param_groups:
                group["lr"] = learning_rate = _MEASURING_LEARNING_RATE
        return learning_rate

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
