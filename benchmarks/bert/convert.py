"""Converts MLPerf's TensorFlow 1 checkpoint, once, into a folder that `--weights` reads."""

import glob
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trainmark.data.text.wordpiece import read_vocabulary
from trainmark.data.weights.sidecar_files import sidecar_file, sidecar_settings
from trainmark.errors import InputError
from trainmark.files import refuse_lfs_pointer, replacing, write_json

CHECKSUM_KEY = "tensors_sha256"
_MLPERF_MD5 = "50797acd537880bfb5a7ade80d976129"
_TRAINING_STATE = re.compile(r"(^|/)(adam_[mv]|LAMB(_1)?|global_step|beta\d_power)$")
_RENAMES = (
    (r"/layer_(\d+)/", r"/layer/\1/"),
    (r"/(kernel|gamma|output_weights)$", "/weight"),
    (r"/(beta|output_bias)$", "/bias"),
    (r"_embeddings$", "_embeddings/weight"),
    ("/", "."),
)


def convert_checkpoint(source: Path, out: Path) -> dict[str, Any]:
    prefix = _prefix(source)
    tensors = _read(prefix)
    digest = hashlib.md5(usedforsecurity=False)
    for part in sorted(prefix.parent.iterdir()):
        if part.name.startswith(f"{prefix.name}.data-"):
            with part.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    is_mlperf = digest.hexdigest() == _MLPERF_MD5
    if config := sidecar_settings(prefix, "bert_config.json"):
        write_json(out / "config.json", {**config, "model_type": "bert"})
    if vocabulary := sidecar_file(prefix, "vocab.txt"):
        read_vocabulary(vocabulary).save(out)
    metadata = {"format": "pt", "format_version": "1", "mlperf_checkpoint": str(is_mlperf).lower()}
    metadata[CHECKSUM_KEY] = checksum_of_tensors(tensors)
    with replacing(out / "model.safetensors") as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, metadata))
    return {"tensors": len(tensors), "md5": digest.hexdigest(), "mlperf_checkpoint": is_mlperf}


def checksum_of_tensors(tensors: Mapping[str, NDArray[Any]]) -> str:
    """Hash converted tensors, since the published checksum is of a file that is not kept."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name]).data)
    return digest.hexdigest()


def _prefix(source: Path) -> Path:
    """Return a checkpoint's prefix. People name that, any one of its files, or their folder."""
    if source.is_dir() and len(indexes := list(source.glob("*.index"))) == 1:
        source = indexes[0]
    prefix = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(source)))
    if not Path(f"{prefix}.index").is_file():
        raise InputError(
            f"{prefix}.index does not exist. Name a TensorFlow checkpoint, such as "
            "model.ckpt-28252, or give --data to prepare text."
        )
    for part in prefix.parent.glob(f"{glob.escape(prefix.name)}.*"):
        if part.suffix == ".index" or part.suffix.startswith(".data-"):
            refuse_lfs_pointer(part)
    return prefix


def _read(prefix: Path) -> dict[str, Any]:
    try:
        import tensorflow
    except ImportError:
        raise InputError(
            "Converting needs TensorFlow. In the checkout, run: pip install '.[tensorflow]'"
        ) from None
    tensors = {}
    try:
        reader = tensorflow.train.load_checkpoint(str(prefix))
        names = sorted(reader.get_variable_to_shape_map())
        if "bert/embeddings/word_embeddings" not in names:
            raise InputError(f"{prefix} is not a TensorFlow 1 BERT. Use MLPerf's tf1_ckpt files.")
        for name in (name for name in names if not _TRAINING_STATE.search(name)):
            value, renamed = reader.get_tensor(name), name
            for pattern, replacement in _RENAMES:
                renamed = re.sub(pattern, replacement, renamed)
            tensors[renamed] = np.ascontiguousarray(value.T if name.endswith("/kernel") else value)
    except (tensorflow.errors.OpError, RuntimeError, IndexError) as error:
        raise InputError(f"Cannot read {prefix}: {error}. Download it again.") from None
    return tensors
