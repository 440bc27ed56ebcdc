"""What Mask R-CNN does without a model: scoring a file of results, and writing the quick set."""

import sys
from pathlib import Path
from typing import Any, cast

import msgspec

from trainmark.benchmarks.maskrcnn import coco, scenes
from trainmark.benchmarks.maskrcnn.data import Source, missing_masks, read_source
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.benchmarks.maskrcnn.run_lengths import RunLengths, checked, compressed
from trainmark.benchmarks.maskrcnn.scoring import Results, Scorer
from trainmark.errors import InputError
from trainmark.files import read_bytes, write_json
from trainmark.plan.plan import Plan


class _Prediction(msgspec.Struct):
    image_id: coco.Id
    category_id: coco.Id
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: RunLengths | None = None


def score_predictions(plan: Plan) -> dict[str, Any]:
    path, recipe = plan.options.predictions, cast(MaskRcnnRecipe, plan.recipe)
    assert path is not None
    truth = read_source(plan.data, "val", recipe.crowds_are_instances)
    predictions = _read_predictions(path, truth)
    _infer_missing_sizes(truth, predictions)
    sizes = {image.id: image.size for image in truth.document.images}
    box_results: Results = []
    mask_results: Results = []
    for number, item in enumerate(predictions):
        shared = {"image_id": item.image_id, "category_id": item.category_id, "score": item.score}
        if item.bbox:
            box_results.append({**shared, "bbox": list(item.bbox)})
        if item.segmentation:
            mask = checked(item.segmentation, sizes[item.image_id], f"{path}: result {number}")
            mask_results.append({**shared, "segmentation": compressed(mask)})
    scorer, metrics = Scorer(truth.document, truth.name), {}
    if box_results or not predictions:
        metrics["box_ap"] = scorer.average_precision(box_results, "bbox")
    if scorer.has_masks and (mask_results or not predictions):
        metrics["mask_ap"] = scorer.average_precision(mask_results, "segm")
    if not metrics:
        raise InputError(f"{path} has only masks, and {truth.name} has only boxes. Predict boxes.")
    if mask_results and (warning := missing_masks(truth)):
        print(f"Warning: {warning}", file=sys.stderr)
    return {"metrics": metrics, "eval_samples": len(sizes)}


def _read_predictions(path: Path, truth: Source) -> list[_Prediction]:
    raw = read_bytes(path, coco.LIMIT_BYTES)
    predictions: list[_Prediction] = coco.decode_json(raw, list[_Prediction], path)
    images = {image.id for image in truth.document.images}
    categories = {category.id for category in truth.document.categories}
    for number, item in enumerate(predictions):
        item.image_id, item.category_id = map(coco.plain_id, (item.image_id, item.category_id))
        if item.image_id not in images or item.category_id not in categories:
            raise InputError(
                f"{path}: result {number} has image {item.image_id} and category "
                f"{item.category_id}, but {truth.name} does not declare both. Score against the "
                "file they were made for."
            )
        if not (item.bbox or item.segmentation):
            raise InputError(
                f"{path}: result {number} has neither bbox nor segmentation. "
                "Use COCO's result format."
            )
    return predictions


def _infer_missing_sizes(truth: Source, predictions: list[_Prediction]) -> None:
    """From any run-length mask of the image. Without one, no score depends on its size."""
    unsized = {image.id: image for image in truth.document.images if not image.width}
    sizes = {item.image_id: item.segmentation.size for item in predictions if item.segmentation}
    for annotation in truth.document.annotations:
        if annotation.image_id in unsized:
            mask, _ = coco.segmentation_of(annotation, None, truth.name)
            if isinstance(mask, RunLengths):
                sizes[annotation.image_id] = mask.size
    for key, image in unsized.items():
        image.height, image.width = sizes.get(key, (1, 1))


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    if plan.data:
        raise InputError("COCO needs no preparing: unzip it, and pass the folder to `run --data`.")
    (out / "annotations").mkdir(exist_ok=True)
    for split in scenes.COUNTS:
        document, encoded = scenes.compose(split)
        (out / f"{split}2017").mkdir(exist_ok=True)
        for image, file in zip(document["images"], encoded, strict=True):
            (out / f"{split}2017" / image["file_name"]).write_bytes(file)
        write_json(out / "annotations" / f"instances_{split}2017.json", document)
    return {"train_samples": scenes.COUNTS["train"], "eval_samples": scenes.COUNTS["val"]}
