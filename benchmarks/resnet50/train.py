"""How ResNet-50 is trained: the model, its optimizer, augmentation, loss and evaluation.

The hyperparameters are in benchmark.toml. The learning-rate schedule is `learning_rate_at` in
recipe.py, which the shared loop (trainmark/train/loop.py) applies before each update.
"""

from collections.abc import Callable, Mapping
from contextlib import closing

import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.optim import Optimizer

from trainmark import Evaluation, Tunable
from trainmark.benchmarks.resnet50 import dali
from trainmark.benchmarks.resnet50.data import LabelledImageWorkload
from trainmark.benchmarks.resnet50.lars import Lars, split_for_l2_penalty
from trainmark.benchmarks.resnet50.model import COMPILABLE_PARTS, BottleneckNetwork
from trainmark.data.images.loader import Batch, Batches, ImageLoader
from trainmark.data.images.sets import ImageSet
from trainmark.data.images.transform import Transform
from trainmark.train.optimizers import split_by_decay


class ResNet(LabelledImageWorkload):
    """ResNet-50 v1.5 on ImageNet, trained as the MLPerf reference trains it."""

    def build_model(self) -> nn.Module:
        # All batches have one shape, so cuDNN may time its algorithms once and keep the fastest.
        torch.backends.cudnn.benchmark = True
        if self.plan.options.weights:
            model = self.load_trained_model(self.plan.options.weights)
        else:
            model = self.build_network()
            self.initialise(model)
        return model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]

    @staticmethod
    def initialise(model: nn.Module) -> None:
        """Give a ResNet the reference's initial weights. Other networks keep torchvision's."""
        if not isinstance(model, torchvision.models.ResNet):
            return
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.01)
                nn.init.zeros_(module.bias)

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Build LARS, or with `optimizer = "sgd"` the same update without its trust ratio."""
        recipe = self.recipe
        if recipe.optimizer == "sgd" and recipe.l2_penalty:
            # The reference's SGD decays all but the batch norm layers, through an L2 loss.
            groups = split_for_l2_penalty(model, recipe.weight_decay)
        else:
            # Biases and batch norm parameters are excluded from weight decay and the trust ratio.
            groups = split_by_decay(model.parameters(), recipe.weight_decay)
        trust = 0.001 if recipe.optimizer == "lars" else None
        return Lars(groups, recipe.learning_rate, recipe.momentum, trust)

    def loader(self, images: ImageSet) -> ImageLoader:
        """Return a loader of normalised images, which uses DALI (dali.py) or PIL.

        Training takes a random crop with an aspect ratio from 3:4 to 4:3, resizes it, and flips it
        half of the time. Evaluation resizes the shorter side, and takes the centre.
        """
        transform = Transform(
            size=self.recipe.image_size,
            eval_resize=self.recipe.eval_resize,
            min_crop_area=self.recipe.min_crop_area,
        )
        return ImageLoader(self, images, transform, dali.pipeline)

    def train_batches(self, first: int) -> Batches:
        assert self.data.train is not None
        return self.loader(self.data.train).training(first, augment=True)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        logits = self._logits(model, batch.images).float()
        return functional.cross_entropy(
            logits, batch.labels, label_smoothing=self.recipe.label_smoothing
        )

    def evaluate(self, model: nn.Module) -> Evaluation:
        """Return the top-1 accuracy and the unsmoothed loss over the whole validation set."""
        assert self.data.val is not None
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        with closing(self.loader(self.data.val).evaluation()) as batches:
            for images, labels in batches:
                logits = self._logits(model, self.padded(images))[: len(labels)].float()
                totals[0] += len(labels)
                totals[1] += (logits.argmax(dim=1) == labels).sum()
                totals[2] += functional.cross_entropy(logits, labels, reduction="sum")
        samples, correct, loss = self.ranks.sum(totals)
        return Evaluation({"top1": correct / samples, "loss": loss / samples}, int(samples))

    # The rest is about speed alone: what the warm-up may try before the clock starts.

    auto_tuning = Tunable(operators=True, memory_format=True, compile=True, cuda_graphs=True)

    def compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        if isinstance(model, BottleneckNetwork):
            return COMPILABLE_PARTS
        return super().compilable_parts(model)

    def warm_up_evaluation(self, model: nn.Module) -> None:
        self._logits(model, self.synthetic_batch(self.plan.eval_batch_size, 0).images)

    def _logits(self, model: nn.Module, images: torch.Tensor) -> torch.Tensor:
        """Run the model on images in the memory format that the warm-up found fastest."""
        logits: torch.Tensor = model(images.contiguous(memory_format=self.image_memory_format))
        return logits
