"""Scores detections by COCO's average precision, with hotcoco."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import hotcoco
import msgspec
import torch

from trainmark.benchmarks.maskrcnn import masks
from trainmark.benchmarks.maskrcnn.batch import Detections
from trainmark.benchmarks.maskrcnn.coco import (
    LIMIT_BYTES,
    Annotation,
    Document,
    Id,
    Image,
    decode_json,
    id_order,
    plain_id,
    segmentation_of,
)
from trainmark.benchmarks.maskrcnn.data import Source, missing_masks, read_source
from trainmark.benchmarks.maskrcnn.masks import RunLengths, checked, compressed
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.errors import InputError
from trainmark.files import read_bytes
from trainmark.plan.plan import Plan

Results = list[dict[str, Any]]


class Scorer:
    """Scores results against every image, with crowds and the boxes that training leaves out."""

    def __init__(self, document: Document, source: str) -> None:
        if all(annotation.iscrowd for annotation in document.annotations):
            raise InputError(
                f"{source} has no instances to score against. Name an annotated split."
            )
        self.has_masks = document.has_masks
        # hotcoco takes only numbers. Equal scores rank in the order of the ids, so that is kept.
        self._image_numbers = _numbered(image.id for image in document.images)
        self._category_numbers = _numbered(category.id for category in document.categories)
        images = {image.id: image for image in document.images}
        annotations = [
            self._renumbered({"id": number, **_truth(item, images[item.image_id], source)})
            for number, item in enumerate(document.annotations, start=1)
        ]
        self._truth = hotcoco.COCO(
            {
                "images": [
                    {
                        "id": number,
                        "height": images[key].height,
                        "width": images[key].width,
                        "file_name": "",
                    }
                    for key, number in self._image_numbers.items()
                ],
                "categories": [
                    {"id": number, "name": str(number)}
                    for number in self._category_numbers.values()
                ],
                "annotations": annotations,
            }
        )

    def _renumbered(self, entry: dict[str, Any]) -> dict[str, Any]:
        return {
            **entry,
            "image_id": self._image_numbers[entry["image_id"]],
            "category_id": self._category_numbers[entry["category_id"]],
        }

    def average_precision(self, results: Results, kind: str) -> float:
        """Return the AP over IoUs of 0.5 to 0.95. `kind` is `bbox` or `segm`."""
        known = (result for result in results if result["category_id"] in self._category_numbers)
        if not (results := list(map(self._renumbered, known))):
            return 0.0
        evaluation = hotcoco.COCOeval(self._truth, self._truth.load_res(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()
        return float(evaluation.stats[0])


def _numbered(ids: Iterable[Id]) -> dict[Id, int]:
    return {key: number for number, key in enumerate(sorted(ids, key=id_order), start=1)}


def _truth(annotation: Annotation, image: Image, source: str) -> dict[str, Any]:
    mask, _ = segmentation_of(annotation, image, source)
    mask = mask or RunLengths(image.size, [image.height * image.width])
    box = annotation.bbox
    return {
        "image_id": image.id,
        "category_id": annotation.category_id,
        "bbox": list(box),
        "area": max(0, box[2] * box[3]) if annotation.area is None else annotation.area,
        "iscrowd": int(bool(annotation.iscrowd)),
        "segmentation": compressed(mask) if isinstance(mask, RunLengths) else mask,
    }


def to_results(
    found: Detections,
    image_id: Id,
    resized: tuple[int, int],
    original: tuple[int, int],
    category_ids: tuple[Id, ...],
) -> tuple[Results, Results]:
    """Return one image's detections as COCO box results and mask results."""
    ratios = [original[1] / resized[1], original[0] / resized[0]] * 2
    corners = (found.boxes * torch.tensor(ratios)).tolist()
    box_results, mask_results = [], []
    for box, label, score, mask in zip(
        corners, found.labels.tolist(), found.scores.tolist(), found.masks, strict=True
    ):
        if label <= len(category_ids):
            shared = {"image_id": image_id, "category_id": category_ids[label - 1], "score": score}
            box_results.append(
                {**shared, "bbox": [*box[:2], box[2] - box[0] + 1, box[3] - box[1] + 1]}
            )
            mask_results.append({**shared, "segmentation": masks.paste(mask, box, *original)})
    return box_results, mask_results


class _Prediction(msgspec.Struct):
    image_id: Id
    category_id: Id
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: RunLengths | None = None


def score_predictions(plan: Plan) -> dict[str, Any]:
    """Score a file of results without a model (`evaluate --predictions`)."""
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
    scorer = Scorer(truth.document, truth.name)
    metrics = {}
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
    raw = read_bytes(path, LIMIT_BYTES)
    predictions: list[_Prediction] = decode_json(raw, list[_Prediction], path)
    images = {image.id for image in truth.document.images}
    categories = {category.id for category in truth.document.categories}
    for number, item in enumerate(predictions):
        item.image_id, item.category_id = map(plain_id, (item.image_id, item.category_id))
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
    """Give unsized images the size of any of their run-length masks.

    Without such a mask, no score depends on the size.
    """
    unsized = {image.id: image for image in truth.document.images if not image.width}
    sizes = {item.image_id: item.segmentation.size for item in predictions if item.segmentation}
    for annotation in truth.document.annotations:
        if annotation.image_id in unsized:
            mask, _ = segmentation_of(annotation, None, truth.name)
            if isinstance(mask, RunLengths):
                sizes[annotation.image_id] = mask.size
    for key, image in unsized.items():
        image.height, image.width = sizes.get(key, (1, 1))
