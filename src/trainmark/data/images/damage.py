"""Decodes every image of a set for `data check`, and names all that are bad."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from trainmark.data.images.dataset import Dataset
from trainmark.data.images.formats.base import UnusableShardsError
from trainmark.data.images.sets import ImageSet
from trainmark.errors import InputError
from trainmark.plan.detection import usable_cores

_CHUNK = 256
_PROBES = 32


def check_dataset(data: Dataset, workers: int | None) -> dict[str, Any]:
    """Return the report of `data check` on a labelled set."""
    splits = filter(None, (data.train, data.val))
    damaged = [problem for images in splits for problem in find_damaged(images, workers)]
    return {
        "train_samples": len(data.train or ()),
        "eval_samples": len(data.val or ()),
        "unofficial_because": data.unofficial_because,
        "warnings": list(data.warnings),
        "problems": [*data.gaps, *damaged],
    }


def find_damaged(images: ImageSet, workers: int | None) -> list[str]:
    """Return a message for each image that cannot be read or decoded."""

    def decode(index: int) -> None:
        images.decode(index, images.read(index)[0])

    return find_problems(decode, len(images), workers)


def find_problems(attempt: Callable[[int], None], count: int, workers: int | None) -> list[str]:
    """Return the message of each attempt that fails, or one if the set fails throughout."""
    probes = range(0, count, max(1, count // _PROBES))
    if count >= _PROBES and len(failures := _failures(attempt, probes)) == len(probes):
        return [f"All {len(probes)} images tried across the set fail. The first: {failures[0]}"]
    chunks = [range(first, min(first + _CHUNK, count)) for first in range(0, count, _CHUNK)]
    # PIL releases the interpreter lock while it decodes.
    with ThreadPoolExecutor(workers or usable_cores()) as pool:
        by_chunk = pool.map(partial(_failures, attempt), chunks)
        return [failure for chunk_failures in by_chunk for failure in chunk_failures]


def _failures(attempt: Callable[[int], None], indices: range) -> list[str]:
    failures = []
    for index in indices:
        try:
            attempt(index)
        except UnusableShardsError:
            raise
        except InputError as error:
            failures.append(str(error).partition(" Replace it;")[0])
    return failures
