"""Finds the classes of a flat folder of images: in a label file, the devkit, XML or the names."""

import io
import tarfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from trainmark.data.images.imagenet import imagenet_synsets, synset_in
from trainmark.data.images.label_table import Labels, by_position, read_labels
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, decoded, read_bytes, read_text

_LISTS = (
    "imagenet_2012_validation_synset_labels.txt",
    "synset_labels.txt",
    "LOC_val_solution.csv",
)
#: `{}` stands for the name of the split.
_TABLES = (
    "{}.txt",
    "meta/{}.txt",
    "{}_annotations.txt",
    "{}_map.txt",
    "{}_list.txt",
    "{}.csv",
    "{}_labels.txt",
    "{}_labels.csv",
    "labels.csv",
)
_XML_LIMIT_BYTES = MEBIBYTE
#: The files of the ILSVRC 2012 devkit that give the validation labels.
_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"
_DEVKIT_LIMIT_BYTES = 32 * MEBIBYTE


def places_for_labels(folder: Path, root: Path) -> list[Path]:
    """Return the folders in which labels may lie, beginning with that of the images."""
    folder = folder.absolute()
    places = [folder, folder.parent, root.absolute()]
    for path in (folder, folder.resolve()):
        if path.parts[-4:-1] == ("ILSVRC", "Data", "CLS-LOC"):
            places.append(path.parents[3])
    return list(dict.fromkeys(places))


def tables_in(folder: Path, split: str) -> list[Path]:
    """Return the label tables of a split that lie in this folder."""
    spellings = [split]
    if split != "val" and split.lower().startswith("val"):
        spellings.append("val")
    paths = (folder / name.format(spelling) for spelling in spellings for name in _TABLES)
    return [path for path in paths if path.is_file()]


def classes_of_flat_images(
    names: list[str], folders: list[Path], expected: Sequence[str] = ()
) -> list[str]:
    """Return each image's class, from the first source in `folders`. The first has the images."""
    split = folders[0].parent.name if folders[0].name == "images" else folders[0].name
    in_names = _from_names(names)
    if in_names and split.lower() == "train":  # the files that lie near are those of validation
        return in_names
    for folder in folders:
        for path in (folder / name for name in _LISTS):
            if path.is_file():
                return _named(read_labels(names, path, expected), expected, path)
        for devkit in (folder, *sorted(folder.glob("*devkit*"))):
            if classes := classes_in_devkit(devkit):
                return by_position(names, classes, devkit)
    if found := in_names or _from_annotations(names, folders):
        return found
    if tables := [path for folder in folders for path in tables_in(folder, split)]:
        return _named(read_labels(names, tables[0], expected), expected, tables[0])
    raise InputError(
        f"{folders[0]} has images but no class folders, and no labels were found. Put one of "
        f"these in {folders[-1]}: {split}.txt with each image's name and class, {_LISTS[0]}, "
        f"{_LISTS[2]}, or ILSVRC2012_devkit_t12 (folder or .tar.gz)."
    )


def _from_names(names: list[str]) -> list[str]:
    """Return the ImageNet id in each name, or nothing unless each holds just one."""
    classes: list[str] = []
    for name in names:
        if (synset := synset_in(name)) is None:
            return []
        classes.append(synset)
    return classes


def _from_annotations(names: list[str], folders: list[Path]) -> list[str]:
    """Return the classes in the XML files of Kaggle's tree, or nothing if there are none."""
    places = (folder / "ILSVRC/Annotations/CLS-LOC" / folders[0].name for folder in folders)
    annotations = next(filter(Path.is_dir, places), None)
    if annotations is None:
        return []
    with ThreadPoolExecutor(16) as pool:
        paths = (annotations / f"{Path(name).stem}.xml" for name in names)
        return list(pool.map(_annotated_class, paths))


def _annotated_class(path: Path) -> str:
    try:
        annotation = ElementTree.fromstring(read_bytes(path, _XML_LIMIT_BYTES))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}. Unpack it again.") from None
    classes = {(name.text or "").strip() for name in annotation.iterfind("object/name")}
    if len(classes) != 1:
        raise InputError(f"{path} names {len(classes)} classes. It must name one.")
    return classes.pop()


def _named(labels: Labels, expected: Sequence[str], path: Path) -> list[str]:
    """Put the `expected` classes in place of their numbers, if only one numbering fits."""
    used = set(labels.classes)
    if not expected or used <= set(expected) or not all(map(str.isdecimal, used)):
        return labels.classes
    if "0" not in labels.listed:
        raise InputError(
            f"{path} has label numbers but no 0, so they may count from 1, or in the devkit's own "
            "order. Number the classes from 0 in sorted order, or give their names."
        )
    numberings = (dict(enumerate(order)) for order in (expected, imagenet_synsets()))
    readings = [
        {number: numbering.get(int(number), "") for number in used} for numbering in numberings
    ]
    fitting = [reading for reading in readings if set(reading.values()) <= set(expected)]
    if not fitting or fitting[0] != fitting[-1]:
        raise InputError(
            f"The label numbers in {path} ({abridge(sorted(used, key=int))}) fit "
            f"{'both' if fitting else 'neither'} the {len(expected):,} training classes "
            f"{'and' if fitting else 'nor'} ImageNet's 1,000. Give the classes' names instead."
        )
    return [fitting[0][number] for number in labels.classes]


def classes_in_devkit(devkit: Path) -> list[str]:
    """Return the validation images' classes in order, or nothing if this is no devkit."""
    files = _read_devkit(devkit)
    return _translate_devkit(*files, devkit) if files else []


def _read_devkit(devkit: Path) -> tuple[str, bytes] | None:
    """Return the devkit's two files, from its folder or its archive."""
    if (devkit / _TRUTH).is_file() and (devkit / _META).is_file():
        return read_text(devkit / _TRUTH, _DEVKIT_LIMIT_BYTES), (devkit / _META).read_bytes()
    if not devkit.name.endswith((".tar.gz", ".tgz", ".tar")):
        return None
    found = {}
    try:
        with tarfile.open(devkit) as archive:
            for member in archive:
                for wanted in (_TRUTH, _META):
                    if member.name.endswith(wanted) and (file := archive.extractfile(member)):
                        found[wanted] = file.read(_DEVKIT_LIMIT_BYTES)
    except (OSError, EOFError, tarfile.TarError) as error:
        raise InputError(f"Cannot read {devkit}: {error}. Download it again.") from None
    if len(found) < 2:
        return None
    return "".join(decoded(io.BytesIO(found[_TRUTH]), devkit)), found[_META]


def _translate_devkit(truth: str, meta: bytes, devkit: Path) -> list[str]:
    """Turn the devkit's class numbers, which are not the labels, into ImageNet ids."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        by_id = {int(entry["ILSVRC2012_ID"]): str(entry["WNID"]) for entry in synsets}
        return [by_id[int(number)] for number in truth.split()]
    except (OSError, ValueError, LookupError, TypeError, MatReadError) as error:
        raise InputError(
            f"{devkit} is not a whole ILSVRC2012 devkit ({error!r}). Download it again."
        ) from None
