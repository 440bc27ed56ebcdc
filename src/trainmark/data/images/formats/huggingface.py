"""Tables of images as the datasets library writes them: Parquet, or Arrow from `save_to_disk`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark.data.images.formats.base import Format, Sample
from trainmark.data.images.imagenet import imagenet_labels
from trainmark.data.tables import table_batches
from trainmark.errors import InputError, abridge

_IMAGE_COLUMNS = ("image", "img", "jpg", "png")
_LABEL_COLUMNS = ("label", "labels", "cls", "fine_label")


class HuggingFaceTables(Format):
    name = "Hugging Face Parquet or Arrow"
    shard_name = r"(.*[-_.])?{split}([-_.].*)?\.(parquet|arrow)"
    shard_name_in_split = r"(?!cache-).*\.(parquet|arrow)"

    def samples(self, shard: Path) -> Iterator[Sample]:
        for batch in table_batches(shard):
            images = batch.column(_column(batch, _IMAGE_COLUMNS, shard)).to_pylist()
            column = _column(batch, _LABEL_COLUMNS, shard)
            renumbered = _as_imagenet_numbers(batch.schema, column)
            for image, label in zip(images, batch.column(column).to_pylist(), strict=True):
                encoded = image.get("bytes") if isinstance(image, dict) else image
                if not isinstance(encoded, bytes):
                    raise InputError(
                        f"{shard} names its images instead of holding them. Use the folder of "
                        "the images themselves."
                    )
                yield Sample(encoded, _number(label, renumbered))


def _column(batch: Any, names: tuple[str, ...], shard: Path) -> str:
    if found := [name for name in names if name in batch.schema.names]:
        return found[0]
    raise InputError(
        f"{shard} has the columns {abridge(batch.schema.names)}, and none named {names[0]}. "
        "Rename the one that is meant."
    )


def _as_imagenet_numbers(schema: Any, column: str) -> dict[int, int]:
    """Return ImageNet's label for each class number, if the table names ImageNet ids."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return {number: imagenet_labels()[name] for number, name in enumerate(names)}
    except (LookupError, TypeError, ValueError):
        return {}


def _number(label: object, renumbered: dict[int, int]) -> int | None:
    if isinstance(label, int):
        return renumbered.get(label, label)
    return imagenet_labels().get(label) if isinstance(label, str) else None
