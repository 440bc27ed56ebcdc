"""What both sides of each comparison work on."""

import json
import os
from pathlib import Path

import numpy as np
from PIL import Image

from trainmark.benchmarks.maskrcnn import quick_data

IMAGES = 512
COCO_COPIES = 10


def public_data(relative: str) -> Path | None:
    root = os.environ.get("TRAINMARK_TEST_DATA")
    return Path(root, relative) if root else None


def write_jpegs(folder: Path) -> None:
    """ImageNet's usual 500 x 375 pixels and 100 kB, from real photographs where there are some."""
    photos = sorted(source.rglob("*.jpg")) if (source := public_data("coco-small")) else []
    for number in range(IMAGES):
        if photos:
            image = Image.open(photos[number % len(photos)]).convert("RGB")
        else:
            image = Image.fromarray(
                np.random.default_rng(number).integers(0, 256, (90, 120, 3), np.uint8)
            )
        for split in ("train", "val")[: 1 + (number < 8)]:
            (folder / split / str(number % 8)).mkdir(parents=True, exist_ok=True)
            image.resize((500, 375)).save(
                folder / split / str(number % 8) / f"{number}.jpg", quality=95
            )


def write_coco(folder: Path) -> None:
    """Ground truth and detections: the public known-answer files many times over, or scenes."""
    if source := public_data("coco-known-answer"):
        truth = json.loads((source / "instances_val2014_100.json").read_text())
        boxes, masks = (
            json.loads((source / f"instances_val2014_fake{kind}100_results.json").read_text())
            for kind in ("bbox", "segm")
        )
    else:
        truth = quick_data.compose("val")[0]
        boxes, masks = (
            [
                {"score": 0.5, **{key: entry[key] for key in ("image_id", "category_id", field)}}
                for entry in truth["annotations"]
            ]
            for field in ("bbox", "segmentation")
        )

    def copies(items: list[dict], *keys: str) -> list[dict]:
        return [
            item | {key: item[key] * COCO_COPIES + n for key in keys}
            for item in items
            for n in range(COCO_COPIES)
        ]

    truth |= {"info": {}, "images": copies(truth["images"], "id")}
    truth["annotations"] = copies(truth["annotations"], "id", "image_id")
    for name, contents in (
        ("truth", truth),
        ("bbox", copies(boxes, "image_id")),
        ("segm", copies(masks, "image_id")),
    ):
        (folder / f"{name}.json").write_text(json.dumps(contents))
