from dataclasses import dataclass
from pathlib import Path

from trainmark.config.record import Precision


@dataclass(frozen=True)
class Setting:
    """What the two sides of one comparison share."""

    folder: Path
    device: str
    precision: Precision
    workers: int
    batch: int
    #: In one round.
    steps: int
