"""Looks up a model that the user names, once, and keeps what was found in the options.

The options go to every rank and into every stored plan. So only one process needs the model's
files or the network, and a stored plan opens without them.
"""

from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from trainmark.errors import InputError
from trainmark.plan.benchmarks import Benchmark, Memory
from trainmark.plan.frozen import Record
from trainmark.plan.options import Options
from trainmark.plan.recipe import Recipe

#: The recipe's key that holds what was found. Nobody sets it.
FACTS = "facts"
#: The recipe's key that identifies a model whose name does not, such as a `config.json`.
ARCHITECTURE = "architecture"
#: The recipe's key that cuts a model down to its first layers.
LAYERS = "layers"


class FoundModel(Record):
    """What a benchmark has found out about the model that the user named."""

    #: The model's name, which for a file or folder is its absolute path.
    model: str
    #: The values of the keys that follow from the model, such as the size of its input.
    settings: dict[str, Any]
    #: The value of the recipe's key `facts`.
    facts: dict[str, Any]


class OwnModelRecipe(Recipe):
    """The recipe of a benchmark that trains whichever model the user names."""

    #: The function that may use torch and the network, as `module:name` in the benchmark's folder.
    #: It takes the recipe, what the user has set of `keys_of_the_work`, and whether the run is
    #: quick. It returns a `FoundModel`.
    lookup_function: ClassVar[str]
    #: The keys that say, beside `model`, what is trained. `accept` takes them for no rehearsal.
    keys_of_the_work: ClassVar[frozenset[str]]

    @classmethod
    @abstractmethod
    def needs_lookup(cls, model: str | None, given: Collection[str]) -> bool:
        """Return whether the user's model, if any, and the keys that are given need a lookup."""

    def get_memory(self) -> Memory | None:
        """Return what an unsharded model takes, if that is known better than by the manifest."""
        return None


def takes_own_model(benchmark: Benchmark) -> bool:
    return issubclass(benchmark.recipe_class, OwnModelRecipe)


def named_model(options: Options) -> str | None:
    """Return the model that `--set model` or else `--model` names."""
    model = options.settings.get("model", options.model)
    return None if model is None else str(model)


def model_path(model: str | None) -> Path | None:
    """Return the file or folder that a model's name stands for, after its lookup."""
    return Path(model) if model and Path(model).is_absolute() else None


def lacks_lookup(benchmark: Benchmark, options: Options) -> bool:
    """Return whether these options name a model that has yet to be looked up."""
    recipe_class, model = benchmark.recipe_class, named_model(options)
    if not issubclass(recipe_class, OwnModelRecipe):
        return False
    if FACTS in options.settings:
        raise InputError(f"--set {FACTS}: trainmark finds these out by itself. Leave it out.")
    if options.model_facts and options.model_facts["model"] == model:
        return False
    return recipe_class.needs_lookup(model, options.settings.keys())


def look_up(benchmark: Benchmark, options: Options) -> FoundModel:
    """Look the model up, or refuse one that cannot be trained."""
    recipe = benchmark.recipe(options.quick)
    assert isinstance(recipe, OwnModelRecipe)
    given = {
        key: options.settings[key] for key in recipe.keys_of_the_work & options.settings.keys()
    }
    recipe = recipe.replace("--model", model=named_model(options) or recipe.model)
    found: FoundModel = benchmark.load(recipe.lookup_function)(recipe, given, options.quick)
    return found


def with_found_model(options: Options, found: FoundModel) -> Options:
    """Keep what was found. Its settings join those of `--set`, by which results are told apart."""
    settings = {key: value for key, value in options.settings.items() if key != "model"}
    return options.replace(
        model=found.model,
        settings=settings | found.settings,
        model_facts={"model": found.model, FACTS: found.facts},
    )


def with_model_looked_up(benchmark: Benchmark, options: Options) -> Options:
    """Return `options` with their model looked up in this process, unless that has been done."""
    if not lacks_lookup(benchmark, options):
        return options
    return with_found_model(options, look_up(benchmark, options))


def found_facts(options: Options) -> dict[str, Any]:
    """Return the recipe's `facts` as a setting, if they were found for the options' model."""
    found = options.model_facts
    return {FACTS: found[FACTS]} if found and found["model"] == named_model(options) else {}
