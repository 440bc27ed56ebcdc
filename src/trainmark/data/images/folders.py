"""Finds the splits and class folders under `--data`, from names alone."""

import os
import re
import shlex
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trainmark.data.images.label_sources import classes_of_flat_images, places_for_labels, tables_in
from trainmark.data.images.sets import has_image_suffix
from trainmark.data.images.shard_set import SPLIT_NAMES, Shards, shards_in
from trainmark.errors import InputError, abridge
from trainmark.files import visible_entries

_KAGGLE_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_MAX_DEPTH = 8
_MAX_SHARD_DEPTH = 3


@dataclass(frozen=True)
class Listing:
    """The names of images relative to `root`, and the class of each."""

    root: Path
    names: list[str]
    classes: list[str]


def locate(root: Path, split: str) -> Shards | Path | None:
    """Return a split's shards or its folder of images, or None if `root` has neither."""
    if not root.is_dir():
        raise InputError(f"--data {root} is not a folder. Name the one with train/ and val/.")
    parent = next(filter(Path.is_dir, (root / name for name in _KAGGLE_FOLDERS)), root)
    if folder := _split_folder(parent, split):
        return shards_in(folder, split) or folder
    for place in _downwards(root):
        inner = _split_folder(place, split)
        if shards := shards_in(place, split) or (inner and shards_in(inner, split)):
            return shards
    return None


def _split_folder(parent: Path, split: str) -> Path | None:
    folders = {name.lower(): name for name in class_folders(parent)}
    return next((parent / folders[name] for name in SPLIT_NAMES[split] if name in folders), None)


def _downwards(folder: Path) -> Iterator[Path]:
    """Yield the folder, and those below it in which shards may lie.

    The hub keeps them in data/, and TensorFlow Datasets in imagenet2012/5.1.0/.
    """
    for _ in range(_MAX_SHARD_DEPTH):
        yield folder
        inner = [name for name in class_folders(folder) if name != "downloads"]
        if "data" not in inner and len(inner) != 1:
            return
        folder = folder / ("data" if "data" in inner else inner[0])


def class_folders(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if entry.is_dir()]


def list_images(folder: Path, root: Path, expected: Sequence[str] = ()) -> Listing:
    """List class folders, or a flat folder whose labels lie near.

    The `expected` classes help to read those labels.
    """
    places = places_for_labels(folder, root)
    if class_folders(folder) == ["images"] and tables_in(folder, folder.name):  # Tiny ImageNet
        names = [f"images/{name}" for name in _loose_images(folder / "images")]
        return Listing(folder, names, classes_of_flat_images(names, places, expected))
    listing, loose = list_class_folders(folder), _loose_images(folder)
    if loose and listing.names:
        raise InputError(
            f"{folder} has class folders, and also images in none: {abridge(loose)}. "
            "Move those into their classes, or out of the folder."
        )
    if loose:
        return Listing(folder, loose, classes_of_flat_images(loose, places, expected))
    if not listing.names:
        raise refusal(folder, "holds no images", "It needs one folder of images for each class.")
    return listing


def _loose_images(folder: Path) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if is_image(entry)]


def list_class_folders(folder: Path) -> Listing:
    names, classes = [], []
    folders = class_folders(folder)
    with ThreadPoolExecutor(16) as pool:  # network file systems answer many requests at once
        found = pool.map(lambda name: images_below(folder, name), folders)
        for name, images in zip(folders, found, strict=True):
            names += images
            # macOS and Linux spell an accented name with different code points.
            classes += [unicodedata.normalize("NFC", name)] * len(images)
    return Listing(folder, names, classes)


def images_below(root: Path, relative: str, depth: int = 0) -> list[str]:
    """Return the names, from `root`, of all images at any depth in `root / relative`."""
    if depth > _MAX_DEPTH:
        raise InputError(
            f"{root / relative} lies over {_MAX_DEPTH} folders deep. Is a link going in a circle?"
        )
    names = []
    for entry in visible_entries(root / relative):
        if is_image(entry):
            names.append(f"{relative}/{entry.name}")
        elif entry.is_dir():
            names += images_below(root, f"{relative}/{entry.name}", depth + 1)
    return names


def is_image(entry: os.DirEntry[str]) -> bool:
    # A link that leads nowhere counts, so that it is named later instead of being dropped.
    return has_image_suffix(entry.name) and not entry.is_dir(follow_symlinks=False)


_EXPORT = "which trainmark does not read. Export it as class folders, RecordIO or WebDataset"
#: A pattern for a file's name, and what a message says that such a file is.
_KINDS = (
    (
        r"ILSVRC2012_img_(train|val)\.tar",
        "one of the official archives. Unpack them with `trainmark data prepare resnet50 "
        "--data {folder} --out FOLDER`",
    ),
    (
        r"n\d{8}\.tar",
        "the archive of one class. Unpack each into a folder of its name, or give the official "
        "archives to `trainmark data prepare resnet50`",
    ),
    (r".*\.array_record-\d+-of-\d+", f"part of an ArrayRecord set, {_EXPORT}"),
    (r".*\.l?mdb", f"an LMDB database, {_EXPORT}"),
    (r".*\.(beton|ffcv)", f"an FFCV file, {_EXPORT}"),
    (r"shard\.\d+\.mds(\..*)?", f"part of a MosaicML Streaming set, {_EXPORT}"),
    (r".*\.(h5|hdf5)", f"an HDF5 file, {_EXPORT}"),
    (r".*\.(sqsh|sqfs|squashfs)", "a SquashFS image. Mount it, and name the mount point"),
    (
        r".*\.(rec|parquet|arrow|tfrecords?)|.*[-_]\d+\.tar|.*-\d+-of-\d+",
        "a shard. Its name, or its folder's, must say train or val, and both splits are needed",
    ),
    (r".*\.(zip|tar|tgz|tar\.\w+|7z)", "an archive. Unpack it into train/ and val/"),
)


def refusal(folder: Path, lack: str, usual_fix: str) -> InputError:
    """Return the error for a folder that lacks something, naming any unread format in it."""
    names = [entry.name for entry in visible_entries(folder)]
    for pattern, kind in _KINDS:
        if name := next(filter(re.compile(pattern).fullmatch, names), None):
            described = kind.format(folder=shlex.quote(str(folder)))
            return InputError(f"{folder} {lack}. {name} is {described}.")
    return InputError(f"{folder} {lack}. {usual_fix}")
