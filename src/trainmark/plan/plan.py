"""Defines the one frozen record of everything a run will do."""

from collections.abc import Mapping
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import SerializeAsAny

from trainmark.plan.benchmarks import Benchmark, find_benchmark
from trainmark.plan.convergence import step_limit
from trainmark.plan.departures import (
    Departure,
    describe_departures,
    paired_departures,
)
from trainmark.plan.frozen import KernelMode, Loader, Precision, Record, Scaling, Source
from trainmark.plan.layout import Layout, Site, layout_of
from trainmark.plan.options import Options
from trainmark.plan.own_model import OwnModelRecipe
from trainmark.plan.platforms import Platform
from trainmark.plan.recipe import Direction, Recipe, Schedule

FORMAT_VERSION = 1


class AbsentWeights(NamedTuple):
    """Says that a recipe's starting weights are not at hand."""

    #: The cause and the fix.
    message: str
    #: Whether a run is refused, because it would train its whole schedule in vain.
    is_refused: bool


class Plan(Record):
    """A benchmark, a platform and options, resolved into what a run will do.

    `options` are what was asked for. The other fields are what was decided.
    """

    #: A built-in benchmark's name, or the absolute path of its folder.
    locator: str
    options: Options
    platform: Platform
    recipe: SerializeAsAny[Recipe]
    #: For each metric, whether more or less is better.
    better: dict[str, Direction]
    nodes: int
    #: The ranks on each node.
    devices: int
    #: The samples in one rank's micro-batch.
    batch_size: int
    #: The micro-batches in one optimizer step.
    accumulation: int
    scaling: Scaling
    precision: Precision
    loader: Loader
    compile: bool
    #: Nobody said whether to compile, so the run's own check may choose to.
    may_compile: bool = False
    source: Source
    reference: str
    #: Choices that were made for the user, and warnings.
    notes: tuple[str, ...]
    #: What is known to rule out the closed division before the run starts.
    departures: tuple[Departure, ...]

    @property
    def not_submittable_because(self) -> tuple[str, ...]:
        return tuple(departure.sentence for departure in self.departures)

    @cached_property
    def benchmark(self) -> Benchmark:
        return find_benchmark(self.locator).under(self.options.ruleset)

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    @property
    def site(self) -> Site:
        return Site(self.platform, self.nodes, self.devices, self.precision)

    @cached_property
    def layout(self) -> Layout:
        """How the model and the batch are spread over the ranks."""
        return layout_of(self.recipe, self.site, self.batch_size, self._memory_by_manifest_gb())

    def _memory_by_manifest_gb(self) -> float | None:
        """Estimate each GPU's memory from the figures of the user's model or the full recipe's."""
        memory = self.recipe.get_memory() if isinstance(self.recipe, OwnModelRecipe) else None
        if memory is None:
            memory = self.benchmark.manifest.memory
            if not memory.per_sample_gb or self.options.quick or not self.has_official_model:
                return None
        samples = self.batch_size / self.devices_per_rank
        return round(memory.fixed_gb + memory.gb_per_sample(self.precision) * samples, 1)

    def should_fit(self, batch_size: int) -> bool:
        """Return whether a shardable model fits in memory at this micro-batch, by estimate."""
        return self.site.holds(self.recipe, batch_size)

    @property
    def has_official_model(self) -> bool:
        return self.recipe.model == self.benchmark.recipe(quick=False).model

    @property
    def has_frozen_weights(self) -> bool:
        """Whether a sharded model holds weights that are not trained, in the run's precision."""
        spec = self.recipe.describe_sharding()
        return bool(spec and spec.frozen_parameters)

    @property
    def devices_per_rank(self) -> int:
        return self.recipe.engine.data_parallel or 1

    @property
    def device_count(self) -> int:
        return self.world_size * self.devices_per_rank

    @property
    def evaluates(self) -> bool:
        engine = self.recipe.engine
        return engine.evaluate and not engine.synthetic_samples

    @property
    def eval_batch_size(self) -> int:
        per_device, total = self.recipe.eval_batch_size, self.recipe.global_eval_batch_size
        if not total:
            return per_device or self.batch_size
        share = ceil(total / self.layout.data_parallel_size)
        if per_device and "eval_batch_size" in self.options.settings:
            return min(per_device, share)
        return share

    @property
    def base_precision(self) -> Precision:
        """The precision of all but the linear layers in training, which alone may be in fp8."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def kernels(self) -> KernelMode:
        """The `--kernels` that applies. Tuned code needs weights in 32 bits, on one device."""
        engine = self.recipe.engine
        return "plain" if engine.half_weights or engine.data_parallel else self.options.kernels

    @property
    def data(self) -> Path | None:
        return self.options.data

    @property
    def starting_weights(self) -> str | Path | None:
        """The weights to start from: `--weights`, or else those in the data's folder."""
        if self.options.weights or self.options.quick or self.data is None:
            return self.options.weights
        names = self.benchmark.manifest.starting_weights
        paths = (self.data / name.replace("{model}", self.recipe.model) for name in names)
        return next((path for path in paths if path.exists()), None)

    @property
    def needs_data(self) -> bool:
        """Whether it cannot train without `--data`."""
        brings_data = self.options.quick or self.recipe.engine.synthetic_samples
        return self.benchmark.manifest.needs_data and not brings_data

    @property
    def needs_starting_weights(self) -> bool:
        """Whether this run cannot reach its target from random weights."""
        recipe = self.recipe
        has_checkpoint = self.options.resume or recipe.engine.start_from
        is_rehearsal = self.options.quick or recipe.engine.synthetic_samples
        if has_checkpoint or is_rehearsal or not recipe.starts_from_pretrained():
            return False
        return self.has_official_model or recipe.get_hub_weights() is not None

    @property
    def starting_weights_name(self) -> str:
        """The name under which a run first looks for its starting weights in `--data`."""
        return self.benchmark.manifest.starting_weights[0].replace("{model}", self.recipe.model)

    def absent_weights(self) -> AbsentWeights | None:
        """Say so if `--data` is at hand, and neither it nor `--weights` has the weights needed."""
        has_data = self.data is not None and self.data.exists()
        if not (has_data and self.needs_starting_weights) or self.starting_weights:
            return None
        cause = f"The starting weights are absent: {self.data} has no {self.starting_weights_name}"
        if hub_name := self.recipe.get_hub_weights():
            message = (
                f"{cause}, so each node must get {hub_name} from the Hugging Face hub or its "
                "cache. Where nodes have no network, download it elsewhere and name its folder "
                "with --weights."
            )
            return AbsentWeights(message, is_refused=False)
        message = (
            f"{cause}, and from random weights the target is out of reach. `trainmark data fetch "
            f"{self.benchmark.name}` gets them, and --weights names them elsewhere. To train from "
            "random weights, add --set pretrained=false."
        )
        has_official_target = self.recipe.targets == self.benchmark.recipe(quick=False).targets
        return AbsentWeights(message, is_refused=has_official_target and not self.options.max_steps)

    def schedule(self, train_samples: int) -> Schedule:
        """Return the recipe's schedule, cut at `--max-steps` or else at the step limit."""
        last_step = self.options.max_steps or self.step_limit(train_samples)
        return self.recipe.schedule(train_samples).cut(last_step)

    def step_limit(self, train_samples: int) -> int | None:
        """Return the step at which a run is given up, if that is before its schedule ends."""
        return step_limit(self.benchmark, self.recipe, self.options, self.better, train_samples)

    def meets_targets(self, metrics: Mapping[str, float]) -> bool:
        return self.recipe.meets_targets(metrics, self.better)

    def with_batch_size(self, batch_size: int) -> Self:
        """Return this plan with one micro-batch of this size in a step, its recipe rescaled."""
        recipe = self.recipe.rescaled(batch_size * self.layout.data_parallel_size)
        return self.replace(batch_size=batch_size, accumulation=1, recipe=recipe)

    def without_accumulation(self) -> Self:
        """Return this plan with one micro-batch in a step, and the same hyperparameters."""
        samples = self.batch_size * self.layout.data_parallel_size
        return self.replace(accumulation=1, recipe=self.recipe.replace(global_batch_size=samples))

    def describe(self, train_samples: int | None = None) -> dict[str, Any]:
        """Return the contents of `plan --json` and `config.json`."""
        schedule = self.schedule(train_samples or self.recipe.train_samples)
        return {
            "format_version": FORMAT_VERSION,
            "benchmark": self.benchmark.name,
            "ruleset": self.benchmark.manifest.ruleset,
            "world_size": self.world_size,
            "global_batch_size": self.recipe.global_batch_size,
            "learning_rate": self.recipe.learning_rate,
            "warmup_steps": schedule.warmup_steps,
            "decay_steps": schedule.decay_steps,
            "max_steps": schedule.max_steps,
            "targets": self.recipe.targets,
            **self.model_dump(exclude={"departures"}),
            **describe_departures(self.departures),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a description, since the recipe's class is found by way of its benchmark."""
        return Plan.from_description, (self.describe(), "The job")

    @classmethod
    def from_description(cls, description: dict[str, Any], origin: object) -> Self:
        """Rebuild a plan from what `describe` returned. An error names `origin`."""
        values = {key: description[key] for key in cls.model_fields if key in description}
        values["departures"] = paired_departures(
            description.get("not_submittable_codes", ()),
            description.get("not_submittable_because", ()),
        )
        recipe_class = find_benchmark(values.get("locator", "")).recipe_class
        return cls.parse({**values, "recipe": recipe_class.parse(values["recipe"], origin)}, origin)
