"""TFRecord shards, as TensorFlow's ImageNet script or TensorFlow Datasets writes them."""

from collections.abc import Sequence
from pathlib import Path

from trainmark.data.images.formats.base import Index, IndexedFormat, Sample, UnusableShardsError
from trainmark.data.images.imagenet import imagenet_labels
from trainmark.data.tfrecord import Features, index_records, read_example
from trainmark.errors import abridge

#: The image's feature, the label's, and the number of the first class.
_CONVENTIONS = (("image/encoded", "image/class/label", 1), ("image", "label", 0))


class TfRecord(IndexedFormat):
    name = "TFRecord"
    shard_name = r"(.*[-_.])?{split}(\.tfrecord)?-\d+-of-\d+(\.tfrecords?)?"

    def index(self, shard: Path) -> Index:
        return index_records(shard)

    def read(self, shard: Path, row: Sequence[int]) -> Sample:
        features = read_example(shard, *row)
        for image_key, label_key, first in _CONVENTIONS:
            image, label = features.get(image_key), features.get(label_key)
            if not (image and isinstance(image[0], bytes)):
                continue
            if not (label and isinstance(label[0], int)):
                return Sample(image[0], None)
            if first and label[0] < first:
                raise UnusableShardsError(
                    f"{shard} has the label {label[0]} under {label_key}, which counts from "
                    f"{first}. Write the shards again, with the classes numbered from {first}."
                )
            return Sample(image[0], label[0] - first, _named(features))
        raise UnusableShardsError(
            f"{shard} is a TFRecord file with the features {abridge(features)}. An image must be "
            "under image/encoded, or under image as in TensorFlow Datasets."
        )


def _named(features: Features) -> int | None:
    """Return ImageNet's label for the id that TensorFlow's script stores beside the number."""
    synset = (features.get("image/class/synset") or [None])[0]
    return imagenet_labels().get(synset.decode("latin1")) if isinstance(synset, bytes) else None
