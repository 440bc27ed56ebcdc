"""The one frozen record of everything a run will do."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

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
from trainmark.plan.platforms import Platform
from trainmark.plan.recipe import Recipe, Schedule

FORMAT_VERSION = 1


class Plan(Record):
    locator: str
    options: Options
    platform: Platform
    recipe: SerializeAsAny[Recipe]
    nodes: int
    devices: int
    batch_size: int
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
        """Estimate each GPU's memory from figures that hold only for the full recipe's model."""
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

    # These two are going away in a moment.
    @property
    def _data_ranks(self) -> int:
        return self.layout.data_parallel_size

    @property
    def _is_sharded(self) -> bool:
        return self.layout.is_sharded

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
        own, shared = self.recipe.eval_batch_size, self.recipe.global_eval_batch_size
        if not shared:
            return own or self.batch_size
        share = -(-shared // self.layout.data_parallel_size)
        return min(own, share) if own and "eval_batch_size" in self.options.settings else share

    @property
    def base_precision(self) -> Precision:
        """Of all but the linear layers in training, which alone may be in fp8."""
        return "bf16" if self.precision == "fp8" else self.precision

    @property
    def kernels(self) -> KernelMode:
        """Tuned forms keep their weights in 32 bits, on one device."""
        engine = self.recipe.engine
        return "plain" if engine.half_weights or engine.data_parallel else self.options.kernels

    @property
    def data(self) -> Path | None:
        return self.options.data

    @property
    def starting_weights(self) -> str | Path | None:
        """`--weights`, or else those that lie in the data's folder."""
        if self.options.weights or self.options.quick or self.data is None:
            return self.options.weights
        names = self.benchmark.manifest.starting_weights
        paths = (self.data / name.replace("{model}", self.recipe.model) for name in names)
        return next((path for path in paths if path.exists()), None)

    def schedule(self, train_samples: int) -> Schedule:
        last_step = self.options.max_steps or self.step_limit(train_samples)
        return self.recipe.schedule(train_samples).cut(last_step)

    def step_limit(self, train_samples: int) -> int | None:
        """Where a run that has missed its target is given up, if before its schedule ends."""
        return step_limit(self.benchmark, self.recipe, self.options, train_samples)

    def meets_targets(self, metrics: Mapping[str, float]) -> bool:
        # A recipe's own `meets_targets` may take only the metrics.
        if better := self.benchmark.manifest.better:
            return self.recipe.meets_targets(metrics, better)
        return self.recipe.meets_targets(metrics)

    def describe(self, train_samples: int | None = None) -> dict[str, Any]:
        """The contents of `plan --json` and `config.json`."""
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
        """Another process must find the benchmark's folder before it can import the recipe."""
        return Plan.from_description, (self.describe(), "The job")

    @classmethod
    def from_description(cls, description: dict[str, Any], origin: object) -> Self:
        values = {key: description[key] for key in cls.model_fields if key in description}
        values["departures"] = paired_departures(
            description.get("not_submittable_codes", ()),
            description.get("not_submittable_because", ()),
        )
        recipe_class = find_benchmark(values.get("locator", "")).recipe_class
        return cls.parse({**values, "recipe": recipe_class.parse(values["recipe"], origin)}, origin)
