"""Opens a data set in COCO's format, and indexes its training instances."""

import hashlib
import itertools
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.maskrcnn import masks, quick_data
from trainmark.benchmarks.maskrcnn.coco import (
    Annotation,
    Document,
    Id,
    Image,
    annotation_file,
    id_order,
    image_files,
    parse_document,
    read_document,
    segmentation_of,
)
from trainmark.benchmarks.maskrcnn.masks import RunLengths
from trainmark.data.images.sets import FileSet, ImageSet, MemorySet
from trainmark.errors import InputError, abridge

Array = NDArray[Any]
_OFFICIAL_IMAGES = {"train": 118_287, "val": 5000}
_OFFICIAL_CATEGORIES = 80
PAINTED_MASKS = (
    "CVAT marks painted masks so. If each is one object, add --set crowds_are_instances=true."
)


@dataclass(frozen=True)
class Instances:
    """The training annotations as flat arrays, which loader processes share without copying.

    Each `*_starts` array has one entry more than it has owners.
    """

    #: For each image, its first instance.
    image_starts: Array
    #: They are in the reference's convention, clipped to the image.
    boxes: Array
    labels: Array
    #: For each instance, its first polygon; for each polygon, its first coordinate.
    polygon_starts: Array
    coordinate_starts: Array
    coordinates: Array
    #: For each instance, its run-length mask as JSON, if it has one.
    text_starts: Array
    text: Array

    def of(self, image: int) -> range:
        """Return the numbers of an image's instances."""
        return range(self.image_starts[image], self.image_starts[image + 1])

    def canvas(self, instance: int) -> masks.Canvas:
        """Draw an instance's mask on a small square."""
        if text := self.text[self.text_starts[instance] : self.text_starts[instance + 1]].tobytes():
            return masks.draw_run_lengths(msgspec.json.decode(text, type=RunLengths))
        first, end = self.polygon_starts[instance : instance + 2]
        bounds = itertools.pairwise(self.coordinate_starts[first : end + 1])
        polygons = [self.coordinates[start:stop].reshape(-1, 2) for start, stop in bounds]
        return masks.draw_polygons(polygons)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for values in vars(self).values():
            digest.update(values.ravel().data)
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Split:
    """The images of one split, and their instances if it is for training."""

    images: ImageSet
    ids: list[Id]
    #: Each image's height and width.
    sizes: Array
    instances: Instances | None = None

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Dataset:
    """Both splits, and what was learnt while opening them."""

    train: Split | None
    val: Split
    #: The category of each label from 1.
    category_ids: tuple[Id, ...]
    unofficial_because: str
    #: The annotation files that have only boxes.
    without_masks: tuple[str, ...]
    left_out: dict[str, int] = field(default_factory=dict)

    def fingerprint(self) -> str:
        parts = [self.val.images.fingerprint()]
        if self.train and self.train.instances:
            parts += [self.train.images.fingerprint(), self.train.instances.fingerprint()]
        return "-".join(parts)


@dataclass(frozen=True)
class Source:
    """A split's annotations, and where its images are."""

    document: Document
    name: str
    path: Path | None = None
    packaged: Sequence[bytes] = ()

    def split(self, images: list[Image], instances: Instances | None = None) -> Split:
        sizes = np.array([image.size for image in images])
        return Split(self._files(images), [image.id for image in images], sizes, instances)

    def _files(self, images: list[Image]) -> ImageSet:
        no_labels = [0] * len(images)
        if self.path is None:
            return MemorySet([self.packaged[int(image.id) - 1] for image in images], no_labels)
        return FileSet(*image_files(self.path, [image.file_name for image in images]), no_labels)

    def measure_unsized_images(self) -> None:
        if unsized := [image for image in self.document.images if not image.width]:
            files = self._files(unsized)
            for index, image in enumerate(unsized):
                _, (image.height, image.width) = files.for_dali(index, files.read(index)[0])


def read_source(root: Path | None, split: str, crowds_are_instances: bool = False) -> Source:
    """Read a split's annotations under `root`, or compose the quick data if that is None."""
    if root is None:
        quick, encoded = quick_data.compose(split)
        parsed = parse_document(json.dumps(quick).encode(), "The quick scenes")
        return Source(parsed, "The quick scenes", packaged=encoded)
    path = root if root.is_file() and split == "val" else annotation_file(root, split)
    document = read_document(path)
    annotations = document.annotations
    if crowds_are_instances:
        for annotation in annotations:
            annotation.iscrowd = 0
    if annotations and all(annotation.iscrowd for annotation in annotations):
        raise InputError(
            f"All {len(annotations):,} annotations of {path} have iscrowd 1, so none counts. "
            f"{PAINTED_MASKS}"
        )
    return Source(document, str(path), path)


def boxes_only(source: str) -> str:
    """Return the message for training data that has no masks."""
    return (
        f"{source} has boxes but no masks, so it has no mask AP. To train for boxes alone, add "
        "--set 'targets={box_ap=0.377}' with a target of your own."
    )


def missing_masks(truth: Source) -> str:
    """Return a warning if validation instances lack masks, or else ""."""
    instances = [item for item in truth.document.annotations if not item.iscrowd]
    bare = len([item for item in instances if not item.has_mask])
    if bare == len(instances):
        return f"{truth.name} has boxes but no masks, so only the box AP is given."
    if bare:
        return (
            f"{truth.name} has no mask for {bare:,} of its {len(instances):,} instances. "
            "The mask AP counts those as missed."
        )
    return ""


def open_dataset(
    root: Path | None,
    classes: int,
    with_train: bool,
    known_ids: Sequence[Id] = (),
    crowds_are_instances: bool = False,
) -> tuple[Dataset, Source]:
    """Return the data, and the validation annotations to score against.

    `known_ids` are the categories that loaded weights were trained on, if they say.
    """
    splits = ("val", "train") if with_train else ("val",)
    sources = {split: read_source(root, split, crowds_are_instances) for split in splits}
    for source in sources.values():
        source.measure_unsized_images()
    val = sources["val"]
    declared = {item.id: item.name for item in sources.get("train", val).document.categories}
    category_ids = tuple(sorted(declared, key=id_order))
    if known_ids and not with_train:
        category_ids = tuple(known_ids)
    if len(category_ids) > classes:
        raise InputError(
            f"The data has too many categories. Add --set num_classes={len(category_ids)}."
        )
    if strange := [
        f"{item.id} ({item.name})"
        for item in val.document.categories
        if item.id not in category_ids or declared[item.id] != item.name
    ]:
        raise InputError(
            f"{val.name} has categories that the model is not trained on under those ids: "
            f"{abridge(strange)}. Use the same ids and names as in training."
        )
    unofficial = _why_unofficial(sources, len(declared))

    train, left_out = None, dict[str, int]()
    if with_train:
        source = sources["train"]
        label_of = {key: label for label, key in enumerate(category_ids, start=1)}
        images, instances, left_out = index_instances(source.document, label_of, source.name)
        if not images:
            raise InputError(f"{source.name} has no usable instances. Name another data set.")
        train = source.split(images, instances)
    without_masks = tuple(
        source.name for source in sources.values() if not source.document.has_masks
    )
    held_out = val.split(val.document.images)
    return Dataset(train, held_out, category_ids, unofficial, without_masks, left_out), val


def _why_unofficial(sources: dict[str, Source], categories: int) -> str:
    counts = {split: len(source.document.images) for split, source in sources.items()}
    has_all_images = all(count == _OFFICIAL_IMAGES[split] for split, count in counts.items())
    if has_all_images and categories == _OFFICIAL_CATEGORIES:
        return ""
    listed = " and ".join(f"{count:,} {split}" for split, count in counts.items())
    return f"the data is not COCO 2017: it has {listed} images in {categories} categories"


def index_instances(
    document: Document, label_of: dict[Id, int], source: object
) -> tuple[list[Image], Instances, dict[str, int]]:
    """Return the images to train on, their instances, and counts of what is left out."""
    by_image: dict[Id, list[Annotation]] = defaultdict(list)
    for annotation in document.annotations:
        by_image[annotation.image_id].append(annotation)
    left_out: Counter[str] = Counter()
    images, image_starts, labels, text = [], [0], array("i"), bytearray()
    boxes, coordinates = array("f"), array("f")
    polygon_starts, coordinate_starts, text_starts = (array("q", [0]) for _ in range(3))
    for image in sorted(document.images, key=lambda image: id_order(image.id)):
        for annotation in by_image[image.id]:
            box = _clipped(annotation, image)
            if annotation.iscrowd or box[2] <= box[0] or box[3] <= box[1]:
                left_out["crowd_regions" if annotation.iscrowd else "empty_boxes"] += 1
                continue
            mask, degenerate = segmentation_of(annotation, image, source)
            left_out["degenerate_polygons"] += degenerate
            left_out["instances_without_mask"] += 0 if mask else 1
            if isinstance(mask, RunLengths):
                text += msgspec.json.encode(mask)
            else:
                for polygon in mask:
                    coordinates.fromlist(polygon)
                    coordinate_starts.append(len(coordinates))
            boxes.extend(box)
            labels.append(label_of[annotation.category_id])
            polygon_starts.append(len(coordinate_starts) - 1)
            text_starts.append(len(text))
        if len(labels) > image_starts[-1]:
            images.append(image)
            image_starts.append(len(labels))
        else:
            left_out["images_without_instances"] += 1
    instances = Instances(
        image_starts=np.array(image_starts),
        boxes=np.asarray(boxes).reshape(-1, 4),
        labels=np.asarray(labels),
        polygon_starts=np.asarray(polygon_starts),
        coordinate_starts=np.asarray(coordinate_starts),
        coordinates=np.asarray(coordinates),
        text_starts=np.asarray(text_starts),
        text=np.asarray(text),
    )
    return images, instances, {reason: count for reason, count in left_out.items() if count}


def _clipped(annotation: Annotation, image: Image) -> tuple[float, float, float, float]:
    x, y, width, height = annotation.bbox
    last_x, last_y = image.width - 1, image.height - 1
    return (
        min(max(x, 0), last_x),
        min(max(y, 0), last_y),
        min(max(x + max(width - 1, 0), 0), last_x),
        min(max(y + max(height - 1, 0), 0), last_y),
    )
