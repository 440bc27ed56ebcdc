"""What `plan` can tell from this machine's files about a run's data and weights."""

from pathlib import Path
from typing import NamedTuple

from trainmark import api
from trainmark.data.weights.hub import is_hub_name
from trainmark.errors import InputError
from trainmark.plan.departures import (
    Departure,
    DepartureCode,
)
from trainmark.plan.plan import Plan
from trainmark.plan.starting_weights import (
    absent_weights,
    is_refused_without_weights,
    needs_starting_weights,
    usual_place,
)


class Outlook(NamedTuple):
    #: Why `run` would refuse to start.
    obstacles: list[str]
    warnings: list[str]
    departures: list[Departure]


def look_at_files(plan: Plan) -> Outlook:
    """A path that is not here is no obstacle, since the job's nodes may have it."""
    outlook, weights = Outlook([], [], []), plan.options.weights
    if plan.data and plan.data.exists():
        try:
            api.require_data(plan)
        except InputError as error:
            outlook.obstacles.append(str(error))
    elif plan.data:
        needs_weights = needs_starting_weights(plan) and not weights
        holding = f", with the starting weights as {usual_place(plan)}" if needs_weights else ""
        outlook.warnings.append(
            f"--data {plan.data} does not exist on this machine. Each node must have it{holding}."
        )
    if weights and not _can_be_had(weights):
        outlook.warnings.append(
            f"--weights {weights} does not exist on this machine. Each node must have it."
        )
    if absence := absent_weights(plan):
        is_refused = is_refused_without_weights(plan)
        (outlook.obstacles if is_refused else outlook.warnings).append(absence)
        if plan.benchmark.manifest.mlperf_name:
            sentence = "the starting weights are absent"
            outlook.departures.append(Departure(DepartureCode.UNOFFICIAL_WEIGHTS, sentence))
    return outlook


def _can_be_had(weights: str | Path) -> bool:
    return Path(weights).exists() or is_hub_name(weights)
