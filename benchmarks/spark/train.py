"""How SparK is trained: the model, its optimizer, masking, loss and evaluation.

The hyperparameters are in benchmark.toml, and the learning-rate schedule is `learning_rate_at` in
recipe.py.
"""

from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.optim import Optimizer

from trainmark import DataSummary, Evaluation, Tunable, Workload
from trainmark.benchmarks.spark import dali
from trainmark.benchmarks.spark.data import open_images, shard_gaps
from trainmark.benchmarks.spark.model import Mask, MaskedAutoencoder, reconstruction_loss
from trainmark.benchmarks.spark.outputs import PretrainLog, draw_examples, write_appendix
from trainmark.benchmarks.spark.recipe import SparkRecipe
from trainmark.data.extent import Extent
from trainmark.data.images.loader import Batch, Batches, ImageLoader, synthetic_images
from trainmark.data.images.transform import Transform
from trainmark.data.prefetch import to_device
from trainmark.data.sampling import evaluation_batches
from trainmark.data.weights.reading import load_exactly, locate_weights, read_weights, write_weights
from trainmark.plan.recipe import Schedule
from trainmark.train.optimizers import Lamb, split_by_decay

_BETAS = (0.9, 0.95)


class Spark(Workload[SparkRecipe, Batch]):
    """Pretrains ResNet-50 to predict the patches of an image that are hidden from it."""

    auto_tuning = Tunable(operators=True, memory_format=True, compile=True, has_collectives=True)
    output_file_names = ("appendix.json", "reconstructions.png", "pretrain_log.txt")
    _log: PretrainLog | None = None
    _picture: Image.Image | None = None
    #: The epochs that are done at the end of the current step.
    _epoch: float = 0

    def build_model(self) -> nn.Module:
        torch.backends.cudnn.benchmark = True
        model = MaskedAutoencoder(self.recipe)
        # The epoch's summed loss and its batches. As a buffer it is checkpointed with the rest.
        model.register_buffer("epoch_loss", torch.zeros(2, dtype=torch.float64))
        if source := self.plan.options.weights:
            load_exactly(model, read_weights(locate_weights(source))[0], source)
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._epoch_loss = model.get_buffer("epoch_loss").zero_()
        return model

    def build_optimizer(self, model: nn.Module) -> Optimizer:
        groups = split_by_decay(model.parameters(), self.recipe.weight_decay)
        return Lamb(groups, self.recipe.learning_rate, _BETAS)

    def adjust_optimizer(self, optimizer: Optimizer, step: int, schedule: Schedule) -> float:
        optimizer.param_groups[0]["weight_decay"] = self.recipe.weight_decay_at(step, schedule)
        self._epoch = self.recipe.epoch_number(step + 1, schedule)
        if self._log:
            self._log.start_at(self.recipe.epoch_number(step, schedule))
        return super().adjust_optimizer(optimizer, step, schedule)

    def synthetic_batch(self, batch_size: int, number: int) -> Batch:
        return synthetic_images(self, batch_size, self.recipe.image_size, 1, number)

    def open_data(self) -> DataSummary:
        recipe = self.recipe
        self._train, self._val = self.ranks.from_main(lambda: open_images(self.plan.data, recipe))
        if self.ranks.is_main:
            for gap in shard_gaps(self.plan.data):
                self.note(f"Warning: {gap}")
        self._transform = Transform(
            recipe.image_size, recipe.image_size, recipe.min_crop_area, bicubic=True
        )
        if self.output_folder and self.purpose == "train":
            self._log = PretrainLog(self.output_folder, recipe.epochs)
        fingerprint = self.ranks.from_main(
            lambda: f"{self._train.fingerprint()}-{self._val.fingerprint()}"
        )
        return DataSummary(len(self._train), len(self._val), fingerprint)

    def stored_samples(self, count: int) -> list[Extent]:
        return self._train.extents(count)

    def train_batches(self, first: int) -> Batches:
        return ImageLoader(self, self._train, self._transform, dali.pipeline).training(first)

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        keys = torch.rand(len(batch.images), self.recipe.patches, device=self.device)
        mask = Mask(keys, self.recipe.visible_patches, self.image_memory_format)
        loss = reconstruction_loss(model(batch.images, mask), batch.images, mask)
        self._epoch_loss += torch.stack([loss.detach(), torch.ones_like(loss)])
        return loss

    def evaluate(self, model: nn.Module) -> Evaluation:
        """Return the held-out loss. Each image always gets the same mask."""
        recipe, ranks = self.recipe, self.ranks
        share = evaluation_batches(
            len(self._val), self.plan.eval_batch_size, ranks.rank, ranks.world_size
        )
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        loader = ImageLoader(self, self._val, self._transform, dali.pipeline)
        with closing(loader.evaluation()) as batches:
            for indices, (images, _) in zip(share, batches, strict=True):
                keys = np.stack(
                    [np.random.default_rng(index).random(recipe.patches) for index in indices]
                )
                mask = Mask(
                    to_device(keys, self.device), recipe.visible_patches, self.image_memory_format
                )
                predicted = model(images, mask)
                totals[0] += len(images)
                totals[1] += len(images) * reconstruction_loss(predicted, images, mask)
                zeros = torch.zeros_like(predicted)
                totals[2] += len(images) * reconstruction_loss(zeros, images, mask)
                if ranks.is_main and indices is share[0]:
                    self._picture = draw_examples(images, predicted, mask)
        samples, loss, zero_loss = ranks.sum(totals)
        self._end_epoch()
        return Evaluation(
            {"loss": loss / samples, "zero_prediction_loss": zero_loss / samples}, int(samples)
        )

    def _end_epoch(self) -> None:
        """Log the epoch's mean training loss, and renew the report's appendix."""
        summed, batches = self.ranks.sum(self._epoch_loss)
        self._epoch_loss.zero_()
        ends_an_epoch = self._epoch > 0 and self._epoch == int(self._epoch)
        if self._log and batches and ends_an_epoch:
            self._log.add(int(self._epoch), summed / batches)
        if self.output_folder:
            official = self.plan.benchmark.recipe(quick=False)
            is_published = self.recipe == official and len(self._train) == official.train_samples
            write_appendix(
                self.output_folder,
                self._picture,
                self._log.losses if self._log and is_published else None,
            )

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        assert isinstance(model, MaskedAutoencoder)
        super().save_weights(model, folder)
        write_weights(model.encoder.state_dict(), folder / "encoder.safetensors")
        if self._log:
            self._log.close()
