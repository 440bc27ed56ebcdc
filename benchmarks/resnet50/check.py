"""`data check`: decodes every image, and names all that are bad."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from trainmark.benchmarks.resnet50.data import count_classes, open_dataset
from trainmark.benchmarks.resnet50.images import ImageSet
from trainmark.benchmarks.resnet50.recipe import ResNetRecipe
from trainmark.config.hardware import usable_cores
from trainmark.config.plan import Plan
from trainmark.errors import InputError

_CHUNK = 256


def check_data(plan: Plan) -> dict[str, Any]:
    assert isinstance(plan.recipe, ResNetRecipe)
    data = open_dataset(plan.data, max(plan.recipe.num_classes, count_classes(plan.data)))
    assert data.train and data.val  # noqa: PT018
    workers = plan.options.workers
    return {
        "train_samples": len(data.train),
        "eval_samples": len(data.val),
        "unofficial_because": data.unofficial_because,
        "problems": find_damaged(data.train, workers) + find_damaged(data.val, workers),
    }


def find_damaged(images: ImageSet, workers: int | None) -> list[str]:
    # PIL releases the interpreter lock while it decodes.
    with ThreadPoolExecutor(workers or usable_cores()) as pool:
        chunks = pool.map(partial(_check_chunk, images), range(0, len(images), _CHUNK))
        return [problem for chunk in chunks for problem in chunk]


def _check_chunk(images: ImageSet, first: int) -> list[str]:
    problems = []
    for index in range(first, min(first + _CHUNK, len(images))):
        try:
            images.decode(index, images.read(index)[0])
        except InputError as error:
            problems.append(str(error).partition(" Replace it;")[0])
    return problems
