"""Decides which base weights and which adapters a run starts from."""

from collections.abc import Iterator
from pathlib import Path

from trainmark import InputError
from trainmark.benchmarks.llama2_70b_lora import adapters, provenance
from trainmark.benchmarks.llama2_70b_lora.base import StoredBase, fill_at_random
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama
from trainmark.benchmarks.llama2_70b_lora.quick import QUICK_BASE
from trainmark.benchmarks.llama2_70b_lora.recipe import QUICK_MODEL
from trainmark.data.weights.reading import locate_weights
from trainmark.plan.departures import TRAINED_WEIGHTS, Departure, DepartureCode
from trainmark.plan.plan import Plan


class StartingPoint:
    """A model's weights, found and checked but not yet read.

    `--weights` names a base model, or else the adapters of a run, which say where their base lies.
    """

    def __init__(self, plan: Plan, model: AdaptedLlama, is_for_speed: bool) -> None:
        self._plan, self._model = plan, model
        given = locate_weights(plan.options.weights) if plan.options.weights else None
        self._saved = adapters.read_adapters(given) if given else None
        #: A file of weights or an index of such files, or None for random weights.
        self.base_file = given if given and not self._saved else self._find_base(is_for_speed)
        self._base = StoredBase(self.base_file, model) if self.base_file else None

    def _find_base(self, is_for_speed: bool) -> Path | None:
        plan, saved = self._plan, self._saved
        if saved and Path(saved.base_source).is_file():
            return Path(saved.base_source)
        if not plan.recipe.starts_from_pretrained():
            return None
        if plan.recipe.model == QUICK_MODEL:
            return QUICK_BASE
        # Random weights train as fast, and spare a measurement the reading of 138 GB.
        if is_for_speed and not saved:
            return None
        in_data = plan.replace(options=plan.options.replace(weights=None)).starting_weights
        return locate_weights(in_data) if in_data else None

    @property
    def departures(self) -> list[Departure]:
        if self._saved:
            return [TRAINED_WEIGHTS]
        if self.base_file is None:
            reason = "the base model has random weights"
        elif self._plan.has_official_model:
            reason = provenance.unofficial_because(self.base_file)
        else:
            reason = ""  # the plan already says that it is another model
        return [Departure(DepartureCode.UNOFFICIAL_WEIGHTS, reason)] if reason else []

    def notes(self) -> Iterator[str]:
        """Say what is adapted, and if saved adapters were trained on a base rounded otherwise."""
        if not self._plan.options.quick:
            yield f"Adapting {self.base_file or 'random weights'}."
        now = self._plan.precision
        trained = self._saved.base_precision if self._saved else now
        if (trained == "fp8") != (now == "fp8"):
            yield (
                f"The adapters were trained on a base in {trained}, which is now in {now}. For "
                f"the run's own score, give --precision {trained}."
            )

    def fill(self, seed: int) -> str:
        """Fill this rank's part of the model, and return the fingerprint of the base."""
        model, saved = self._model, self._saved
        if saved and saved.base_source and not self._base:
            raise InputError(
                f"{saved.path} adapts the base weights in {saved.base_source}, which are gone. "
                "Put them back, or name a folder of data that holds them with --data."
            )
        fingerprint = self._base.load() if self._base else fill_at_random(model, seed)
        if saved:
            saved.refuse_other_base(fingerprint)
            saved.load(model)
        else:
            adapters.initialise(model, seed)
        # The loop loads this checkpoint later, and knows nothing of a base.
        checkpoint = self._plan.recipe.engine.start_from
        if checkpoint and (continued := adapters.read_adapters(Path(checkpoint))):
            continued.refuse_other_base(fingerprint)
        return fingerprint
