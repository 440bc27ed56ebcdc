"""Finds a benchmark by name or folder, and loads its code only when it is needed."""

import builtins
import hashlib
import importlib
import re
import sys
from dataclasses import dataclass, replace
from importlib import resources
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Self
from urllib.parse import urlsplit, urlunsplit

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from trainmark.errors import InputError, suggest
from trainmark.files import read_toml
from trainmark.plan.frozen import Precision, Record
from trainmark.plan.recipe import Direction, Recipe
from trainmark.plan.rulesets import (
    DEFAULT_RULESET,
    find_ruleset,
    known_rulesets,
    round_of,
    rulesets_with,
)

_PACKAGE = "trainmark.benchmarks"
_MANIFEST = "benchmark.toml"
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", re.IGNORECASE)


class Download(Record):
    """One of the files that a benchmark's official data and starting weights come in."""

    #: The publisher's address.
    url: Annotated[str, Field(pattern=r"^https?://[^/]+/(.*/)?\w[\w.-]*$")]
    #: The file's size, where that is published.
    bytes: PositiveInt | None = None
    #: An estimate of a size that is not published. It serves only to check the room.
    estimated_gb: NonNegativeFloat = 0
    #: `md5:` or `sha256:` and then the digest, where one is published.
    checksum: Annotated[str, Field(pattern="^(md5:[0-9a-f]{32}|sha256:[0-9a-f]{64})$")] | None = (
        None
    )
    #: The page on which users must log in to get the file. They then bring it themselves.
    login: str | None = None
    #: The folder of the data set in which the file is kept as it is, with `.` for the top. Without
    #: one, it is removed once `arrange_data` has used it.
    kept_in: Annotated[str, Field(pattern=r"^(\.|\w[\w.-]*(/\w[\w.-]*)*)$")] | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(urlsplit(self.url).path).name

    def is_web_page(self, start: builtins.bytes, content_type: str = "") -> bool:
        """Return whether a web page came in place of this file, by its first bytes or type."""
        is_page = content_type.startswith("text/html") or _WEB_PAGE.match(start)
        return bool(is_page) and not self.name.endswith((".html", ".htm"))

    def address(self, mirror: str | None) -> str:
        """Return the URL to fetch. A mirror's query, such as a signature, stays at the end."""
        if not mirror:
            return self.url
        parts = urlsplit(mirror)
        return urlunsplit(parts._replace(path=f"{parts.path.rstrip('/')}/{self.name}"))


class Memory(Record):
    """An estimate for 16-bit training, from which a batch for unknown hardware is chosen."""

    #: What the model, its gradients and its optimizer take.
    fixed_gb: NonNegativeFloat = 0
    #: What each sample of a batch adds. In 32 bits it counts twice.
    per_sample_gb: NonNegativeFloat = 0

    def gb_per_sample(self, precision: Precision) -> float:
        return 2 * self.per_sample_gb if precision in ("fp32", "tf32") else self.per_sample_gb


class Disk(Record):
    """What the full recipe's own model takes on the disk, for `plan` and `doctor`."""

    #: One checkpoint, with the optimizer's state.
    checkpoint_gb: NonNegativeFloat
    #: The final weights.
    weights_gb: NonNegativeFloat


class Manifest(Record):
    """The contents of `benchmark.toml`."""

    #: The name that reports show.
    title: str
    #: The benchmark's name in MLPerf's logs. Without one, no run is submittable.
    mlperf_name: str | None = None
    #: The round of the MLPerf rules that its logs are checked against.
    ruleset: str = DEFAULT_RULESET
    #: How many runs make one score.
    runs: PositiveInt = 1
    #: What a throughput counts, in the plural.
    sample_unit: str = "samples"
    #: The names of the figures that an evaluation gives.
    metrics: tuple[str, ...]
    #: For each metric, whether `more` or `less` is better. For a metric that is not listed, more is
    #: better. One named `loss` must be listed if it has a target.
    better: dict[str, Direction] = Field(default_factory=dict)
    #: The metrics that the log's `eval_accuracy` carries, each under the name that the rules give
    #: it.
    logged_metrics: dict[str, str]
    #: The factor that turns those metrics into the fractions that the checker expects.
    logged_scale: float = 1
    #: The subclass of `Recipe`, as `module:name` in the benchmark's folder.
    recipe_class: str
    #: The subclass of `Workload`, named in the same way.
    workload_class: str
    #: The function behind `trainmark data check`.
    check_data: str | None = None
    #: The function that lists the files with a published checksum that a run reads. Without one,
    #: they are the downloads that lie in `--data`, if those are used as they are.
    published_files: str | None = None
    #: The function behind `trainmark data prepare`.
    prepare_data: str | None = None
    #: Patterns for the files and folders that it makes at the top of `--out`. If a user's file
    #: matches one, the command refuses before the work, and otherwise only after it.
    prepared_names: tuple[str, ...] = ()
    #: The function behind `trainmark evaluate --predictions`.
    score_predictions: str | None = None
    #: The files that `trainmark data fetch` gets, each with the keys listed under downloads.
    downloads: tuple[Download, ...] = ()
    #: What users must know of the licence of those files, and where else they are to be had.
    #: `data fetch` shows it first, and again if the hub refuses a file.
    terms: str = ""
    #: The function that unpacks and converts them. Without one, they are used as they are.
    arrange_data: str | None = None
    #: The optional extras that this function needs.
    fetch_needs: tuple[str, ...] = ()
    #: The disk space that fetching takes beyond the downloads of known or estimated size.
    fetched_gb: NonNegativeFloat = 0
    #: Another benchmark, whose official data is also this one's.
    data_of: str | None = None
    #: Where a run without `--weights` looks for them in `--data`. `{model}` stands for the model.
    starting_weights: tuple[str, ...] = ()
    #: Whether the full recipe needs `--data`.
    needs_data: bool = True
    #: Whether all batches have one shape, which CUDA graphs need.
    static_shapes: bool = False
    #: Whether the model has linear layers for `--precision fp8`.
    fp8: bool = False
    #: Whether its data can be loaded through DALI.
    dali: bool = True
    #: Other spellings of keys that `--set` accepts.
    aliases: dict[str, str] = Field(default_factory=dict)
    #: What a micro-batch costs beyond its samples, as a number of samples. It guides the global
    #: batch on several nodes.
    pass_cost_samples: NonNegativeFloat = 0
    #: An estimate of GPU memory, with the keys of the next table.
    memory: Memory = Memory()
    #: The sizes of what a run writes, with the keys listed under disk.
    disk: Disk | None = None
    #: The values of the full recipe.
    recipe: dict[str, Any]
    #: The values that `--quick` changes.
    quick: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _names_what_exists(self) -> Self:
        if self.ruleset not in known_rulesets():
            raise ValueError(
                f"mlperf-logging has no ruleset {self.ruleset}. "
                + suggest(self.ruleset, known_rulesets())
            )
        for metric in self.better:
            if metric not in self.metrics:
                raise ValueError(
                    f"better names no metric: {metric}. {suggest(metric, self.metrics)}"
                )
        return self


@dataclass(frozen=True)
class Benchmark:
    """A benchmark's folder and manifest. Its modules are imported when they are asked for."""

    #: What finds it again: a built-in name, or an absolute path.
    locator: str
    folder: Path
    manifest: Manifest

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_built_in(self) -> bool:
        return self.locator == self.name

    @property
    def recipe_class(self) -> type[Recipe]:
        recipe_class: type[Recipe] = self.load(self.manifest.recipe_class)
        return recipe_class

    def under(self, ruleset: str | None) -> Self:
        """Return this benchmark, judged by the rules that `--ruleset` names."""
        if ruleset is None:
            return self
        chosen, name = find_ruleset(ruleset), self.manifest.mlperf_name
        # Round 0.6 has another format of logs, which is read but not written.
        holding = [known for known in rulesets_with(name) if round_of(known) > (0, 6)]
        if chosen not in holding:
            fix = f"Choose from: {', '.join(holding)}." if holding else "Leave out --ruleset."
            raise InputError(f"{self.name} cannot be run under the ruleset {chosen}. {fix}")
        return replace(self, manifest=self.manifest.replace(ruleset=chosen))

    def recipe(self, quick: bool) -> Recipe:
        """Return the manifest's full or quick recipe, before any config or option changes it."""
        values = {**self.manifest.recipe, **(self.manifest.quick if quick else {})}
        return self.recipe_class.parse(values, self.folder / _MANIFEST)

    def load(self, reference: str) -> Any:
        """Import what the manifest names as `module:name`."""
        module, _, attribute = reference.partition(":")
        return getattr(importlib.import_module(f"{self.make_importable()}.{module}"), attribute)

    def make_importable(self) -> str:
        """Return its package's name. A folder outside trainmark gets a package in each process."""
        if self.is_built_in:
            return f"{_PACKAGE}.{self.name}"
        package = f"_trainmark_{hashlib.sha256(bytes(self.folder)).hexdigest()[:12]}"
        if package not in sys.modules:
            spec = ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [str(self.folder)]
            sys.modules[package] = module_from_spec(spec)
        return package


def builtin_folders() -> dict[str, Path]:
    """Return the folder of each benchmark that comes with trainmark."""
    root = Path(str(resources.files(_PACKAGE))).resolve()
    return {path.parent.name: path.parent for path in sorted(root.glob(f"*/{_MANIFEST}"))}


def is_benchmark(name_or_folder: str) -> bool:
    """Return whether this names a built-in benchmark, or a folder with a manifest."""
    return name_or_folder.lower() in builtin_folders() or Path(name_or_folder, _MANIFEST).is_file()


def find_benchmark(name_or_folder: str | Path) -> Benchmark:
    """Read the manifest of a built-in benchmark or of a folder."""
    builtin = builtin_folders()
    text = str(name_or_folder)
    folder = builtin.get(text.lower()) or Path(text).resolve()
    if not (folder / _MANIFEST).is_file():
        raise InputError(
            f"{text} is neither a benchmark nor a folder with a {_MANIFEST}. "
            + suggest(text.lower(), builtin)
        )
    manifest = Manifest.parse(read_toml(folder / _MANIFEST), folder / _MANIFEST)
    locator = folder.name if folder in builtin.values() else str(folder)
    return Benchmark(locator, folder, manifest)
