"""Defines what the user asked for, before anything is resolved."""

import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from trainmark.errors import InputError
from trainmark.plan.frozen import KernelMode, Loader, Precision, Record, Scaling

Count = Annotated[int, Field(gt=0, le=2**20)]
Steps = Annotated[int, Field(gt=0, le=2**40)]
SEED_LIMIT = 2**32


class Options(Record):
    """The options of `trainmark run`. `None` leaves a choice to the platform's config."""

    platform: str | Path | None = None
    quick: bool = False
    data: Path | None = None
    out: Path = Path("results")
    nodes: Count | None = None
    devices: Count | None = None
    batch_size: Count | None = None
    global_batch_size: Count | None = None
    scaling: Scaling | None = None
    precision: Precision | None = None
    loader: Loader | None = None
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    compile: bool | None = None
    kernels: KernelMode = "auto"
    model: str | None = None
    weights: str | Path | None = None
    predictions: Path | None = None
    seed: Annotated[int, Field(ge=0, lt=SEED_LIMIT)] | None = None
    runs: Count = 1
    max_steps: Steps | None = None
    checkpoint_every: Steps | None = None
    resume: Path | None = None
    clear_caches: bool = False
    bind_cores: bool = False
    telemetry: bool = True
    tensorboard: bool = False
    profile: bool = False
    org: Annotated[str, Field(min_length=1)] = "unnamed"
    settings: dict[str, Any] = Field(default_factory=dict)
    ruleset: str | None = None
    #: What was found out about the user's own model. It is no flag: `own_model.py` fills it in.
    model_facts: dict[str, Any] | None = None

    @property
    def leaves_batch_free(self) -> bool:
        """Whether no option says anything about the batch."""
        return not (self.scaling or self.batch_size or self.global_batch_size)


def parse_settings(assignments: list[str]) -> dict[str, Any]:
    """Read `--set KEY=VALUE` options. A value is TOML, JSON, or else plain text."""
    settings = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment} has no value. Write --set KEY=VALUE.")
        settings[key.strip().replace("-", "_")] = _parse_value(text)
    return settings


def _parse_value(text: str) -> Any:
    # NVIDIA's EXTRA_CONFIG writes a list as (12000, 16000).
    literal = re.sub(r"^\((.*)\)$", r"[\1]", text)
    with suppress(ValueError, RecursionError):
        return tomllib.loads(f"value = {literal}")["value"]
    with suppress(ValueError, RecursionError):
        return json.loads(literal)
    return text.strip()
