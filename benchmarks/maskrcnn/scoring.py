"""COCO average precision, by hotcoco."""

from typing import Any

import hotcoco
import torch

from trainmark.benchmarks.maskrcnn import masks
from trainmark.benchmarks.maskrcnn.batch import Detections
from trainmark.benchmarks.maskrcnn.coco import Document, RunLengths, segmentation_of
from trainmark.errors import InputError

Results = list[dict[str, Any]]


class Scorer:
    """Every image counts, with its crowds and with the boxes that training leaves out."""

    def __init__(self, document: Document, source: str) -> None:
        images = {image.id: image for image in document.images}
        if all(annotation.iscrowd for annotation in document.annotations):
            raise InputError(
                f"{source} has no instances to score against. Name an annotated split."
            )
        annotations = []
        for number, annotation in enumerate(document.annotations, start=1):
            image, box = images[annotation.image_id], annotation.bbox
            mask, _ = segmentation_of(annotation, image, source)
            mask = mask or RunLengths((image.height, image.width), [image.height * image.width])
            annotations.append(
                {
                    "id": number,
                    "image_id": image.id,
                    "category_id": annotation.category_id,
                    "bbox": list(box),
                    "area": max(0, box[2] * box[3]) if annotation.area is None else annotation.area,
                    "iscrowd": int(bool(annotation.iscrowd)),
                    "segmentation": masks.compressed(mask)
                    if isinstance(mask, RunLengths)
                    else mask,
                }
            )
        self._truth = hotcoco.COCO(
            {
                "images": [
                    {"id": image.id, "height": image.height, "width": image.width, "file_name": ""}
                    for image in images.values()
                ],
                "categories": [
                    {"id": item.id, "name": str(item.id)} for item in document.categories
                ],
                "annotations": annotations,
            }
        )

    def average_precision(self, results: Results, kind: str) -> float:
        """`kind` is `bbox` or `segm`."""
        if not results:
            return 0.0
        evaluation = hotcoco.COCOeval(self._truth, self._truth.load_res(results), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summary_lines()
        return float(evaluation.stats[0])


def to_results(
    found: Detections,
    image_id: int,
    resized: tuple[int, int],
    original: tuple[int, int],
    category_ids: tuple[int, ...],
) -> tuple[Results, Results]:
    """One image's detections as COCO box results and mask results."""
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
