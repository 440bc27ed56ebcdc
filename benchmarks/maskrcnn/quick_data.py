"""The quick data set: scenes composed from Fashion-MNIST items, annotated by construction."""

from typing import Any

import numpy as np
from PIL import Image

from trainmark.benchmarks.maskrcnn.masks import encode_part
from trainmark.data.images import fashion

COUNTS = {"train": 800, "val": 96}
# Trouser, pullover, sneaker and bag. Their labels serve as category ids, gaps and all.
_CATEGORIES = (1, 2, 7, 8)
_SHORT_SIDE, _LONG_SIDE = 96, 128
_ITEM_SIDES = (32, 57)
_FOREGROUND_FROM = 16


def compose(split: str) -> tuple[dict[str, Any], list[bytes]]:
    """Return a COCO document, and the JPEG of each of its images. The splits share no item."""
    items, labels = fashion.load_arrays(split)
    usable = np.flatnonzero(np.isin(labels, _CATEGORIES))
    random = np.random.default_rng(list(COUNTS).index(split))
    annotations: list[dict[str, Any]] = []
    images, encoded = [], []
    for number in range(COUNTS[split]):
        height, width = random.permutation([_SHORT_SIDE, _LONG_SIDE]).tolist()
        scene = np.full((height, width, 3), random.integers(0, 70, 3), np.uint8)
        is_taken = np.zeros((height, width), bool)
        for item in random.choice(usable, 4):
            side = int(random.integers(*_ITEM_SIDES))
            top, left = int(random.integers(height - side)), int(random.integers(width - side))
            grey = np.asarray(
                Image.fromarray(items[item]).resize((side, side), Image.Resampling.BILINEAR)
            )
            mask = grey >= _FOREGROUND_FROM
            place = np.s_[top : top + side, left : left + side]
            if (is_taken[place] & mask).any():
                continue
            is_taken[place] |= mask
            scene[place][mask] = (100 + 0.6 * grey[mask, None]) * random.uniform(0.7, 1, 3)
            rows, columns = np.nonzero(mask)
            box = [left + columns.min(), top + rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number + 1,
                    "category_id": int(labels[item]),
                    "bbox": [int(value) for value in box],
                    "area": len(rows),
                    "iscrowd": 0,
                    "segmentation": encode_part(mask, top, left, height, width),
                }
            )
        images.append(
            {
                "id": number + 1,
                "file_name": f"{number + 1:05d}.jpg",
                "height": height,
                "width": width,
            }
        )
        encoded.append(fashion.to_jpeg(scene))
    categories = [{"id": label, "name": fashion.CLASSES[label][2:]} for label in _CATEGORIES]
    info = {
        "description": "Scenes composed from Fashion-MNIST (MIT, Zalando SE); masks by threshold"
    }
    document = {
        "info": info,
        "images": images,
        "annotations": annotations,
        "categories": categories,
    }
    return document, encoded
