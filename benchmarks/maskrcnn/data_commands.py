"""What `data fetch`, `data check` and `data prepare` do for Mask R-CNN."""

import io
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ExifTags, Image

from trainmark.benchmarks.maskrcnn import quick_data
from trainmark.benchmarks.maskrcnn.data import (
    PAINTED_MASKS,
    Dataset,
    Source,
    Split,
    boxes_only,
    missing_masks,
    open_dataset,
)
from trainmark.benchmarks.maskrcnn.loader import read_batch
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.benchmarks.maskrcnn.scoring import Scorer
from trainmark.benchmarks.maskrcnn.weights import read_caffe_backbone
from trainmark.data.images.damage import find_problems
from trainmark.data.images.sets import DECODE_ERRORS
from trainmark.errors import InputError, abridge
from trainmark.files import write_json
from trainmark.plan.plan import Plan
from trainmark.progress_bar import showing_progress
from trainmark.wording import counted

_BACKBONE = "R-50.pkl"
_WANTED = ("train2017/", "val2017/", "annotations/instances_")
#: The values of the EXIF orientation that turn or mirror an image.
_TURNED_OR_MIRRORED = range(2, 9)
#: In COCO 2017, about 1% of the annotations are crowds.
_UNUSUAL_CROWD_SHARE = 0.1


def arrange_data(plan: Plan, files: dict[str, Path], scratch: Path, out: Path) -> dict[str, Any]:
    """Unpack COCO's archives, and verify the backbone."""
    # The backbone has no published checksum, so it is verified by reading it.
    read_caffe_backbone(files[_BACKBONE])
    unpacked = sum(_unzip(path, out) for path in files.values() if path.suffix == ".zip")
    return {"unpacked_files": unpacked}


def _unzip(path: Path, out: Path) -> int:
    with zipfile.ZipFile(path) as archive, showing_progress(f"Unpacking {path.name}") as report:
        names = [name for name in archive.namelist() if name.startswith(_WANTED)]
        names = [name for name in names if not name.endswith("/")]
        for done, name in enumerate(names, start=1):
            archive.extract(name, out)
            report(done, len(names))
    return len(names)


def check_data(plan: Plan) -> dict[str, Any]:
    """Read every image and mask, and warn of what may not fit."""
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
    """Read an image and its masks, and add its name to `rotated` if EXIF turns it."""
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


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    """Write the quick data into `out` in COCO's layout."""
    if plan.data:
        raise InputError("COCO needs no preparing: unzip it, and pass the folder to `run --data`.")
    (out / "annotations").mkdir(exist_ok=True)
    for split in quick_data.COUNTS:
        document, encoded = quick_data.compose(split)
        (out / f"{split}2017").mkdir(exist_ok=True)
        for image, file in zip(document["images"], encoded, strict=True):
            (out / f"{split}2017" / image["file_name"]).write_bytes(file)
        write_json(out / "annotations" / f"instances_{split}2017.json", document)
    return {"train_samples": quick_data.COUNTS["train"], "eval_samples": quick_data.COUNTS["val"]}
