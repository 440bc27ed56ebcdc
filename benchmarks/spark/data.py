"""Opens images without labels: in one folder, in class folders, or as ImageNet is kept."""

from pathlib import Path
from typing import Any, cast

import numpy as np

from trainmark.benchmarks.spark.recipe import SparkRecipe
from trainmark.data.images import fashion
from trainmark.data.images.damage import find_damaged
from trainmark.data.images.folders import images_below, locate, refusal
from trainmark.data.images.sets import FileSet, ImageSet, Subset, split_off
from trainmark.data.images.shard_set import Shards, ShardSet
from trainmark.plan.plan import Plan

_LARGEST_HELD_OUT_SHARE = 0.1


def open_images(root: Path | None, recipe: SparkRecipe) -> tuple[ImageSet, ImageSet]:
    """Return the training and held-out images. Without `val/`, some are set aside."""
    if root is None:
        train, val = fashion.load_images("train"), fashion.load_images("val")
        return _evenly(train, recipe.train_samples), _evenly(val, recipe.held_out)
    train_at, val_at = locate(root, "train"), locate(root, "val")
    images = _open(train_at or root)
    if train_at and val_at:
        return images, _evenly(_open(val_at), recipe.held_out)
    return split_off(
        images, max(1, min(recipe.held_out, int(len(images) * _LARGEST_HELD_OUT_SHARE)))
    )


def shard_gaps(root: Path | None) -> list[str]:
    """Return a message for each split that seems to lack shards."""
    places = [locate(root, split) for split in ("train", "val")] if root else []
    return [gap for place in places if isinstance(place, Shards) and (gap := place.gaps())]


def _open(place: Shards | Path) -> ImageSet:
    if isinstance(place, Shards):
        return ShardSet(place, classes=None)
    if not (names := images_below(place, ".")):
        raise refusal(place, "holds no images", "Name a folder of them; classes are not needed.")
    return FileSet(place, [name.removeprefix("./") for name in names], [0] * len(names))


def _evenly(images: ImageSet, count: int) -> ImageSet:
    """Return up to `count` evenly spaced images of the set."""
    return Subset(images, np.linspace(0, len(images) - 1, min(count, len(images)), dtype=np.int64))


def check_data(plan: Plan) -> dict[str, Any]:
    """Decode every image that a run would read, and name all that are bad (`data check`)."""
    train, val = open_images(plan.data, cast(SparkRecipe, plan.recipe))
    problems = shard_gaps(plan.data)
    problems += find_damaged(train, plan.options.workers) + find_damaged(val, plan.options.workers)
    return {"train_samples": len(train), "eval_samples": len(val), "problems": problems}
