"""Unpacks the ILSVRC archives, or converts shards to RecordIO (`data fetch` and `prepare`)."""

import os
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO, Any

from trainmark.data.images import fashion
from trainmark.data.images.folders import locate
from trainmark.data.images.formats.recordio import write_records
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.label_sources import classes_of_flat_images
from trainmark.data.images.shard_set import Shards
from trainmark.errors import InputError
from trainmark.files import free_bytes, is_hidden, replacing
from trainmark.plan.plan import Plan
from trainmark.progress_bar import showing_progress
from trainmark.wording import format_bytes

_TRAIN_ARCHIVE, _VAL_ARCHIVE = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
_DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
_USES = {"train": "training", "val": "validation"}
_MOST_LISTED = 100


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    """Write a data set into `out` from archives or shards, or else the quick images."""
    _reopen(out)
    if plan.data is None:
        counts = [_write_quick(split, _staging(out, split)) for split in ("train", "val")]
        return _finish(out, counts)
    archives = plan.data / _TRAIN_ARCHIVE, plan.data / _VAL_ARCHIVE
    if not archives[0].exists() and (shards := _find_shards(plan.data)):
        used = {split: place.paths for split, place in shards.items()}
        return {"inputs": _listing(used, plan.data), **_convert(shards, out)}
    counts = _unpack_archives(*archives, plan.data, out)
    used = {"train": [archives[0]], "val": [archives[1]]}
    return {"inputs": _listing(used, plan.data), **_finish(out, counts)}


def arrange_data(plan: Plan, files: dict[str, Path], scratch: Path, out: Path) -> dict[str, Any]:
    """Unpack the archives that `data fetch` has verified."""
    _reopen(out)
    archives = files[_TRAIN_ARCHIVE], files[_VAL_ARCHIVE]
    return _finish(out, _unpack_archives(*archives, files[_DEVKIT].parent, out))


def _listing(used: Mapping[str, Sequence[Path]], root: Path) -> list[dict[str, Any]]:
    """Return the `inputs` of the report, which name the files that were used."""
    return [
        {
            "use": _USES[split],
            "reason": "",
            "count": len(paths),
            "names": [os.path.relpath(path, root) for path in paths[:_MOST_LISTED]],
        }
        for split, paths in used.items()
    ]


def _reopen(out: Path) -> None:
    """Hide finished splits again, since an earlier attempt may have left them incomplete."""
    for split in ("train", "val"):
        if (out / split).exists():
            shutil.rmtree(_staging(out, split), ignore_errors=True)
            (out / split).rename(_staging(out, split))


def _finish(out: Path, counts: list[int]) -> dict[str, Any]:
    for split in ("train", "val"):
        _staging(out, split).rename(out / split)
    return {"train_samples": counts[0], "eval_samples": counts[1]}


def _staging(out: Path, split: str) -> Path:
    """Return the hidden folder that holds a split until it is whole."""
    return out / f".{split}.partial"


def _find_shards(root: Path) -> dict[str, Shards]:
    places = {split: locate(root, split) for split in ("train", "val")}
    return {split: place for split, place in places.items() if isinstance(place, Shards)}


def _convert(splits: dict[str, Shards], out: Path) -> dict[str, Any]:
    """Convert shards to RecordIO, whose few large files suit a parallel file system."""
    needed = sum(path.stat().st_size for shards in splits.values() for path in shards.paths)
    if needed > free_bytes(out):
        raise InputError(
            f"This needs about {format_bytes(needed)}, but {out} has "
            f"{format_bytes(free_bytes(out))} free. Make room, or choose another --out."
        )
    counts = {}
    with ExitStack() as unfinished:
        for split, shards in splits.items():
            # The index gets its name first, so the records are never seen without it.
            records = unfinished.enter_context(replacing(out / f"{split}.rec"))
            index = unfinished.enter_context(replacing(out / f"{split}.idx"))
            counts[split] = write_records(_with_progress(shards, split), records, index)
    return {"train_samples": counts.get("train", 0), "eval_samples": counts.get("val", 0)}


def _with_progress(shards: Shards, split: str) -> Iterator[tuple[bytes, int]]:
    with showing_progress(f"Converting {split}") as report:
        for done, path in enumerate(shards.paths, start=1):
            yield from Shards(shards.format, [path]).samples()
            report(done, len(shards.paths))


def _write_quick(split: str, target: Path) -> int:
    images = fashion.load_images(split)
    for index in range(len(images)):
        encoded, label = images.read(index)
        _file_in(target, fashion.CLASSES[label], f"{index:05d}.jpg").write_bytes(encoded)
    return len(images)


def _unpack_archives(train: Path, val: Path, labels: Path, out: Path) -> list[int]:
    """Unpack both splits into class folders, and return their counts of images.

    `labels` is the folder that holds the devkit, or another list of validation labels.
    """
    for path in (train, val):
        if not path.is_file():
            raise InputError(
                f"{path.parent} has no {path.name}. Download it from image-net.org into there."
            )
    try:
        with val.open("rb") as archive, showing_progress(f"Unpacking {val.name}") as report:
            names = sorted(name for name, _ in _members(archive))
            classes = classes_of_flat_images(names, [labels / "val", labels], imagenet_synsets())
            class_of = dict(zip(names, classes, strict=True))
            archive.seek(0)
            for done, (name, file) in enumerate(_members(archive), start=1):
                _copy(file, _file_in(_staging(out, "val"), class_of[name], name))
                report(done, len(names))
        train_images = 0
        with train.open("rb") as archive, showing_progress(f"Unpacking {train.name}") as report:
            for inner_name, inner in _members(archive):
                for name, file in _members(inner):
                    _copy(file, _file_in(_staging(out, "train"), Path(inner_name).stem, name))
                    train_images += 1
                report(archive.tell(), train.stat().st_size)
    except tarfile.TarError as error:
        raise InputError(
            f"An archive in {train.parent} is damaged: {error}. Download it again."
        ) from None
    return [train_images, len(names)]


def _members(archive: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the regular files by base name alone, so that no entry can lead out of the target."""
    with tarfile.open(fileobj=archive, mode="r:") as members:
        for member in members:
            name = PurePosixPath(member.name).name
            if member.isfile() and not is_hidden(name) and (file := members.extractfile(member)):
                yield name, file


def _file_in(target: Path, class_name: str, name: str) -> Path:
    if "/" in class_name or is_hidden(class_name):
        raise InputError(f"{class_name!r} cannot be a class name. Use the official label file.")
    (target / class_name).mkdir(parents=True, exist_ok=True)
    return target / class_name / name


def _copy(source: IO[bytes], path: Path) -> None:
    with path.open("wb") as target:
        shutil.copyfileobj(source, target)
