"""Initialises, loads and saves the weights, without any rank ever holding all of them."""

import math
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import nn

from trainmark import full_tensor, local_rows, local_shard
from trainmark.benchmarks.llama31_8b.model import Llama
from trainmark.data.weights.reading import WEIGHTS_FILE, locate_weights, weight_files, write_weights
from trainmark.errors import InputError, abridge
from trainmark.files import write_json

_DEVIATION = 0.02
#: These write into the residual stream, and start smaller in a deeper model.
_OUTPUTS = ("o_proj.weight", "down_proj.weight")
_ROWS_PER_SEED = 128


@torch.no_grad()
def initialise(model: Llama, seed: int) -> None:
    """Draw the weights. Each block of rows is seeded apart, so any layout draws the same."""
    for name, weight in model.named_parameters():
        shard, rows = local_shard(weight), local_rows(weight)
        if weight.ndim == 1:
            shard.fill_(1)
            continue
        scale = math.sqrt(2 * len(model.model.layers)) if name.endswith(_OUTPUTS) else 1
        for first in range(rows.start - rows.start % _ROWS_PER_SEED, rows.stop, _ROWS_PER_SEED):
            random = np.random.default_rng([seed, zlib.crc32(name.encode()), first])
            block = random.standard_normal((_ROWS_PER_SEED, weight.shape[1]), np.float32)
            block *= np.float32(_DEVIATION / scale)
            start, stop = max(first, rows.start), min(first + _ROWS_PER_SEED, rows.stop)
            wanted = torch.from_numpy(block[start - first : stop - first])
            shard[start - rows.start : stop - rows.start].copy_(wanted)


@torch.no_grad()
def load(model: Llama, source: str | Path) -> None:
    """Read this rank's rows of each weight from safetensors files or a checkpoint."""
    path = locate_weights(source)
    if path.suffix == ".pt":
        from trainmark.data.weights.checkpoint_shards import load_weights

        load_weights(model.state_dict(), path)
        return
    with ExitStack() as stack:
        stored = _open(path, stack)
        shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
        found = {name: tensor.get_shape() for name, tensor in stored.items()}
        if unlike := [name for name in shapes | found if shapes.get(name) != found.get(name)]:
            raise InputError(
                f"{source} does not fit the model. These tensors are missing, unexpected or of "
                f"another shape: {abridge(unlike)}. Set --model or --quick to match the weights."
            )
        for name, weight in model.named_parameters():
            if rows := local_rows(weight):
                local_shard(weight).copy_(stored[name][rows.start : rows.stop])


def _open(path: Path, stack: ExitStack) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    for file in weight_files(path):
        if file.suffix != ".safetensors":
            raise InputError(f"{file} cannot be read in parts. Name weights in safetensors files.")
        try:
            opened = stack.enter_context(safetensors.safe_open(file, "pt"))
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"Cannot read {file}: {error}. Copy or download it again.") from None
        names = opened.keys()
        stored |= {name: opened.get_slice(name) for name in names}
    return stored


@torch.no_grad()
def save(model: Llama, folder: Path | None) -> None:
    """Write the weights as transformers loads them. All ranks call this, and one has a folder."""
    # Training in bf16 sees no more than these bits.
    dtype = torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32
    names = {weight: name for name, weight in model.named_parameters()}
    parts = [*model.parts, nn.ModuleList([model.model.norm, model.lm_head])]
    files: dict[str, str] = {}
    failure = None
    for number, part in enumerate(parts, start=1):
        tensors = {names[weight]: full_tensor(weight.to(dtype)) for weight in part.parameters()}
        file = f"model-{number:05}-of-{len(parts):05}.safetensors"
        files |= dict.fromkeys(tensors, file)
        try:
            if folder and not failure:
                write_weights(tensors, folder / file)
        except OSError as error:
            failure = error  # the other ranks still count on this one for each gather
    if failure:
        raise failure
    if folder:
        model.config.save_pretrained(folder)
        write_json(folder / f"{WEIGHTS_FILE}.index.json", {"metadata": {}, "weight_map": files})
