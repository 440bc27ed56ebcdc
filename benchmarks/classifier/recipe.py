"""The classifier's hyperparameters, and its stepwise learning-rate schedule."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveFloat

from trainmark.benchmarks.resnet50.recipe import VALIDATION_IMAGES, ImageRecipe
from trainmark.errors import InputError
from trainmark.plan.benchmarks import Memory
from trainmark.plan.frozen import Record
from trainmark.plan.own_model import OwnModelRecipe
from trainmark.plan.recipe import Epochs, Schedule, Work

#: What the names of timm's networks begin with, as on the Hugging Face hub.
TIMM = "timm/"
#: For each parameter: the weight, its gradient and two moments in 32 bits, and a 16-bit copy.
_STATE_BYTES = 18
#: For CUDA's context, cuDNN's workspace and the loader's buffers.
_OVERHEAD_GB = 2
#: Autocast keeps norms and residuals in 32 bits, and the backward pass needs room of its own.
_ACTIVATION_MARGIN = 1.6


class Facts(Record):
    """A timm network's size, and what training on one image takes in 16 bits."""

    parameters: int
    flops: int
    #: Read from and written to memory.
    memory_bytes: int
    launches: int
    #: Kept for the backward pass.
    saved_bytes: int


class ClassifierRecipe(ImageRecipe, OwnModelRecipe):
    """The keys of `[recipe]` in benchmark.toml, and the schedule that they give."""

    keys_naming_files: ClassVar[frozenset[str]] = frozenset({"train_folder", "eval_folder"})
    lookup_function: ClassVar[str] = "timm_models:look_up"
    keys_of_the_work: ClassVar[frozenset[str]] = frozenset(
        {"image_size", "eval_resize", "num_classes"}
    )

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
    #: The sizes and FLOPs of a timm network. trainmark fills it in.
    facts: Facts | None = None

    @classmethod
    def needs_lookup(cls, model: str | None, given: Collection[str]) -> bool:
        return model is not None and model.startswith(TIMM)

    @property
    def is_timm(self) -> bool:
        return self.model.startswith(TIMM)

    def refuse_unknown_model(self) -> None:
        if self.is_timm:
            return
        try:
            super().refuse_unknown_model()
        except InputError as error:
            if self.describe_work():
                raise
            raise InputError(f"{error} For one of timm's, write --model {TIMM}NAME.") from None

    def count_sample_flops(self) -> float | None:
        return self.facts.flops if self.facts else None

    def describe_work(self) -> Work | None:
        if (facts := self.facts) is None:
            return super().describe_work()
        return Work(
            facts.flops, facts.memory_bytes, facts.launches, facts.parameters, VALIDATION_IMAGES
        )

    def get_memory(self) -> Memory | None:
        if self.facts is None:
            return None
        return Memory(
            fixed_gb=_OVERHEAD_GB + _STATE_BYTES * self.facts.parameters / 2**30,
            per_sample_gb=_ACTIVATION_MARGIN * self.facts.saved_bytes / 2**30,
        )

    def schedule(self, train_samples: int) -> Schedule:
        ends = self.epoch_ends(self.epochs, train_samples)
        decays = ends[self.decay_every_epochs - 1 : -1 : self.decay_every_epochs]
        return Schedule(train_samples, 0, decays, ends[-1], ends)

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        """Return the learning rate of a step, which is divided every `decay_every_epochs`."""
        epoch = step * self.global_batch_size // schedule.train_samples
        return self.learning_rate * (1 / self.decay_divisor) ** (epoch // self.decay_every_epochs)
