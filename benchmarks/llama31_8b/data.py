"""Finds the training and the validation tokens, and checks them for `data check`."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from trainmark.benchmarks.llama31_8b.recipe import LlamaRecipe
from trainmark.data.checksums import PublishedFile, of_published_size
from trainmark.data.text.documents import packaged_chapters
from trainmark.data.text.megatron import open_indexed
from trainmark.data.text.sources import split_by_name
from trainmark.data.text.windows import Documents, TokenFiles, Windows
from trainmark.errors import InputError, abridge
from trainmark.files import visible_entries
from trainmark.plan.plan import Plan

_OFFICIAL_TRAIN = "c4-train.en_6_text_document.idx"
_OFFICIAL_VALIDATION = "c4-validation-91205-samples.en_text_document.idx"
_UUID, _HASH = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", r"[0-9a-f]{8,}"
# One that ends another word, as in v2 or llama3, may name a version or a tokenizer.
_SHARD_NUMBER = r"(part|shard|chunk|rank|worker|train|val|(?<![A-Za-z\d]))\d+|(?<!\d)0\d+"
#: What differs between the names of one set's shards.
_SHARD_MARK = re.compile(f"{_UUID}|{_HASH}|{_SHARD_NUMBER}")
_NOT_C4 = "the data is not MLPerf's part of C4"
_MAX_DEPTH = 3
_HELD_OUT_SHARE, _FINGERPRINTED, _FINGERPRINTED_IN_SHARD = 0.1, 4096, 64


class Corpus(NamedTuple):
    """The tokenized documents of a run, and why they are not MLPerf's, if they are not."""

    train: Documents
    validation: Documents
    unofficial_because: str

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for documents in (self.train, self.validation):
            digest.update(f"{len(documents.lengths)} {documents.token_count}".encode())
            digest.update(documents.lengths[:_FINGERPRINTED].tobytes())
            digest.update(documents.tokens[:_FINGERPRINTED].astype("<i8").tobytes())
            if isinstance(documents.tokens, TokenFiles) and len(documents.tokens.paths) > 1:
                # So that a later shard cannot be swapped or moved unnoticed.
                for start in documents.tokens.bounds:
                    first_tokens = documents.tokens[start : start + _FINGERPRINTED_IN_SHARD]
                    digest.update(f"{start} {first_tokens.tolist()}".encode())
        return digest.hexdigest()[:16]


def open_corpus(plan: Plan) -> Corpus:
    """Open the tokens that `--data` names, or else the bytes of the packaged text."""
    recipe = cast(LlamaRecipe, plan.recipe)
    if plan.data is None:
        train, held_out = map(_as_bytes, packaged_chapters())
        return Corpus(train, held_out, "the data is the packaged text, not MLPerf's part of C4")
    train_files, validation_files = _find_indexes(plan.data, recipe)
    train = open_indexed(*train_files)
    if not validation_files:
        kept = int(len(train.lengths) * (1 - _HELD_OUT_SHARE))
        reason = "there is no validation set, so the last tenth of the documents is held out"
        return Corpus(train.part(slice(kept)), train.part(slice(kept, None)), reason)
    if shared := set(map(Path.resolve, train_files)) & set(map(Path.resolve, validation_files)):
        raise InputError(f"{min(shared)} is named for training and validation. Name two sets.")
    validation = open_indexed(*validation_files)
    if len(train_files) > 1 or len(validation_files) > 1:
        return Corpus(train, validation, _NOT_C4)
    (train_file,), (validation_file,) = train_files, validation_files
    # The index says which tokenizer made it. `data check` verifies the whole of every file.
    published = {download.name: download for download in plan.benchmark.manifest.downloads}
    with validation_file.open("rb") as file:
        checksum = f"md5:{hashlib.file_digest(file, 'md5').hexdigest()}"
    files = train_file, train_file.with_suffix(".bin")
    names = _OFFICIAL_TRAIN, _OFFICIAL_TRAIN.replace(".idx", ".bin")
    is_official = checksum == published[_OFFICIAL_VALIDATION].checksum and all(
        file.stat().st_size == published[name].bytes
        for file, name in zip(files, names, strict=True)
    )
    return Corpus(train, validation, "" if is_official else _NOT_C4)


def _as_bytes(chapters: list[list[str]]) -> Documents:
    texts = [" ".join(sentences).encode() for sentences in chapters]
    lengths = np.array([len(text) for text in texts], np.int32)
    starts = np.cumsum(lengths, dtype=np.int64) - lengths
    return Documents("The packaged text", np.frombuffer(b"".join(texts), np.uint8), lengths, starts)


def _find_indexes(root: Path, recipe: LlamaRecipe) -> tuple[list[Path], list[Path]]:
    """Return the `.idx` files of the training set, and those of the validation set."""
    found = split_by_name(root, sorted(_indexes_in(root, 0)))
    if recipe.validation_data:
        validation = _named_set(Path(recipe.validation_data), is_for_training=False)
    else:
        validation = _one_set(found.validation, _OFFICIAL_VALIDATION, "validation_data")
    if recipe.train_data:
        return _named_set(Path(recipe.train_data), is_for_training=True), validation
    # The validation set may be one of the training set's shards.
    others = [index for index in found.train if index not in validation]
    train = _one_set(others or found.train, _OFFICIAL_TRAIN, "train_data")
    if not train:
        raise InputError(
            f"{root} holds no training set in Megatron's .bin and .idx files. Get MLPerf's with "
            "`trainmark data fetch llama31_8b`, or make one from text with `data prepare`."
        )
    return train, validation


def _indexes_in(path: Path, depth: int) -> set[Path]:
    """Find the .idx files, and those that a lone .bin lacks, so that an error names them."""
    if not path.is_dir():
        is_weights = path.name.startswith("pytorch_model")
        is_of_a_pair = path.suffix in (".idx", ".bin") and not is_weights
        return {path.with_suffix(".idx")} if is_of_a_pair else set()
    entries = visible_entries(path) if depth < _MAX_DEPTH else []
    return {index for entry in entries for index in _indexes_in(Path(entry), depth + 1)}


def _named_set(path: Path, is_for_training: bool) -> list[Path]:
    """Return the pair that a file or prefix names, or all of a folder's pairs for that use."""
    index = Path(str(path).removesuffix(".idx").removesuffix(".bin") + ".idx")
    if index.exists() or not path.is_dir():
        return [index]
    found = split_by_name(path, sorted(_indexes_in(path, 0)))
    indexes = found.train if is_for_training else (found.validation or found.train)
    if not indexes:
        raise InputError(f"{path} holds no such set in Megatron's .bin and .idx files. Check it.")
    return indexes


def _one_set(found: list[Path], official: str, key: str) -> list[Path]:
    """Return the shards of one set. Unlike names are refused, as they may be copies."""
    # The reference reads one part of C4, even where all eight are at hand.
    if officials := [path for path in found if path.name == official]:
        found, sets = officials, officials
    else:
        first_shards: dict[str, Path] = {}
        for path in found:
            first_shards.setdefault(_SHARD_MARK.sub("#", str(path)), path)
        sets = sorted(first_shards.values())
    if len(sets) > 1:
        raise InputError(
            f"There are several sets: {abridge(sets)}. Choose one with --set {key}=FILE, or "
            f"read all the pairs of a folder as one set with --set {key}=FOLDER."
        )
    return found


def check_data(plan: Plan) -> dict[str, Any]:
    """Read every token, and return counts and problems."""
    recipe = cast(LlamaRecipe, plan.recipe)
    corpus, problems = open_corpus(plan), []
    counts = {}
    for name, documents in (("train", corpus.train), ("eval", corpus.validation)):
        counts[f"{name}_documents"] = len(documents.lengths)
        counts[f"{name}_tokens"] = documents.token_count
        try:
            windows = Windows(documents, recipe.max_length, recipe.vocab_size, seed=0)
            counts[f"{name}_samples"] = len(windows)
            windows.check_every_token()
        except InputError as error:
            problems.append(str(error))
    return {
        **counts,
        "unofficial_because": corpus.unofficial_because,
        "problems": list(dict.fromkeys(problems)),
    }


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    """Return the files in use that have a published checksum to verify."""
    corpus = open_corpus(plan)
    sources = dict.fromkeys([corpus.train.source, corpus.validation.source])
    tokens = [source for source in sources if isinstance(source, Path)]
    indexes = [path.with_suffix(".idx") for path in tokens]
    return of_published_size(plan, tokens + indexes)
