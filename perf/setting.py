from dataclasses import dataclass
from pathlib import Path

from trainmark.plan.frozen import Precision

#: Forward and backward at 224 px, from torchvision's count of multiply-adds.
FLOPS_PER_IMAGE = 3 * 2 * 4.089e9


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
