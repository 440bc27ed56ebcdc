"""Opens a classification data set, and gives each class its label by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainmark.data.images import fashion
from trainmark.data.images.folders import Listing, class_folders, list_images, locate, refusal
from trainmark.data.images.formats.base import Index
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.sets import FileSet, ImageSet
from trainmark.data.images.shard_set import Shards, ShardSet
from trainmark.errors import InputError, abridge
from trainmark.wording import counted

OFFICIAL_SIZES = (1_281_167, 50_000)
#: How many records are read for their labels. The clock is running.
_PROBES, _PROBES_OF_OFFICIAL = 256, 16
#: A sample of this many labels from a set that has all classes reaches past this share of them.
_TELLING_SAMPLE, _REACHED_SHARE = 200, 0.9


@dataclass(frozen=True)
class Dataset:
    """The training and validation images of a classifier, and the names of their classes."""

    train: ImageSet | None
    val: ImageSet | None
    #: The names of the classes in label order; empty where the data has only numbers.
    classes: tuple[str, ...]
    #: The shards train under numbers of their own, which are not ImageNet's labels.
    is_renumbered: bool = False
    #: Shards that seem to be missing.
    gaps: tuple[str, ...] = ()
    #: Why a score may not mean what it seems to.
    warnings: tuple[str, ...] = ()

    @property
    def unofficial_because(self) -> str:
        """Why this is not ImageNet 2012, or "" if it is."""
        sizes = (len(self.train) if self.train else OFFICIAL_SIZES[0], len(self.val or ()))
        if sizes != OFFICIAL_SIZES:
            found = f"{len(self.train):,} training and " if self.train else ""
            return f"the data is not ImageNet 2012: it has {found}{sizes[1]:,} validation images"
        if self.classes != imagenet_synsets():
            return "the data is not ImageNet 2012: its classes differ"
        return ""


def count_classes(root: Path | None) -> int:
    """Count the training folders. This runs before the clock starts, so it reads no file."""
    train = locate(root, "train") if root else None
    return len(class_folders(train)) if isinstance(train, Path) else 0


def open_dataset(
    root: Path | None, outputs: int, with_train: bool = True, known: Sequence[str] = ()
) -> Dataset:
    """Open the splits under `root`, or the packaged quick data if that is None.

    `outputs` is the size of the model's last layer, and `known` is the label order that loaded
    weights were trained with, if they say.
    """
    if root is None:
        _check_known(fashion.CLASSES, known or fashion.CLASSES, "the quick data", "the weights")
        if outputs < len(fashion.CLASSES):
            raise InputError("The quick data has 10 classes. Use --set num_classes=10.")
        packaged = fashion.load_images("train") if with_train else None
        return Dataset(packaged, fashion.load_images("val"), fashion.CLASSES)

    train_at, val_at = locate(root, "train"), locate(root, "val")
    if not with_train and not train_at:
        val_at = val_at or root
    if not val_at or (with_train and not train_at):
        lack = f"has no {'val' if train_at else 'train'}/ folder or shards"
        raise refusal(root, lack, "Name the folder that holds train/ and val/.")
    return open_splits(train_at, val_at, root, outputs, with_train, known)


def open_splits(
    train_at: Shards | Path | None,
    val_at: Shards | Path,
    root: Path,
    outputs: int,
    with_train: bool,
    known: Sequence[str],
) -> Dataset:
    """Open two splits that `locate` found, and refuse classes that cannot be matched."""
    train: Listing | Shards | None = train_at if isinstance(train_at, Shards) else None
    if isinstance(train_at, Path) and with_train:
        train = list_images(train_at, root)
    val: Listing | Shards
    if isinstance(val_at, Path):
        val = list_images(val_at, root, known or _classes_of(train or train_at))
    else:
        val = val_at
    if isinstance(train_at, Path) and not (train or known or _is_imagenet(val, outputs)):
        train = list_images(train_at, root)

    classes = tuple(known) or _label_order(train or val, outputs)
    if isinstance(train, Listing):
        _check_known(train.classes, classes, train.root, "the weights")
        if isinstance(val, Listing) and with_train:
            _check_known(val.classes, train.classes, val.root, "the training set")
    if isinstance(val, Listing):
        _check_known(val.classes, classes, val.root, "the model")
    elif isinstance(train, Listing) and classes != imagenet_synsets():
        raise InputError(
            f"{root} has named training classes but numbered validation records, which cannot "
            "be matched. Keep both splits in the same form."
        )
    # Shards that train agree with their own validation shards, of which only some may have ids.
    keeps_numbers = with_train and isinstance(train, Shards) and isinstance(val, Shards)
    sources = {"training": train if with_train else None, "validation": val}
    sets = {
        split: _open(source, classes, outputs, keeps_numbers)
        for split, source in sources.items()
        if source
    }
    gaps = (source.gaps() for source in sources.values() if isinstance(source, Shards))
    data = Dataset(
        sets.get("training"), sets["validation"], classes, gaps=tuple(filter(None, gaps))
    )
    return _with_numbering_judged(data, outputs, keeps_numbers)


def _with_numbering_judged(data: Dataset, outputs: int, keeps_numbers: bool) -> Dataset:
    """Return the data with what the class numbers in its shards show, such as a subset."""
    sets = {"training": data.train, "validation": data.val}
    reads = _PROBES if data.unofficial_because else _PROBES_OF_OFFICIAL
    numberings = [
        _Numbering(split, images.stored_labels(reads), len(images))
        for split, images in sets.items()
        if isinstance(images, ShardSet)
    ]
    by_id = not keeps_numbers and not set(data.classes).isdisjoint(imagenet_synsets())
    warnings = (numbering.warning(outputs, by_id) for numbering in numberings)
    return replace(
        data,
        is_renumbered=keeps_numbers and any(numbering.is_renumbered for numbering in numberings),
        warnings=tuple(filter(None, warnings)),
    )


def _classes_of(train: Listing | Shards | Path | None) -> Sequence[str]:
    """Return the classes that validation labels may be expected to name."""
    if isinstance(train, Listing):
        return sorted(set(train.classes))
    if isinstance(train, Path):
        return class_folders(train)
    return imagenet_synsets() if train else ()


def _is_imagenet(split: Listing | Shards, outputs: int) -> bool:
    synsets = imagenet_synsets()
    is_named_so = isinstance(split, Shards) or set(split.classes) <= set(synsets)
    return outputs == len(synsets) and is_named_so


def _label_order(split: Listing | Shards, outputs: int) -> tuple[str, ...]:
    """Return the classes in label order.

    A subset of ImageNet keeps ImageNet's labels, so that published weights score on it.
    """
    if _is_imagenet(split, outputs):
        return imagenet_synsets()
    if isinstance(split, Shards):
        return ()
    names = set(split.classes)
    if names <= set(numbers := numbered_classes(outputs)):
        return numbers
    if len(names) > outputs:
        raise InputError(
            f"{split.root} has {len(names):,} classes, but the model has {outputs:,} outputs. "
            f"Use --set num_classes={len(names)}, or weights for this data."
        )
    return tuple(sorted(names))


def numbered_classes(outputs: int) -> tuple[str, ...]:
    """Return the classes 0, 1, 2, ... Sorted as text, 10 would come before 2."""
    return tuple(map(str, range(outputs)))


def _check_known(used: Sequence[str], known: Sequence[str], where: object, owner: str) -> None:
    if unknown := sorted(set(used) - set(known)):
        raise InputError(
            f"Classes of {where} are unknown to {owner}: {abridge(unknown)}. They would be scored "
            f"at chance. Name them as there ({abridge(sorted(set(known)), 3) or 'ImageNet ids'})."
        )


def _open(
    split: Listing | Shards, classes: Sequence[str], outputs: int, keeps_numbers: bool
) -> ImageSet:
    if isinstance(split, Listing):
        label_of = {name: label for label, name in enumerate(classes)}
        return FileSet(split.root, split.names, [label_of[name] for name in split.classes])
    return ShardSet(split, outputs, () if keeps_numbers else classes)


@dataclass(frozen=True)
class _Numbering:
    """The class numbers in the shards of one split, which do not say what they count."""

    split: str
    #: Rows of a stored number and an ImageNet label, as `ShardSet.stored_labels` gives them.
    labels: Index
    #: The size of the split, of which `labels` may be a sample.
    images: int

    @property
    def is_renumbered(self) -> bool:
        """Whether an ImageNet id shows that the numbers are not ImageNet's labels."""
        numbers, named = self.labels.T
        return bool(((named >= 0) & (numbers != named)).any())

    def warning(self, outputs: int, by_id: bool) -> str | None:
        """Say why the numbers may not be the model's labels, if there is reason to.

        `by_id` says that a record's ImageNet id overrides its number.
        """
        numbers, named = self.labels.T
        if by_id and (named >= 0).all():
            if not self.is_renumbered:
                return None
            return (
                f"The {self.split} shards number their classes in a way of their own, so the "
                "labels are taken from the ImageNet id of each image."
            )
        used = np.unique(numbers[numbers >= 0])
        if len(used) in (0, outputs) or used[-1] >= outputs:
            return None
        if len(numbers) == self.images:
            found = f"use {len(used):,} of the model's {outputs:,} labels, up to {used[-1]:,}"
        elif len(numbers) >= _TELLING_SAMPLE and used[-1] < _REACHED_SHARE * outputs:
            found = (
                f"have no label above {used[-1]:,} in {counted(len(numbers), 'image')} from all "
                f"over them, but the model has {outputs:,} labels"
            )
        else:
            return None
        return (
            f"The {self.split} shards {found}. If they are a subset that was numbered anew, "
            "weights that were trained on other data score about 0 on them. Keep the labels of "
            "the whole set, or train with --set num_classes at the subset's count."
        )
