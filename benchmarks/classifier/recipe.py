"""The classifier's hyperparameters, and its stepwise learning-rate schedule."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from trainmark.benchmarks.resnet50.recipe import ImageRecipe
from trainmark.plan.recipe import Epochs, Schedule


class ClassifierRecipe(ImageRecipe):
    """The keys of `[recipe]` in benchmark.toml, and the schedule that they give."""

    keys_naming_files: ClassVar[frozenset[str]] = frozenset({"train_folder", "eval_folder"})

    #: The optimizer.
    optimizer: Literal["sgd", "lamb"]
    #: The epochs from one division of the learning rate to the next.
    decay_every_epochs: Epochs
    #: What the learning rate is divided by.
    decay_divisor: PositiveFloat
    #: Set it to false to train on centre crops.
    augment: bool = True
    #: A folder of class folders, instead of `train/` in `--data`.
    train_folder: str | None = None
    #: A folder of class folders, instead of `val/` in `--data`.
    eval_folder: str | None = None
    #: Below 1, the rest of the training folder is the evaluation set.
    train_share: Annotated[float, Field(gt=0, le=1)] = 1

    def schedule(self, train_samples: int) -> Schedule:
        ends = self.epoch_ends(self.epochs, train_samples)
        decays = ends[self.decay_every_epochs - 1 : -1 : self.decay_every_epochs]
        return Schedule(train_samples, 0, decays, ends[-1], ends)

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        """Return the learning rate of a step, which is divided every `decay_every_epochs`."""
        epoch = step * self.global_batch_size // schedule.train_samples
        return self.learning_rate * (1 / self.decay_divisor) ** (epoch // self.decay_every_epochs)
