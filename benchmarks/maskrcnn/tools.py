"""What Mask R-CNN does without a model: checking and preparing data, and scoring files."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trainmark.benchmarks.maskrcnn import coco, masks, scenes
from trainmark.benchmarks.maskrcnn.data import Split, open_dataset, read_source
from trainmark.benchmarks.maskrcnn.reading import read_batch
from trainmark.benchmarks.maskrcnn.recipe import MaskRcnnRecipe
from trainmark.benchmarks.maskrcnn.scoring import Results, Scorer
from trainmark.config.hardware import usable_cores
from trainmark.config.plan import Plan
from trainmark.errors import InputError
from trainmark.files import read_bytes, write_json


class _Prediction(msgspec.Struct):
    image_id: int
    category_id: int
    score: float
    bbox: tuple[float, float, float, float] | None = None
    segmentation: coco.RunLengths | None = None


def score_predictions(plan: Plan) -> dict[str, Any]:
    path, truth = plan.options.predictions, read_source(plan.data, "val")
    assert path is not None
    predictions = coco.decode_json(read_bytes(path, coco.LIMIT_BYTES), list[_Prediction], path)
    images = {image.id: image for image in truth.document.images}
    categories = {category.id for category in truth.document.categories}
    box_results: Results = []
    mask_results: Results = []
    for number, item in enumerate(predictions):
        where = f"{path}: result {number}"
        if item.image_id not in images or item.category_id not in categories:
            raise InputError(
                f"{where} has image {item.image_id} and category {item.category_id}, but "
                f"{truth.name} does not declare both. Score against the file they were made for."
            )
        if not (item.bbox or item.segmentation):
            raise InputError(
                f"{where} has neither bbox nor segmentation. Use COCO's result format."
            )
        shared = {"image_id": item.image_id, "category_id": item.category_id, "score": item.score}
        if item.bbox:
            box_results.append({**shared, "bbox": list(item.bbox)})
        if item.segmentation:
            coco.check_size(item.segmentation, images[item.image_id], where)
            mask_results.append({**shared, "segmentation": masks.compressed(item.segmentation)})
    scorer = Scorer(truth.document, truth.name)
    metrics = {
        name: scorer.average_precision(results, kind)
        for name, kind, results in (
            ("box_ap", "bbox", box_results),
            ("mask_ap", "segm", mask_results),
        )
        if results or not predictions
    }
    return {"metrics": metrics, "eval_samples": len(images)}


def check_data(plan: Plan) -> dict[str, Any]:
    assert isinstance(plan.recipe, MaskRcnnRecipe)
    data, truth = open_dataset(plan.data, plan.recipe.num_classes, with_train=True)
    assert data.train is not None
    Scorer(truth.document, truth.name)
    with ThreadPoolExecutor(plan.options.workers or usable_cores()) as pool:
        problems = [
            problem
            for split in (data.train, data.val)
            for problem in pool.map(partial(_try_image, split), range(len(split)))
            if problem
        ]
    return {
        "train_samples": len(data.train),
        "eval_samples": len(data.val),
        **data.left_out,
        "unofficial_because": data.unofficial_because,
        "problems": problems,
    }


def _try_image(split: Split, index: int) -> str | None:
    try:
        read_batch(split, np.array([index]), np.zeros(1), (32, 32), decode=True)
    except InputError as error:
        return str(error)
    return None


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    if plan.data:
        raise InputError("COCO needs no preparing: unzip it, and pass the folder to `run --data`.")
    if taken := [name for name in ("annotations", "train2017", "val2017") if (out / name).exists()]:
        raise InputError(f"{out / taken[0]} already exists. Choose another --out.")
    (out / "annotations").mkdir()
    for split in scenes.COUNTS:
        document, encoded = scenes.compose(split)
        (out / f"{split}2017").mkdir()
        for image, file in zip(document["images"], encoded, strict=True):
            (out / f"{split}2017" / image["file_name"]).write_bytes(file)
        write_json(out / "annotations" / f"instances_{split}2017.json", document)
    return {"train_samples": scenes.COUNTS["train"], "eval_samples": scenes.COUNTS["val"]}
