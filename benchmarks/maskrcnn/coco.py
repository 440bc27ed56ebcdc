"""Finds, parses and validates COCO annotation files, as COCO and labelling tools write them."""

import codecs
import os
import re
from collections import Counter
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

import msgspec
import numpy as np
from hotcoco import mask as coco_mask

from trainmark.benchmarks.maskrcnn.masks import RunLengths, checked, compressed
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, read_bytes, visible_entries
from trainmark.wording import counted

LIMIT_BYTES = 4096 * MEBIBYTE
Id = int | str
Polygons = list[list[float]]
_StatedSide = Annotated[int, msgspec.Meta(le=2**16)] | None
_NO_MASK = re.compile(rb"[\[\]\s]*|null")
_NAMES_IN_SPLIT = ("_annotations.coco.json", "annotations.json", "labels.json", "result.json")


class Image(msgspec.Struct, gc=False):
    id: Id
    #: Both are 0 where the file does not say.
    width: int
    height: int
    file_name: str = ""

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


class Category(msgspec.Struct, gc=False):
    id: Id
    name: str | None = ""


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    #: Where the file has none, `parse_document` takes it from the mask.
    bbox: tuple[float, ...] = ()
    id: Id | None = ""
    iscrowd: int | bool | None = 0
    area: float | None = None
    #: Left as text until it is needed: as Python floats, COCO's polygons take gigabytes.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def has_mask(self) -> bool:
        return not _NO_MASK.fullmatch(memoryview(self.segmentation))


class Document(msgspec.Struct):
    """A COCO instances file whose ids and boxes have been checked."""

    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]

    @property
    def has_masks(self) -> bool:
        return any(item.has_mask and not item.iscrowd for item in self.annotations)


class _StatedImage(msgspec.Struct, gc=False):
    id: Id
    width: _StatedSide = None
    height: _StatedSide = None
    file_name: str | None = None


class _StatedDocument(msgspec.Struct):
    images: list[_StatedImage]
    annotations: list[Annotation]
    categories: list[Category]


_SEGMENTATION = msgspec.json.Decoder(Polygons | RunLengths | None, strict=False)


def read_document(path: Path) -> Document:
    return parse_document(read_bytes(path, LIMIT_BYTES), path)


def decode_json(raw: bytes, kind: Any, source: object) -> Any:
    """Parse UTF-8 JSON into `kind`. Fields that it lacks are skipped, whatever bytes they hold."""
    try:
        return msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{source} is not valid COCO JSON: {error}. Correct that place.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{source} is not JSON in UTF-8: {error}. Correct that place, or save it as UTF-8."
        ) from None


def plain_id(key: Id) -> Id:
    """Return an id as a number if it spells one: 12 and "12" are one id, but "012" is not."""
    is_number = isinstance(key, str) and re.fullmatch(r"0|[1-9][0-9]{0,18}", key)
    return int(key) if is_number else key


def id_order(key: Id) -> tuple[bool, Id]:
    """Return a key that sorts ids, with numbers before text."""
    return isinstance(key, str), key


def parse_document(raw: bytes, source: object) -> Document:
    stated: _StatedDocument = decode_json(raw, _StatedDocument, source)
    if not stated.images:
        raise InputError(f"{source} lists no images. Name a COCO instances file.")
    categories = [Category(plain_id(category.id), category.name) for category in stated.categories]
    document = Document(list(map(_image, stated.images)), stated.annotations, categories)
    image_ids = _unique([image.id for image in document.images], "image", source)
    category_ids = _unique([category.id for category in categories], "category", source)
    for item in document.annotations:
        if item.image_id not in image_ids:
            item.image_id = _declared(item.image_id, image_ids, "image", item, source)
        if item.category_id not in category_ids:
            item.category_id = _declared(item.category_id, category_ids, "category", item, source)
        if len(item.bbox) != 4:
            item.bbox = _box_around_mask(item, source)
    return document


def _image(stated: _StatedImage) -> Image:
    width, height = stated.width or 0, stated.height or 0
    size = (width, height) if min(width, height) > 0 else (0, 0)
    return Image(plain_id(stated.id), *size, stated.file_name or "")


def _unique(ids: list[Id], kind: str, source: object) -> set[Id]:
    if repeated := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"{source} repeats the {kind} ids {abridge(repeated)}. Make them unique.")
    return set(ids)


def _declared(key: Id, known: set[Id], kind: str, annotation: Annotation, source: object) -> Id:
    if plain_id(key) not in known:
        raise InputError(
            f"{source}: annotation {annotation.id} refers to {kind} {key}, which the file "
            "does not declare. Declare it, or remove the annotation."
        )
    return plain_id(key)


def _box_around_mask(annotation: Annotation, source: object) -> tuple[float, ...]:
    mask, _ = segmentation_of(annotation, None, source)
    if annotation.bbox or not mask:
        raise InputError(
            f"{source}: annotation {annotation.id} has no bbox of four numbers. Give it x, y, "
            "width and height."
        )
    if isinstance(mask, RunLengths):
        return tuple(map(float, coco_mask.toBbox(compressed(mask))))
    points = np.concatenate(mask).reshape(-1, 2)
    return (*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist())


def segmentation_of(
    annotation: Annotation, image: Image | None, source: object
) -> tuple[Polygons | RunLengths, int]:
    """Return the usable polygons or the run lengths, and the count of too short polygons."""
    try:
        found = _SEGMENTATION.decode(annotation.segmentation) or []
    except msgspec.DecodeError as error:
        raise InputError(
            f"{source}: annotation {annotation.id} has a bad segmentation: {error}. Correct it."
        ) from None
    if isinstance(found, RunLengths):
        size = image.size if image else found.size
        return checked(found, size, f"{source}: annotation {annotation.id}"), 0
    usable = [polygon[: len(polygon) // 2 * 2] for polygon in found if len(polygon) >= 6]
    return usable, len(found) - len(usable)


def annotation_file(root: Path, split: str) -> Path:
    """Return a split's annotation file, from the first of the usual places that has just one."""
    if root.is_file():
        raise InputError(f"{root} is one file. Name the folder that holds both splits.")
    folders = [folder for folder in (root / "annotations", root) if folder.is_dir()]
    choices = [_matching(folder, rf"instances_{split}.*\.json") for folder in folders]
    choices += [_matching(folder, rf"{split}[a-z]*\d*\.json") for folder in folders]
    split_folders = _matching(root, rf"{split}.*")
    inside = (folder / name for folder in split_folders for name in _NAMES_IN_SPLIT)
    choices.append(list(filter(Path.is_file, inside)))
    for found in choices:
        found = [path for path in found if path.stem == f"instances_{split}2017"] or found
        if len(found) == 1:
            return found[0]
    if several := next(filter(None, choices), None):
        raise InputError(f"{root} has several {split} files: {abridge(several)}. Keep one.")
    others = [path.name for folder in folders for path in _matching(folder, r".*\.json")]
    fix = "Name the folder that holds annotations/, train2017/ and val2017/"
    if others:
        fix = f"It has {abridge(others)}; export a training and a validation subset"
    elif _matching(root, r"data\.ya?ml"):
        fix = "It is in YOLO's format; export it as COCO"
    raise InputError(f"{root} has no annotations/instances_{split}2017.json or its like. {fix}.")


def _matching(folder: Path, pattern: str) -> list[Path]:
    entries = visible_entries(folder)
    return [Path(entry) for entry in entries if re.fullmatch(pattern, entry.name, re.IGNORECASE)]


def image_files(annotations: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Return the folder of the images that an annotation file lists, and their names in it."""
    split, near = annotations.stem.removeprefix("instances_"), annotations.parent
    places = [near.parent / split, near.parent / "images" / split, near / split, near / "images"]
    folder = next(filter(Path.is_dir, [*places, near / "data"]), near)
    paths = [name.replace("\\", "/") for name in names]
    readings = [(folder, names), (folder, paths), (near, paths)]
    if "/" in paths[0]:
        readings.append((near.parent, paths))
        # Some tools write where the images lay on the annotator's own machine.
        bases = [PureWindowsPath(name).name for name in names]
        if len(set(bases)) == len(bases):
            readings.append((folder, bases))
    fitting = [(base, files) for base, files in readings if (base / files[0]).is_file()]
    if not fitting and folder == near:
        raise InputError(f"{places[0]} does not exist. Put the images of {annotations} there.")
    folder, names = fitting[0] if fitting else (folder, paths)
    present = set(os.listdir(folder))  # noqa: PTH208
    if missing := [name for name in names if name not in present and not (folder / name).is_file()]:
        raise InputError(
            f"{annotations} lists {counted(len(missing), 'image')} that {folder} lacks: "
            f"{abridge(missing)}. Copy them there."
        )
    return folder, names
