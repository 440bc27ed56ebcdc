"""ResNet-50's hyperparameters, its learning-rate schedule, and MLPerf's rules for them.

benchmark.toml has the values.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trainmark.benchmarks.resnet50.architectures import (
    COUNTED_IMAGE_SIZE,
    check_classifier,
    classifiers,
)
from trainmark.plan.recipe import (
    Epochs,
    Fraction,
    Recipe,
    ReferencePoint,
    Schedule,
    Work,
    beyond_reference,
    least_batch,
    settings_near,
)

_DECAY_POWER = 2
VALIDATION_IMAGES = 50_000
#: The rules let the momentum differ from 0.9 from this global batch on.
_MOMENTUM_TUNABLE_FROM = 32768


class LarsPoint(ReferencePoint):
    """The hyperparameters with which LARS is known to converge at one global batch."""

    weight_decay: float
    warmup_epochs: int
    epochs: int
    first_eval_epoch: int
    momentum: float = 0.9


class ImageRecipe(Recipe):
    """The keys that any image classifier has."""

    #: The number of classes that the network tells apart.
    num_classes: PositiveInt
    #: The side of the square that the network sees, in pixels.
    image_size: PositiveInt
    #: In evaluation, the shorter side is resized to this before the centre is cropped.
    eval_resize: PositiveInt
    #: The smallest share of an image that a random crop covers.
    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    #: The share of each label that is spread over all classes.
    label_smoothing: Fraction
    #: The optimizer's momentum.
    momentum: Fraction
    #: The optimizer's weight decay.
    weight_decay: NonNegativeFloat
    #: The length of the schedule.
    epochs: Epochs

    @model_validator(mode="after")
    def _has_room_to_crop(self) -> Self:
        if self.eval_resize < self.image_size:
            raise ValueError("eval_resize is smaller than image_size. Set both")
        return self

    def refuse_unknown_model(self) -> None:
        check_classifier(self.model, self.image_size)

    def describe_work(self) -> Work | None:
        if (counted := classifiers().get(self.model)) is None:
            return None
        area = (self.image_size / COUNTED_IMAGE_SIZE) ** 2
        return Work(
            flops=counted.megaflops * 1e6 * area,
            memory_bytes=counted.megabytes * 1e6 * area,
            launches=counted.launches,
            parameters=counted.parameters,
            eval_samples=VALIDATION_IMAGES,
        )


class ResNetRecipe(ImageRecipe):
    """The keys of `[recipe]` in benchmark.toml, and the schedule that they give."""

    tunable: ClassVar[frozenset[str]] = frozenset(
        {*LarsPoint.model_fields, "optimizer", "l2_penalty", "label_smoothing"}
    )

    #: The optimizer. SGD needs a `learning_rate` of your own.
    optimizer: Literal["lars", "sgd"]
    #: Whether SGD decays as the reference does, by the gradient of `weight_decay` times the sum of
    #: the squared weights and biases outside the batch norms. A new run with SGD does. If false,
    #: the decay is half that, and spares the biases.
    l2_penalty: bool | None = None
    #: The learning rate at the end of the schedule.
    end_learning_rate: NonNegativeFloat
    #: The epochs over which the learning rate rises from zero.
    warmup_epochs: NonNegativeFloat
    #: The epoch after which the first evaluation comes.
    first_eval_epoch: Epochs
    #: The epochs from one evaluation to the next.
    eval_every_epochs: Epochs
    #: The hyperparameters with which the reference or published runs converged, by global batch.
    #: Rescaling starts from the nearest.
    reference_points: tuple[LarsPoint, ...]

    @model_validator(mode="after")
    def _has_room_to_warm_up(self) -> Self:
        if self.warmup_epochs > self.epochs:
            raise ValueError("warmup_epochs is larger than epochs. Set both")
        return self

    def with_settings(self, settings: Mapping[str, Any], origin: str) -> Self:
        recipe = super().with_settings(settings, origin)
        # Not the key's default, since a run that was stored without the key had no such penalty.
        if recipe.optimizer == "sgd" and recipe.l2_penalty is None:
            return recipe.replace(l2_penalty=True)
        return recipe

    def schedule(self, train_samples: int) -> Schedule:
        """Turn the recipe's epochs into the steps of warm-up, decay and evaluations."""
        # The budget runs on to the next scheduled evaluation, since the rules allow no other.
        beyond = max(self.epochs, self.first_eval_epoch) + self.eval_every_epochs
        epochs = range(self.first_eval_epoch, beyond, self.eval_every_epochs)
        evaluations = tuple(self.steps_for(epoch * train_samples) for epoch in epochs)
        warmup = self.steps_for(self.warmup_epochs * train_samples)
        decay = self.steps_for(self.epochs * train_samples) - warmup + 1
        return Schedule(train_samples, warmup, decay, evaluations[-1], evaluations)

    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        """Return the learning rate of a step: a linear warm-up, then a polynomial decay.

        The closed division prescribes this shape. If you change it, say so in `rule_violations` and
        `log_values`, or the run's log will claim a schedule that it did not follow.
        """
        assert isinstance(schedule.decay_steps, int)
        update = step + 1
        if update <= schedule.warmup_steps:
            return self.learning_rate * update / schedule.warmup_steps
        left = max(0.0, 1 - (update - schedule.warmup_steps) / schedule.decay_steps)
        span = self.learning_rate - self.end_learning_rate
        return span * left**_DECAY_POWER + self.end_learning_rate

    def rescaled(self, global_batch_size: int) -> Self:
        """Return the recipe for another global batch: linear for SGD, by known points for LARS."""
        if self.optimizer == "sgd":
            scaled = self.learning_rate * global_batch_size / self.global_batch_size
            return self.replace(
                global_batch_size=global_batch_size, learning_rate=max(0.001, round(scaled, 3))
            )
        if self.reference_points:
            settings = settings_near(self.reference_points, global_batch_size)
            if global_batch_size < _MOMENTUM_TUNABLE_FROM:
                allowed = [point for point in self.reference_points if point.momentum == 0.9]
                # The nearest point of all still says best how many epochs this batch needs.
                epochs = {"epochs": settings["epochs"]}
                settings = settings_near(allowed, global_batch_size) | epochs
            return self.replace(**settings)
        return super().rescaled(global_batch_size)

    def get_least_converged_batch(self) -> int | None:
        return least_batch(self.reference_points)

    def log_values(self, schedule: Schedule, batch_size: int) -> dict[str, Any]:
        shared = {
            "base_learning_rate": self.learning_rate,
            "end_learning_rate": self.end_learning_rate,
            "learning_rate_decay_poly_power": _DECAY_POWER,
            "learning_rate_decay_steps": schedule.decay_steps,
            "momentum": self.momentum,
            "weight_decay": self.weight_decay,
        }
        if self.optimizer == "lars":
            specific = {
                "lars_epsilon": 0.0,
                "lars_opt_learning_rate_warmup_epochs": self.warmup_epochs,
            }
        else:
            specific = {"opt_learning_rate_warmup_epochs": self.warmup_epochs}
        named = {f"{self.optimizer}_opt_{key}": value for key, value in shared.items()}
        return {"opt_name": self.optimizer, **named, **specific, "model_bn_span": batch_size}

    def rule_violations(self, batch_size: int) -> list[str]:
        is_allowed_decay = self.weight_decay > 0 and _is_whole(math.log2(self.weight_decay / 1e-4))
        broken = {
            "weight_decay must be 0.0001 times a power of two": not is_allowed_decay,
            "label_smoothing must be 0 or 0.1": self.label_smoothing not in (0, 0.1),
            "first_eval_epoch must be 1 to 4": self.first_eval_epoch > 4,
            "momentum must be 0.9 below a global batch of 32,768": (
                self.momentum != 0.9 and self.global_batch_size < _MOMENTUM_TUNABLE_FROM
            ),
            "SGD's learning_rate must be a multiple of 0.001": (
                self.optimizer == "sgd" and not _is_whole(self.learning_rate * 1000)
            ),
        }
        rules = [rule for rule, is_broken in broken.items() if is_broken]
        return rules + beyond_reference(self.reference_points, self.global_batch_size)


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) < 1e-6
