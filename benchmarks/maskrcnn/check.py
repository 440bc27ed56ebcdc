"""`data check`: reads every image and mask, and warns of what may not fit."""

import io
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image

from trainmark.benchmarks.maskrcnn.data import (
    PAINTED_MASKS,
    Dataset,
    Source,
    Split,
    boxes_only,
    missing_masks,
    open_dataset,
)
from trainmark.benchmarks.maskrcnn.reading import read_batch
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.benchmarks.maskrcnn.scoring import Scorer
from trainmark.data.images.damage import find_problems
from trainmark.data.images.sets import DECODE_ERRORS
from trainmark.errors import abridge
from trainmark.plan.plan import Plan
from trainmark.wording import counted

_TURNED_OR_MIRRORED = range(2, 9)
#: COCO 2017 has about 1%.
_UNUSUAL_CROWD_SHARE = 0.1


def check_data(plan: Plan) -> dict[str, Any]:
    recipe = cast(MaskRcnnRecipe, plan.recipe)
    data, truth = open_dataset(plan.data, recipe.num_classes, True, (), recipe.crowds_are_instances)
    assert data.train is not None
    Scorer(truth.document, truth.name)
    problems: list[str] = []
    rotated: set[str] = set()
    for split in (data.train, data.val):
        attempt = partial(_try_image, split, rotated)
        problems += find_problems(attempt, len(split), plan.options.workers)
    return {
        "train_samples": len(data.train),
        "eval_samples": len(data.val),
        **data.left_out,
        "images_with_exif_rotation": len(rotated),
        "unofficial_because": data.unofficial_because,
        "warnings": _warnings(data, truth, sorted(rotated)),
        "problems": problems,
    }


def _try_image(split: Split, rotated: set[str], index: int) -> None:
    with suppress(*DECODE_ERRORS):  # reading the batch names the damage
        header = Image.open(io.BytesIO(split.images.read(index)[0]))
        if header.getexif().get(ExifTags.Base.Orientation) in _TURNED_OR_MIRRORED:
            rotated.add(split.images.name(index))
    read_batch(split, np.array([index]), np.zeros(1), (32, 32), decode=True)


def _warnings(data: Dataset, truth: Source, rotated: list[str]) -> list[str]:
    warnings = [boxes_only(name) for name in data.without_masks]
    if not warnings and (some_missing := missing_masks(truth)):
        warnings.append(some_missing)
    if rotated:
        warnings.append(
            f"EXIF rotation is ignored, but is set in {counted(len(rotated), 'image')}: "
            f"{abridge(rotated)}. Annotations that were drawn on the rotated picture do not fit. "
            "In that case, save those images rotated, for example with `mogrify -auto-orient`."
        )
    assert data.train and data.train.instances  # noqa: PT018
    crowds = data.left_out.get("crowd_regions", 0)
    if crowds > _UNUSUAL_CROWD_SHARE * (crowds + len(data.train.instances.labels)):
        warnings.append(f"Training leaves out {counted(crowds, 'crowd region')}. {PAINTED_MASKS}")
    return warnings
