"""The `Workload`, through which a benchmark gives the loop its model and its data."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from trainmark.data.extent import Extent
from trainmark.data.sampling import SampleOrder
from trainmark.data.weights.reading import WEIGHTS_FILE, write_weights
from trainmark.launch.ranks import Ranks
from trainmark.plan.departures import Departure
from trainmark.plan.plan import Plan
from trainmark.plan.recipe import Recipe, Schedule
from trainmark.train.tensor_shards import full_tensor

RecipeT = TypeVar("RecipeT", bound=Recipe)
BatchT = TypeVar("BatchT")
Purpose = Literal["train", "evaluate", "measure"]


@dataclass(frozen=True)
class DataSummary:
    """What `open_data` found."""

    train_samples: int
    eval_samples: int
    #: Changes when the data does. A run resumes only on the same value.
    fingerprint: str
    #: Why this is not the benchmark's official data; empty if it is.
    unofficial_because: str = ""
    #: Counts worth keeping with the result, such as samples filtered out.
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """The metrics of an evaluation, and the samples that it scored, both over all ranks."""

    metrics: dict[str, float]
    samples: int


@dataclass(frozen=True)
class Tunable:
    """What the self-check before a run may try on a model."""

    #: The model's `Operator`s. Without this, the self-check does not run at all.
    operators: bool = False
    #: The optimizer's step, which must then work on any rank alone.
    optimizer: bool = True
    #: Channels first, for a workload that keeps its images in `image_memory_format`.
    memory_format: bool = False
    #: `torch.compile` of the parts that `compilable_parts` names.
    compile: bool = False
    #: Whether those parts are single layers, so that the all-reduce overlaps the backward pass.
    compiles_by_layer: bool = False
    #: CUDA graphs of the whole model, which must take only tensors, of static shapes.
    cuda_graphs: bool = False
    #: Whether the layers communicate between ranks, so that no rank can give up a step alone.
    has_collectives: bool = False


class Workload(ABC, Generic[RecipeT, BatchT]):
    """A benchmark's model, data, optimizer, loss and metric.

    Each rank makes one for each run. No method may read data before `open_data`.
    """

    #: What the self-check may try. By default it tries nothing, and the model runs eagerly.
    auto_tuning = Tunable()
    #: The memory format for image batches. The self-check may change it before the run.
    image_memory_format = torch.channels_last
    #: What it may write into `output_folder`. A user's file of such a name is kept from harm.
    output_file_names: tuple[str, ...] = ()

    def __init__(self, plan: Plan, ranks: Ranks, seed: int) -> None:
        self.plan = plan
        self.recipe = cast(RecipeT, plan.recipe)
        self.ranks = ranks
        self.device = ranks.device
        #: The same on all ranks.
        self.seed = seed
        #: What the result names as the model. Change it if weights bring another architecture.
        self.model_name = plan.recipe.model
        #: `evaluate` needs no training set, and `measure` (speed alone) no pretrained weights.
        self.purpose: Purpose = "train"
        #: Where predictions and other files may go; set on rank 0 only.
        self.output_folder: Path | None = None
        #: Append what keeps this run out of the closed division, such as foreign weights.
        self.departures: list[Departure | str] = []
        #: Shows a line to the user.
        self.note: Callable[[str], None] = lambda message: None

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the model on `self.device`, with `--weights` loaded."""

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> Optimizer:
        """Return a new optimizer for the model. This is called again after the warm-up."""

    @abstractmethod
    def synthetic_batch(self, batch_size: int, number: int) -> BatchT:
        """Return a synthetic batch on the device, as costly as a real one. `number` seeds it."""

    @abstractmethod
    def open_data(self) -> DataSummary:
        """Index the data. The clock is running."""

    @abstractmethod
    def train_batches(self, first: int) -> Generator[BatchT, None, None]:
        """Yield this rank's micro-batches without end, on the device, from number `first` on.

        A batch may depend only on its number, the rank and the seed: that makes resuming exact.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: BatchT) -> torch.Tensor:
        """Return the mean loss of one micro-batch. This runs under autocast."""

    @abstractmethod
    def evaluate(self, model: nn.Module) -> Evaluation:
        """Score each evaluation sample once. Runs on all ranks, under autocast and `no_grad`."""

    def check_weights(self) -> None:
        """Refuse weights that a run would refuse, and append their departures, for `data check`."""
        self.build_model()

    def adjust_optimizer(self, optimizer: Optimizer, step: int, schedule: Schedule) -> float:
        """Set what the schedule changes before an update, and return the learning rate."""
        learning_rate = self.recipe.learning_rate_at(step, schedule)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        return learning_rate

    def compile(self, model: nn.Module) -> None:
        """Compile the model, or its parts, in place."""
        model.compile()

    def compilable_parts(self, model: nn.Module) -> Mapping[str, Callable[[nn.Module], None]]:
        """Return, by name, a function that compiles each part of the model in place.

        A part that takes the place of an operator has that operator's name. Each function gets a
        shallow copy of the model, and must change none of its submodules.
        """
        return {"model": self.compile}

    def extra_warm_up_batches(self) -> Iterator[BatchT]:
        """Yield synthetic batches of further shapes to compile for, equally many on each rank."""
        return iter(())

    def warm_up_evaluation(self, model: nn.Module) -> None:
        """Run the evaluation's kernels on synthetic input, so that tuning them is not timed."""

    def save_weights(self, model: nn.Module, folder: Path) -> None:
        """Write what `--weights` reads, after the clock. On rank 0; if sharded, on all ranks."""
        tensors = {name: full_tensor(tensor) for name, tensor in model.state_dict().items()}
        if self.ranks.is_main:
            write_weights(tensors, folder / WEIGHTS_FILE, self.weights_metadata())

    def weights_metadata(self) -> dict[str, str]:
        """Return text to keep with weights and checkpoints, such as which class each output is."""
        return {}

    def stored_samples(self, count: int) -> list[Extent]:
        """Return where about `count` training samples are stored, for `diagnose` to read."""
        return []

    def close(self) -> None:
        """Release whatever `open_data` acquired."""

    def loader_workers(self, on_gpu: int) -> int:
        """Return `--workers`, or else up to `on_gpu` workers beside a GPU and one on a CPU."""
        if self.plan.options.workers is not None:
            return self.plan.options.workers
        return max(1, min(on_gpu, self.ranks.cores - 1)) if self.device.type == "cuda" else 1

    def sample_order(self, train_samples: int) -> SampleOrder:
        """Return this rank's share of a new permutation for each epoch."""
        sharing = self.plan.layout.context_parallel_size
        data_rank, data_ranks = self.ranks.rank // sharing, self.ranks.world_size // sharing
        return SampleOrder(train_samples, self.plan.batch_size, data_rank, data_ranks, self.seed)


def _print_note(message: str) -> None:
    print(message, file=sys.stderr)


def make_workload(
    plan: Plan,
    ranks: Ranks,
    seed: int,
    *,
    purpose: Purpose = "train",
    output_folder: Path | None = None,
    note: Callable[[str], None] = _print_note,
) -> Workload[Any, Any]:
    """Make this rank's workload. Only rank 0 gets the `output_folder`, and shows notes."""
    workload_class = plan.benchmark.load(plan.benchmark.manifest.workload_class)
    workload: Workload[Any, Any] = workload_class(plan, ranks, seed)
    # A subclass's constructor takes those three arguments only.
    workload.purpose = purpose
    if ranks.is_main:
        workload.output_folder = output_folder
        workload.note = note
    return workload
