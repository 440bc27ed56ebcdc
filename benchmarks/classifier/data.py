"""Opens the classifier's images: `--data`, or the folders that its recipe names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from trainmark.benchmarks.classifier.recipe import ClassifierRecipe
from trainmark.data.images.damage import check_dataset
from trainmark.data.images.dataset import Dataset, count_classes, open_dataset, open_splits
from trainmark.data.images.folders import class_folders
from trainmark.data.images.sets import split_off
from trainmark.errors import InputError
from trainmark.plan.plan import Plan


def count_outputs(plan: Plan) -> int:
    """Return the recipe's number of classes, or the training images' if they have more."""
    recipe = cast(ClassifierRecipe, plan.recipe)
    if recipe.train_folder:
        return max(recipe.num_classes, len(class_folders(Path(recipe.train_folder))))
    return max(recipe.num_classes, count_classes(plan.data))


def open_images(
    plan: Plan, outputs: int, with_train: bool = True, trained_classes: Sequence[str] = ()
) -> Dataset:
    """Open both splits. `trained_classes` is the label order that loaded weights name."""
    recipe = cast(ClassifierRecipe, plan.recipe)
    train = Path(recipe.train_folder) if recipe.train_folder else None
    val = Path(recipe.eval_folder) if recipe.eval_folder else None
    if not (train or val) and (plan.data or plan.options.quick):
        return open_dataset(plan.data, outputs, with_train, trained_classes)
    if val and (train or not with_train):
        return open_splits(train, val, val, outputs, with_train, trained_classes)
    if train is None:
        raise InputError("No training images are named. Add --data, --set train_folder or --quick.")

    # One folder serves as both splits, and `train_share` divides it.
    if recipe.train_share == 1 and recipe.engine.evaluate:
        raise InputError("Nothing is left to evaluate on. Set eval_folder, or train_share below 1.")
    data = open_splits(train, train, train, outputs, with_train, trained_classes)
    if recipe.train_share == 1:
        return replace(data, val=None)
    assert data.val is not None
    kept, held_out = split_off(data.val, round(len(data.val) * (1 - recipe.train_share)))
    return replace(data, train=kept if with_train else None, val=held_out)


def check_data(plan: Plan) -> dict[str, Any]:
    """Decode every image that a run would read, and name all that are bad (`data check`)."""
    return check_dataset(open_images(plan, count_outputs(plan)), plan.options.workers)
