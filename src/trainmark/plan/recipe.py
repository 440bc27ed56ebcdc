"""Defines the hyperparameters of a benchmark, and the step counts that follow from them."""

import bisect
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from math import ceil, log
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainmark.errors import InputError
from trainmark.plan.frozen import Precision, Record

Epochs = Annotated[int, Field(gt=0, le=100_000)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Direction = Literal["more", "less"]
_MOST_EVALUATIONS = 1_000_000
#: For each parameter: the weight and AdamW's two moments, in 32 bits each.
_CHECKPOINT_BYTES = 12


@dataclass(frozen=True)
class Schedule:
    """A run's phases, in optimizer steps. The run ends at `max_steps`, with an evaluation."""

    train_samples: int
    warmup_steps: int
    decay_steps: int | tuple[int, ...]
    max_steps: int
    evaluation_steps: tuple[int, ...] = ()

    def cut(self, max_steps: int | None) -> Self:
        """End no later than `max_steps`, leaving the learning rates as they are."""
        last = min(self.max_steps, max_steps or self.max_steps)
        steps = {step for step in self.evaluation_steps if step < last} | {last}
        return replace(self, max_steps=last, evaluation_steps=tuple(sorted(steps)))

    def evaluations_until(self, step: int) -> int:
        """Count the evaluations of a run that ends at `step`, with the one that ends it."""
        return bisect.bisect_left(self.evaluation_steps, step) + 1


class Footprint(NamedTuple):
    """The sizes of the files that a run writes to the disk."""

    checkpoint_bytes: int
    weights_bytes: int


class Work(NamedTuple):
    """What training takes, in eager code and 16 bits. A plan's expected time follows from it."""

    #: For one sample, forward and backward.
    flops: float
    #: What one sample's passes read from the GPU's memory and write to it.
    memory_bytes: float
    #: The kernels that the host launches for one micro-batch, whatever its size.
    launches: int
    #: Those that are trained, whose gradients are reduced over the ranks.
    parameters: int
    #: The samples in one evaluation.
    eval_samples: int


class ActivationBytes(NamedTuple):
    """The memory that one micro-batch takes on one GPU, beyond the model's own state."""

    #: What each layer keeps for the backward pass, even under activation checkpointing.
    kept_per_layer: int
    #: What each layer keeps besides, unless it is under activation checkpointing.
    recomputable_per_layer: int = 0
    #: What the loss takes, such as the logits.
    loss: int = 0


@dataclass(frozen=True)
class ShardingSpec:
    """What trainmark must know of a model in order to lay it out on GPUs."""

    #: The number of layers that can be put under activation checkpointing.
    layers: int
    #: The number of parameters in the whole model.
    parameters: int
    #: The most parameters that FSDP gathers at one time: those of the largest sharded block.
    largest_block: int
    #: A function of the micro-batch size, the context-parallel size and the bytes in one value.
    activations: Callable[[int, int, int], ActivationBytes]
    #: The number of samples on one GPU beyond which a larger micro-batch is no faster.
    saturating_batch: float = 1
    #: The numbers of GPUs over which one sample can be split, from 1 up.
    context_parallel_sizes: tuple[int, ...] = (1,)
    #: The values of `model` that can stand in for one that does not fit, from the largest down.
    model_sizes: tuple[str, ...] = ()
    #: How many of the parameters are not trained. They are held in the run's precision alone.
    frozen_parameters: int = 0

    @property
    def trained_parameters(self) -> int:
        return self.parameters - self.frozen_parameters


class LayoutKeys(NamedTuple):
    """The recipe's keys that set its layout. `None` leaves a choice to trainmark."""

    context_parallelism: int | None = None
    shard_devices: int | None = None
    recomputed_layers: int | None = None
    narrow_exchange: bool = False


#: The layout keys that only place the work on GPUs, and leave its results as they are.
PLACEMENT_KEYS = ("context_parallelism", "shard_devices", "recomputed_layers")


def without_placement_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in PLACEMENT_KEYS}


class EngineSettings(Record):
    """Rarely needed ways to run, reached as `--set engine.KEY=VALUE`."""

    #: Train on synthetic data, in epochs of this many samples.
    synthetic_samples: PositiveInt | None = None
    #: Set it to false to skip every evaluation.
    evaluate: bool = True
    #: Save a checkpoint this long after the last one, or never if it is 0. The default leaves
    #: five minutes of each hour for an evaluation and for the save itself.
    checkpoint_minutes: NonNegativeFloat = 55.0
    #: Keep `epoch_<n>.pt` wherever an evaluation is scheduled at the end of an epoch.
    epoch_checkpoints: bool = False
    #: The path of such a file, which is continued in a new run folder and for more epochs.
    start_from: str | None = None
    #: Shard the optimizer's state over the ranks.
    zero: bool = False
    #: The number of GPUs that one process drives through `torch.nn.DataParallel`.
    data_parallel: PositiveInt | None = None
    #: Use DistributedDataParallel even on one rank.
    always_distribute: bool = False
    #: Let DistributedDataParallel look for parameters that get no gradient.
    find_unused_parameters: bool = False
    #: The library through which ranks talk. If unset, it is NCCL on GPUs and Gloo on CPUs.
    backend: Literal["nccl", "gloo"] | None = None
    #: Keep the weights themselves in fp16, without loss scaling.
    half_weights: bool = False
    #: Replay the step as CUDA graphs, even where that did not prove faster. This needs static
    #: shapes and no gradient accumulation.
    cuda_graphs: bool = False
    #: Print a line every so many steps instead of every ten seconds; 0 prints none.
    report_every: NonNegativeInt | None = None
    #: The time between two readings of the GPUs.
    telemetry_interval_ms: Annotated[int, Field(ge=10)] = 1000


class Recipe(Record):
    """A benchmark's hyperparameters. A subclass adds its keys, and must not import torch."""

    #: Keys that the closed division may change.
    tunable: ClassVar[frozenset[str]] = frozenset()
    #: Keys that name files. They are stored as absolute paths.
    keys_naming_files: ClassVar[frozenset[str]] = frozenset()
    #: Keys that a resumed run may change, because no earlier step depends on them.
    keys_free_on_resume: ClassVar[frozenset[str]] = frozenset(
        {"eval_batch_size", "global_eval_batch_size"}
    )

    #: The network to train, which `--model` also sets.
    model: str
    #: The samples in one optimizer step, over all devices.
    global_batch_size: PositiveInt
    #: The learning rate at the end of the warm-up.
    learning_rate: PositiveFloat
    #: The size of the training set that `plan` assumes. A run counts its data.
    train_samples: PositiveInt
    #: One device's batch in evaluation. If unset, it is the training batch.
    eval_batch_size: PositiveInt | None = None
    #: The evaluation batch of all devices together. A `--set eval_batch_size` can lower it.
    global_eval_batch_size: PositiveInt | None = None
    #: The gradient is clipped to this norm. If unset, it is not clipped.
    max_grad_norm: PositiveFloat | None = None
    #: The value that each metric must reach. All must be met in one evaluation.
    targets: dict[str, float]
    #: Rarely needed ways to run, listed under engine settings.
    engine: EngineSettings = EngineSettings()

    @abstractmethod
    def schedule(self, train_samples: int) -> Schedule:
        """Return the steps of the warm-up, the decay, the evaluations and the end."""

    @abstractmethod
    def learning_rate_at(self, step: int, schedule: Schedule) -> float:
        """Return the learning rate of the update that follows `step` finished ones."""

    def rescaled(self, global_batch_size: int) -> Self:
        """Return this recipe for another global batch, its learning rate scaled by square root."""
        factor = (global_batch_size / self.global_batch_size) ** 0.5
        return self.replace(
            global_batch_size=global_batch_size, learning_rate=self.learning_rate * factor
        )

    def for_weights(self, source: str) -> Self:
        """Return this recipe with the model that `--weights` imply, if their name implies one."""
        return self

    def with_settings(self, settings: Mapping[str, Any], origin: str) -> Self:
        """Apply `KEY=VALUE` changes; `targets.top1` reaches into a table."""
        values = self.model_dump()
        for key, value in settings.items():
            table, dot, entry = key.partition(".")
            if dot and isinstance(values.get(table), dict):
                values[table] = {**values[table], entry: value}
            else:
                values[key] = value
        return self.parse(values, origin)

    def epoch_number(self, step: int, schedule: Schedule) -> float:
        """Return the log's `epoch_num` after `step` steps, whole in a step that ends an epoch."""
        epochs, surplus = divmod(step * self.global_batch_size, schedule.train_samples)
        if surplus < self.global_batch_size and (epochs or not surplus):
            return epochs
        return round(epochs + surplus / schedule.train_samples, 6)

    def steps_for(self, samples: float) -> int:
        """Return the steps that cover this many samples, rounded up."""
        return int(-(-samples // self.global_batch_size))

    def epoch_ends(self, epochs: int, train_samples: int) -> tuple[int, ...]:
        """Return the step in which each epoch ends."""
        return tuple(self.steps_for(epoch * train_samples) for epoch in range(1, epochs + 1))

    def steps_at_every(self, samples: int, last_step: int) -> tuple[int, ...]:
        """Return the step in which each multiple of `samples` falls."""
        stride = max(samples, self.global_batch_size)
        due = range(stride, last_step * self.global_batch_size + 1, stride)
        if len(due) > _MOST_EVALUATIONS:
            raise InputError(
                f"The recipe would evaluate {len(due):,} times, and the limit is "
                f"{_MOST_EVALUATIONS:,}. Evaluate less often, or train for fewer steps."
            )
        return tuple(map(self.steps_for, due))

    def refuse_unknown_model(self) -> None:
        """Raise `InputError` if `model` cannot be built, or cannot take this recipe's input."""

    def starts_from_pretrained(self) -> bool:
        """Return whether the target can be reached only from the manifest's `starting_weights`."""
        return False

    def get_hub_weights(self) -> str | None:
        """Return the hub name of the starting weights, for a run whose data has none."""
        return None

    def get_least_converged_batch(self) -> int | None:
        """Return the least global batch at which this recipe is known to have converged."""
        return None

    def count_sample_tokens(self) -> int | None:
        """Return the tokens in one sample, if throughput is also to be given in tokens."""
        return None

    def count_sample_flops(self) -> float | None:
        """Return the FLOPs of training on one sample, where a formula is truer than counting."""
        return None

    def describe_work(self) -> Work | None:
        """Return what training takes, or None if that is not known without building the model."""
        return None

    def estimate_footprint(self, precision: Precision) -> Footprint | None:
        """Return the sizes of a checkpoint and of the weights, where a formula gives them."""
        return None

    def describe_sharding(self) -> ShardingSpec | None:
        """Return None, which means that every GPU holds the whole model. See `ShardedRecipe`."""
        return None

    def get_layout_keys(self) -> LayoutKeys:
        """Return the keys that set the layout, none of which is set unless the model is sharded."""
        return LayoutKeys()

    def log_values(self, schedule: Schedule, batch_size: int) -> dict[str, Any]:
        """Return the hyperparameters as the MLPerf log names them."""
        return {"opt_base_learning_rate": self.learning_rate}

    def rule_violations(self, batch_size: int) -> list[str]:
        """Describe the tunable values that the closed division does not allow."""
        return []

    def warnings(self) -> list[str]:
        """Describe the settings that are allowed but likely to waste the run."""
        return []

    def meets_targets(
        self, metrics: Mapping[str, float], better: Mapping[str, Direction] | None = None
    ) -> bool:
        """Return whether `metrics` meet every target. `better` is the manifest's table."""
        directions = better or {}
        refuse_undirected_loss(self.targets, directions)

        def is_met(name: str, target: float) -> bool:
            if directions.get(name) == "less":
                return metrics[name] <= target
            return metrics[name] >= target

        return bool(self.targets) and all(is_met(*target) for target in self.targets.items())


def refuse_undirected_loss(targets: Mapping[str, float], better: Mapping[str, Direction]) -> None:
    """Refuse to take a target on `loss` for a floor by default, which any bad model would meet."""
    if "loss" in targets and "loss" not in better:
        raise InputError(
            "The recipe has a target on loss, but nothing says whether more or less is better. "
            'Add better = { loss = "less" } at the top of benchmark.toml.'
        )


class ShardedRecipe(Recipe):
    """The recipe of a model that FSDP shards over GPUs. A subclass gives `describe_sharding`."""

    #: How many GPUs share each sequence. If unset, the fastest for the batch.
    context_parallelism: PositiveInt | None = None
    #: How many GPUs share one copy of the weights. If unset, those of one node, or of more nodes
    #: where that saves activation checkpointing. Frozen weights get as few as fit.
    shard_devices: PositiveInt | None = None
    #: How many layers are under activation checkpointing. If unset, as few as the memory allows.
    recomputed_layers: NonNegativeInt | None = None
    #: Reduce gradients in bf16, which halves their traffic and rounds them.
    narrow_exchange: bool = False

    @abstractmethod
    def describe_sharding(self) -> ShardingSpec:
        """Return the model's sizes, from which its layout and its memory are calculated."""

    def get_layout_keys(self) -> LayoutKeys:
        return LayoutKeys(*(getattr(self, key) for key in LayoutKeys._fields))

    def estimate_footprint(self, precision: Precision) -> Footprint:
        spec = self.describe_sharding()
        parameters = spec.trained_parameters
        # Adapters are small, and so are saved with all their bits.
        weight_bytes = 2 if precision == "bf16" and not spec.frozen_parameters else 4
        return Footprint(_CHECKPOINT_BYTES * parameters, weight_bytes * parameters)


class ReferencePoint(Record):
    """Hyperparameters with which the reference, or a published run, converged at one batch."""

    global_batch_size: PositiveInt
    learning_rate: PositiveFloat


Point = TypeVar("Point", bound=ReferencePoint)


def nearest_point(points: Iterable[Point], global_batch_size: int) -> Point:
    return min(points, key=lambda point: abs(log(point.global_batch_size / global_batch_size)))


def settings_near(
    points: Iterable[Point], global_batch_size: int, step_counts: Iterable[str] = ()
) -> dict[str, Any]:
    """Return the nearest point's values, its learning rate moved to this batch by square root.

    The values named in `step_counts` are stretched to cover the same samples.
    Decay, momentum and warm-up were tuned together at each point, so they are not interpolated.
    """
    nearest = nearest_point(points, global_batch_size)
    factor = global_batch_size / nearest.global_batch_size
    return {
        **dict(nearest),
        **{key: ceil(getattr(nearest, key) / factor) for key in step_counts},
        "global_batch_size": global_batch_size,
        "learning_rate": float(f"{nearest.learning_rate * factor**0.5:.10g}"),
    }


def least_batch(points: Iterable[ReferencePoint]) -> int | None:
    return min((point.global_batch_size for point in points), default=None)


def beyond_reference(points: Iterable[ReferencePoint], global_batch_size: int) -> list[str]:
    """Return the rule that a global batch above all the points breaks, if it does."""
    largest = max((point.global_batch_size for point in points), default=0)
    if global_batch_size > largest:
        return [f"the rules have no convergence point above a global batch of {largest:,}"]
    return []
