"""Reads rows from Parquet files, or from the pickled .npy files that submitters make of them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray

from trainmark.benchmarks.llama2_70b_lora.layouts import GET_THE_DATA
from trainmark.benchmarks.llama2_70b_lora.recipe import LoraRecipe
from trainmark.benchmarks.llama2_70b_lora.rows import UNSCORED, Rows
from trainmark.data.array_pickles import PickledArray, unpickle_arrays
from trainmark.errors import InputError, abridge
from trainmark.files import MEBIBYTE, refuse_lfs_pointer

#: Each rank holds a whole set, at 8 bytes a token. MLPerf's has 32 million.
MOST_TOKENS = 1 << 28
_MOST_NPY_BYTES = 1024 * MEBIBYTE
_THREADS, _TOKENS_AT_ONCE = 8, 1 << 18
_COPY_AGAIN = "Copy or download it again."


def read_rows(files: Sequence[Path], recipe: LoraRecipe) -> Rows:
    """Read one set, and refuse rows that do not fit the recipe. No files give no rows."""
    for file in files:
        refuse_lfs_pointer(file)
    if files and files[0].suffix == ".npy":
        return _read_npy(files[0], recipe)
    return _read_parquet(files, recipe)


def _allocate(count: int, files: Sequence[Path], recipe: LoraRecipe) -> Rows:
    if files and not count:
        raise InputError(f"There are no rows in {abridge(files)}. {GET_THE_DATA}")
    if count * recipe.max_length > MOST_TOKENS:
        raise InputError(
            f"The {count:,} rows of {recipe.max_length:,} tokens in {abridge(files)} are more "
            f"than the limit of {MOST_TOKENS:,} tokens. Use a part of them."
        )
    shape = count, recipe.max_length
    return Rows(np.empty(shape, np.int32), np.empty(shape, np.int32))


def _check_lengths(lengths: NDArray[Any], name: str, path: Path, first: int, wanted: int) -> None:
    if (wrong := np.flatnonzero(lengths != wanted)).size:
        length = lengths[wrong[0]]
        raise InputError(
            f"{path}, row {first + wrong[0] + 1:,}, has {length:,} {name} instead of {wanted:,}. "
            f"Pack all rows to one length. If that is {length}, add --set max_length={length}."
        )


def _check_tokens(tokens: NDArray[Any], name: str, path: Path, first: int, vocab_size: int) -> None:
    """Refuse tokens outside the vocabulary, before a narrower type could wrap them into it."""
    if tokens.min() >= 0 and tokens.max() < vocab_size:
        return
    is_wrong = (tokens < 0) | (tokens >= vocab_size)
    if name == "labels":
        is_wrong &= tokens != UNSCORED
    if is_wrong.any():
        row, position = np.argwhere(is_wrong)[0]
        raise InputError(
            f"{path}, row {first + row + 1:,}, has {tokens[row, position]} among its {name}, "
            f"which is outside the vocabulary of {vocab_size:,}. Tokenize the text with the "
            "model's tokenizer, or correct --set vocab_size."
        )


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=MEBIBYTE) as table:
            yield table
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. {_COPY_AGAIN}") from None


def _read_parquet(files: Sequence[Path], recipe: LoraRecipe) -> Rows:
    group_sizes = {file: _group_sizes(file) for file in files}
    rows = _allocate(sum(map(sum, group_sizes.values())), files, recipe)
    # Threads of our own, since launchers set OMP_NUM_THREADS=1, which pyarrow's pool obeys.
    with ThreadPoolExecutor(_THREADS) as pool:
        tasks, start = [], 0
        for file, sizes in group_sizes.items():
            for group, size in enumerate(sizes):
                for name, column in rows._asdict().items():
                    place = column[start : start + size]
                    tasks.append(pool.submit(_fill, place, file, group, name, recipe))
                start += size
        for task in tasks:
            task.result()
    return rows


def _group_sizes(path: Path) -> list[int]:
    """Return the rows in each row group, and refuse a file without the two columns."""
    with _open_parquet(path) as table:
        schema, metadata = table.schema_arrow, table.metadata
        for name in Rows._fields:
            if schema.names.count(name) != 1:
                raise InputError(
                    f"{path} needs one column {name}, but has {abridge(schema.names)}. The rows "
                    f"must be tokenized and packed already. {GET_THE_DATA}"
                )
            kind = schema.field(name).type
            if not (_is_list(kind) and pyarrow.types.is_integer(kind.value_type)):
                raise InputError(
                    f"The column {name} of {path} holds {kind}. Save it as lists of integers."
                )
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows:
            raise InputError(f"The counts of rows in {path} disagree. {_COPY_AGAIN}")
        return sizes


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pyarrow.ListType | pyarrow.LargeListType | pyarrow.FixedSizeListType)


def _fill(place: NDArray[np.int32], path: Path, group: int, name: str, recipe: LoraRecipe) -> None:
    """Copy one column of one row group into `place`, a few rows at a time."""
    length, done = recipe.max_length, 0
    with _open_parquet(path) as table:
        first = sum(table.metadata.row_group(earlier).num_rows for earlier in range(group))
        at_once = max(1, _TOKENS_AT_ONCE // length)
        for batch in table.iter_batches(at_once, [group], [name], use_threads=False):
            lists = batch.column(0)
            values = lists.flatten()
            if lists.null_count or values.null_count:
                row = next(at for at, ids in enumerate(lists.to_pylist()) if None in (ids or [ids]))
                raise InputError(
                    f"{path}, row {first + done + row + 1:,}, has a null in its {name}. Remove "
                    "that row, or fill it."
                )
            # Not to_numpy, which would import pandas on the clock.
            lengths = np.from_dlpack(pyarrow.compute.list_value_length(lists))
            _check_lengths(lengths, name, path, first + done, length)
            tokens = np.from_dlpack(values).reshape(-1, length)
            _check_tokens(tokens, name, path, first + done, recipe.vocab_size)
            place[done : done + len(tokens)] = tokens
            done += len(tokens)
    if done != len(place):
        raise InputError(f"{path} holds fewer {name} than it says. {_COPY_AGAIN}")


def _read_npy(path: Path, recipe: LoraRecipe) -> Rows:
    """Read rows whose `loss_mask` is 1 where the Parquet file had a label, without any shift."""
    records = _unpickle_records(path)
    rows = _allocate(len(records), [path], recipe)
    for row, record in enumerate(records):
        ids, mask = _arrays_of(record, path, row)
        for name, values in (("input_ids", ids), ("values in loss_mask", mask)):
            _check_lengths(np.array([len(values)]), name, path, row, recipe.max_length)
        _check_tokens(ids[None], "input_ids", path, row, recipe.vocab_size)
        rows.input_ids[row] = ids
        rows.labels[row] = np.where(mask, rows.input_ids[row], UNSCORED)
        # Its mask is a list, which takes as much memory as both rows.
        records[row] = None
    return rows


def _unpickle_records(path: Path) -> list[Any]:
    try:
        if path.stat().st_size > _MOST_NPY_BYTES:
            raise InputError(f"It is larger than the limit of {_MOST_NPY_BYTES:,} bytes.")
        with path.open("rb", buffering=MEBIBYTE) as file:
            np.lib.format.read_magic(file)
            shape, _, kind = np.lib.format.read_array_header_1_0(file)
            if shape == (0,):
                return []
            if not kind.hasobject:
                raise InputError("It holds plain numbers, and not rows with a loss_mask.")
            records: list[Any] = unpickle_arrays(file, fix="use the Parquet files").objects
            return records
    except InputError as error:
        raise InputError(f"Cannot read {path}. {error} {GET_THE_DATA}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"Cannot read {path}: {error!r}. {_COPY_AGAIN}") from None


def _arrays_of(record: Any, path: Path, row: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a record's tokens and its mask."""
    try:
        ids, mask, starts = record["input_ids"], record["loss_mask"], record["seq_start_id"]
        ids, starts = _as_array(ids), _as_array(starts)
        # Through bytes, because NumPy takes several times as long over a list.
        mask = np.frombuffer(bytes(mask), np.uint8) if isinstance(mask, list) else mask.array
        is_sound = ids.dtype.kind in "iu" and ids.ndim == mask.ndim == 1
        is_sound = is_sound and bool(((mask == 0) | (mask == 1)).all())
    except (LookupError, TypeError, ValueError, AttributeError):
        is_sound = False
    if not is_sound:
        raise InputError(
            f"{path}, row {row + 1:,}, needs input_ids of integers, a loss_mask of 0 and 1, and "
            f"a seq_start_id. {GET_THE_DATA}"
        )
    if starts.tolist() != [0]:
        raise InputError(
            f"{path}, row {row + 1:,}, has a seq_start_id other than [0], but this benchmark "
            f"attends across a whole row. {GET_THE_DATA}"
        )
    return ids, mask


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, PickledArray):
        return value.array
    if not (isinstance(value, list) and all(type(item) is int for item in value)):
        raise TypeError("not a list of integers")
    return np.array(value)
