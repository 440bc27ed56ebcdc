"""Says whether rows and base weights are MLPerf's, and lists the files that must prove it.

Counts, sizes and the index only make a claim. The checksums settle it, after the clock.
"""

import functools
import hashlib
from pathlib import Path

from trainmark.benchmarks.llama2_70b_lora.layouts import DataFiles
from trainmark.data.checksums import PublishedFile, checksum_of
from trainmark.data.weights.reading import weight_files
from trainmark.plan.benchmarks import Benchmark, find_benchmark

_FOLDER = Path(__file__).parent
_TRAIN, _VALIDATION = "train-00000-of-00001.parquet", "validation-00000-of-00001.parquet"
_INDEX = "model.safetensors.index.json"
#: The sizes that NVIDIA publishes, and the checksum of both files together that AMD does.
_NPY_BYTES = {"train.npy": 192_151_239, "validation.npy": 8_521_136}
_NPY_CHECKSUM = "md5:02e1f87d26ece4943a47bedcad0da5d4"
_FETCH = "`trainmark data fetch llama2_70b_lora` gets"


def _benchmark() -> Benchmark:
    return find_benchmark(_FOLDER)


def _checksums() -> dict[str, str]:
    return {file.name: file.checksum for file in _benchmark().manifest.downloads if file.checksum}


def data_unofficial_because(
    files: DataFiles, train_rows: int, validation_rows: int, length: int
) -> str:
    """Return why rows cannot pass as MLPerf's, or "" if their checksums are to decide."""
    official = _benchmark().manifest.recipe
    has_train = train_rows == official["train_samples"] or not files.train
    has_validation = validation_rows == official["eval_samples"]
    if not (has_train and has_validation and length == official["max_length"]):
        return (
            f"the data is not MLPerf's GovReport, which has {official['train_samples']:,} and "
            f"{official['eval_samples']:,} rows of {official['max_length']:,} tokens"
        )
    if len(files.train) > 1 or len(files.validation) > 1:
        return f"the data is in shards that have no published checksums ({_FETCH} the originals)"
    pickles = [path for path in (*files.train, *files.validation) if path.suffix == ".npy"]
    if any(path.stat().st_size != _NPY_BYTES[path.name] for path in pickles):
        return (
            "the .npy files lack the published sizes, as when NumPy 2 has written them, so they "
            f"cannot be verified ({_FETCH} the Parquet files)"
        )
    return ""


def published_data(files: DataFiles) -> list[PublishedFile]:
    """Return what to verify of data that claims to be MLPerf's."""
    (train,), (validation,) = files
    if train.suffix == ".npy":
        compute = functools.partial(_combined_md5, train, validation)
        # Both are listed, since the sum cannot tell which one differs.
        return [PublishedFile(path, _NPY_CHECKSUM, compute) for path in (train, validation)]
    checksums = _checksums()
    return [
        PublishedFile(train, checksums[_TRAIN]),
        PublishedFile(validation, checksums[_VALIDATION]),
    ]


def _combined_md5(*paths: Path) -> str:
    """Sum files as the submitters' hash.py does: the MD5 of their sorted and joined MD5s."""
    sums = sorted(_checksum(path, "md5").removeprefix("md5:") for path in paths)
    return f"md5:{hashlib.md5(''.join(sums).encode(), usedforsecurity=False).hexdigest()}"


def _checksum(path: Path, algorithm: str) -> str:
    return checksum_of(path, algorithm, lambda done, total: None)


def unofficial_because(weights_file: Path) -> str:
    """Return why base weights cannot pass as MLPerf's, or "" if their checksums are to decide."""
    wanted = _checksums()[_INDEX]
    is_index = weights_file.name.endswith(".index.json")
    if is_index and _checksum(weights_file, wanted.partition(":")[0]) == wanted:
        return ""
    return (
        "the base weights are not the files of MLPerf's Llama2-70b-fused-qkv-mlperf, which alone "
        f"can be verified ({_FETCH} them)"
    )


def published_weights(weights_file: Path) -> list[PublishedFile]:
    """Return what to verify of base weights, which is nothing unless they claim to be MLPerf's."""
    if unofficial_because(weights_file):
        return []
    checksums = _checksums()
    parts = [PublishedFile(part, checksums[part.name]) for part in weight_files(weights_file)]
    # The index too, since another node may have another copy.
    return [PublishedFile(weights_file, checksums[_INDEX]), *parts]
