"""Finds the training and evaluation shards in the folders that people have."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.benchmarks.bert.instances import InstanceMaker
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.shards import (
    HDF5_SUFFIXES,
    MemoryShard,
    RecordShard,
    Shard,
    is_records,
    open_shard,
)
from trainmark.data.text.documents import packaged_chapters
from trainmark.data.text.wordpiece import Vocabulary
from trainmark.errors import InputError, abridge
from trainmark.files import refuse_lfs_pointer, visible_entries
from trainmark.records.reader import read_table
from trainmark.wording import counted

MANIFEST = "prepared.json"
FORMAT_VERSION = 1
_RECORD_NAME = re.compile(r".*\.tfrecords?|part-\d+-of-\d+|eval_10k")
# NVIDIA's tree holds the same data several times over. The first of these that is there is used.
_PREFERRED = ("varlength_shuffled", "varlength", "uncompressed")
_MAX_DEPTH = 5
_OFFICIAL_SHARD_COUNTS = (500, 2048, 4320)
_OFFICIAL_TRAIN_SAMPLES = range(150_000_000, 163_000_000)
#: Of the reference's 500 TFRecord files, by its README.
_OFFICIAL_RECORD_BYTES = 391_434_110_129
OFFICIAL_EVAL_SAMPLES = 10_000
# Counting TFRecords means reading them. Past this size, the count is estimated.
_COUNTED_BYTES = 1 << 30
_PROBED_SHARDS, _PROBED_ROWS = 16, 256


@dataclass(frozen=True)
class Corpus:
    """The shards of a data set."""

    train: Sequence[Path | Shard]
    eval: Sequence[Path | Shard]
    #: What `data prepare` recorded, if it made the shards.
    manifest: dict[str, Any] | None = None

    def fingerprint(self) -> str:
        """Hash each shard's name and size, and the first sequence of each split."""
        digest = hashlib.sha256()
        for split in filter(None, (self.train, self.eval)):
            for source in split:
                size = source.stat().st_size if isinstance(source, Path) else len(source)
                digest.update(repr((source.name, size)).encode())
            digest.update(repr(open_shard(split[0]).read([0])[0].tokens.tolist()).encode())
        return digest.hexdigest()[:16]

    def check_vocabulary(self, vocab_size: int, vocabulary: Vocabulary | None) -> None:
        made_with = (self.manifest or {}).get("vocabulary")
        of_model = vocabulary.identity if vocabulary else {"size": vocab_size}
        if made_with and not of_model.items() <= made_with.items():
            raise InputError(
                f"The shards were made with the vocabulary {made_with}, but the model has "
                f"{of_model}. Prepare the data with the same --weights or --model."
            )

    def _record_sizes(self) -> dict[Path, int]:
        """Return the sizes of the training shards that are TFRecord files."""
        return {path: path.stat().st_size for path in self.train if is_records(path)}

    def estimated_train_samples(self) -> int | None:
        """Estimate a large set of TFRecords from the first records of shards all over it."""
        sizes = self._record_sizes()
        if len(sizes) < len(self.train) or sum(sizes.values()) <= _COUNTED_BYTES:
            return None
        probed, rows = list(sizes)[:: -(-len(sizes) // _PROBED_SHARDS)], 0.0
        for path in probed:
            first = RecordShard(path, limit=_PROBED_ROWS)
            rows += len(first) * sizes[path] / max(1, first.end)
        return round(rows * sum(sizes.values()) / max(1, sum(sizes[path] for path in probed)))

    def unofficial_because(self, train_samples: int, eval_samples: int) -> str:
        if self.manifest is not None and not self.manifest.get("official"):
            usual = "the data was prepared from text, and is not MLPerf's Wikipedia set"
            return str(self.manifest.get("unofficial_because", usual))
        if sizes := self._record_sizes():
            has_all_samples = sum(sizes.values()) == _OFFICIAL_RECORD_BYTES
        else:
            has_all_samples = train_samples in _OFFICIAL_TRAIN_SAMPLES
        is_whole = len(self.train) in _OFFICIAL_SHARD_COUNTS and has_all_samples
        if eval_samples == OFFICIAL_EVAL_SAMPLES and (is_whole or not self.train):
            return ""
        return (
            f"the data is not MLPerf's Wikipedia set: it has {train_samples:,} training sequences "
            f"in {counted(len(self.train), 'shard')}, and {eval_samples:,} for evaluation"
        )


def find_corpus(root: Path, with_train: bool = True) -> Corpus:
    if root.is_file() and not with_train:
        return Corpus([], [root], _manifest(root.parent.parent))
    manifest, files = _manifest(root), _without_text(list(_shard_files(root, 0)))
    held_out = [file for file in files if "eval" in str(file.relative_to(root)).lower()]
    train = sorted(set(files) - set(held_out))
    # eval_all is the pool from which the official 10,000 were drawn.
    held_out = [file for file in held_out if "eval_all" not in file.name]
    held_out = [file for file in held_out if "eval_10k" in file.name] or held_out
    if not with_train:
        held_out, train = held_out or train, []
    if not held_out or (with_train and not train):
        for file in _shard_files(root, 0):
            refuse_lfs_pointer(file)  # it was taken for raw text
        raise InputError(
            f"{root} holds no {'training' if held_out else 'evaluation'} shards. It needs HDF5 or "
            "TFRecord files, those for evaluation with `eval` in their path. "
            "`trainmark data fetch bert` makes MLPerf's, and `data prepare` makes some from text."
        )
    return Corpus(_one_set(train) if train else [], _one_set(held_out), manifest)


def _manifest(root: Path) -> dict[str, Any] | None:
    if not (root / MANIFEST).is_file():
        return None
    manifest = read_table(root / MANIFEST, mask=False)
    if not manifest.get("complete"):
        raise InputError(f"{root} is half prepared. Run the same `data prepare` again to finish.")
    return manifest


def _shard_files(folder: Path, depth: int) -> Iterator[Path]:
    for entry in visible_entries(folder):
        if entry.is_dir():
            if depth < _MAX_DEPTH:
                yield from _shard_files(Path(entry), depth + 1)
        elif entry.name.lower().endswith(HDF5_SUFFIXES) or _RECORD_NAME.fullmatch(entry.name):
            yield Path(entry)


def _without_text(files: list[Path]) -> list[Path]:
    """Leave out MLPerf's text, which has the same names as the records made from it."""
    first_in = {file.parent: file for file in reversed(files) if is_records(file)}
    with_text = {folder for folder, file in first_in.items() if _begins_as_text(file)}
    return [file for file in files if not (file.parent in with_text and is_records(file))]


def _begins_as_text(path: Path) -> bool:
    with path.open("rb") as file:
        return re.fullmatch(rb"[^\x00-\x08]+", file.read(64)) is not None


def _one_set(files: list[Path]) -> list[Path]:
    """Choose the shards of one folder: by the preferred names, and HDF5 before TFRecords."""
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, []).append(file)
    preferred = _with_best_name(list(by_folder))
    candidates = preferred or list(by_folder)
    in_hdf5 = [folder for folder in candidates if by_folder[folder][0].suffix in HDF5_SUFFIXES]
    chosen = in_hdf5 or candidates
    if len(chosen) > 1 and not preferred:
        raise InputError(
            f"Several folders hold shards: {abridge(chosen)}. Name a folder with one training "
            "set and one evaluation set; links will do."
        )
    return by_folder[chosen[-1]]


def _with_best_name(folders: list[Path]) -> list[Path]:
    for ending in _PREFERRED:
        if named := [folder for folder in folders if folder.name.endswith(ending)]:
            return named
    return []


def packaged_corpus(recipe: BertRecipe, vocabulary: Vocabulary, with_train: bool) -> Corpus:
    """Make the quick data set, from public-domain English that ships in the package."""
    maker = InstanceMaker(vocabulary, recipe.max_length, recipe.max_predictions)
    train, held_out = packaged_chapters()
    shards = [MemoryShard(maker.make(train, recipe.duplicates, "train"))] if with_train else []
    return Corpus(shards, [MemoryShard(maker.make(held_out, 1, "eval"))], manifest={})
