"""Opens the training and the validation rows, and checks them for `data check`."""

import hashlib
import zlib
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.llama2_70b_lora import provenance
from trainmark.benchmarks.llama2_70b_lora.layouts import find_files
from trainmark.benchmarks.llama2_70b_lora.recipe import LoraRecipe
from trainmark.benchmarks.llama2_70b_lora.row_files import read_rows
from trainmark.benchmarks.llama2_70b_lora.rows import UNSCORED, Rows
from trainmark.data.checksums import PublishedFile
from trainmark.data.weights.reading import locate_weights
from trainmark.errors import InputError, abridge
from trainmark.plan.plan import Plan

_ROWS_TESTED_FOR_SHIFT = 16


class Corpus(NamedTuple):
    """The rows of a run, and why they are not MLPerf's, if they are not."""

    train: Rows
    validation: Rows
    unofficial_because: str
    train_files: tuple[Path, ...] = ()

    def fingerprint(self) -> str:
        """Sum up every token and label, whatever files they came from."""
        # CRC-32, because this runs on the clock and has only mishaps to notice.
        arrays = map(np.ascontiguousarray, (*self.train, *self.validation))
        sums = [(array.shape, zlib.crc32(array.data)) for array in arrays]
        return hashlib.sha256(str(sums).encode()).hexdigest()[:16]


def open_corpus(plan: Plan, with_train: bool = True) -> Corpus:
    """Read the rows that `--data` names, or else make the quick recipe's.

    Without `with_train`, the training files are neither needed nor read.
    """
    recipe = cast(LoraRecipe, plan.recipe)
    if plan.data is None:
        from trainmark.benchmarks.llama2_70b_lora.quick import quick_rows

        train, validation = quick_rows(recipe.max_length)
        return Corpus(train, validation, "the data is the packaged text, not MLPerf's GovReport")
    files = find_files(plan.data, with_train)
    train, validation = (_read_set(paths, recipe) for paths in files)
    counts = len(train.labels), len(validation.labels)
    reason = provenance.data_unofficial_because(files, *counts, recipe.max_length)
    return Corpus(train, validation, reason, files.train)


def _read_set(files: tuple[Path, ...], recipe: LoraRecipe) -> Rows:
    rows = read_rows(files, recipe)
    if files and not any(_is_target(labels).any() for labels in rows.labels):
        raise InputError(
            f"No token of {abridge(files)} is scored, so there is no loss. Give the tokens to "
            f"score their own ids as labels, and only the others {UNSCORED}."
        )
    if _look_shifted(Rows(*(array[:_ROWS_TESTED_FOR_SHIFT] for array in rows))):
        raise InputError(
            f"Each label in {abridge(files)} is the next token, but the model shifts the labels "
            "itself. Save each label at its own token's position."
        )
    return rows


def _is_target(labels: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Mark the labels that a loss counts. Nothing predicts a row's first."""
    return np.not_equal(labels[..., 1:], UNSCORED)


def _look_shifted(rows: Rows) -> bool:
    ids, labels = rows.input_ids, rows.labels[:, :-1]
    is_scored = labels != UNSCORED
    are_next, are_own = (
        (labels == tokens)[is_scored].all() for tokens in (ids[:, 1:], ids[:, :-1])
    )
    return bool(are_next and not are_own)


def check_data(plan: Plan) -> dict[str, Any]:
    """Read every row, and return counts and what is odd. Rows that cannot be used raise."""
    corpus, warnings = open_corpus(plan), []
    counts: dict[str, int] = {}
    for key, name, rows in (
        ("train", "training", corpus.train),
        ("eval", "validation", corpus.validation),
    ):
        targets = _is_target(rows.labels).sum(axis=1)
        counts |= {f"{key}_samples": len(targets), f"{key}_scored_tokens": int(targets.sum())}
        if unscored := int((targets == 0).sum()):
            warnings.append(f"No token is scored in {unscored:,} of the {name} rows.")
        if other := int(((rows.labels != rows.input_ids) & (rows.labels != UNSCORED)).sum()):
            warnings.append(f"{other:,} of the {name} labels differ from their tokens.")
    trained_on = {zlib.crc32(ids.tobytes()): ids for ids in corpus.train.input_ids}
    if repeated := sum(
        np.array_equal(ids, trained_on.get(zlib.crc32(ids.tobytes()), ()))
        for ids in corpus.validation.input_ids
    ):
        warnings.append(f"The training set also has {repeated:,} of the validation rows.")
    return {
        **counts,
        "unofficial_because": corpus.unofficial_because,
        "warnings": warnings,
        "problems": [],
    }


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    """Return the files of rows and of base weights that claim to be MLPerf's."""
    files = provenance.published_data(find_files(plan.data)) if plan.data and looks_official else []
    if plan.starting_weights and (plan.options.weights or plan.recipe.starts_from_pretrained()):
        files += provenance.published_weights(locate_weights(plan.starting_weights))
    return files
