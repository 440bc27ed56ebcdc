"""Fills the frozen weights, from Meta's form or the fused form. A rank reads only its own rows."""

import hashlib
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn

from trainmark import InputError, local_rows, local_shard
from trainmark.benchmarks.llama2_70b_lora.layers import FrozenLinear
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama, FusedProjections, is_adapter
from trainmark.data.weights.reading import weight_files
from trainmark.errors import abridge
from trainmark.launch.progress import noting_progress

_FUSED, _UNFUSED = "qkv_proj", ("q_proj", "k_proj", "v_proj")
#: Meta's files hold RoPE's frequencies, which follow from the model's size.
_IGNORED = "rotary_emb.inv_freq"
_TYPES = ("F16", "BF16", "F32")
#: So that no more than 120 MB of the largest matrix pass through the host at a time.
_CHUNK_ROWS = 2048
_DEVIATION = 0.02


class _Piece(NamedTuple):
    """The rows of a weight that are one tensor in Meta's form. Only `qkv_proj` has several."""

    #: The tensor's name in Meta's form, and the weight's name in the model and the fused form.
    metas_name: str
    fused_name: str
    module: nn.Module
    rows: range


class _Header(NamedTuple):
    file: Path
    shape: list[int]
    dtype: str


def _pieces(model: AdaptedLlama) -> Iterator[_Piece]:
    projections = model.blocks[0].self_attn
    assert isinstance(projections, FusedProjections)
    for name, weight in model.named_parameters():
        owner, _, kind = name.rpartition(".")
        if kind != "weight" or is_adapter(name):
            continue
        module = model.get_submodule(owner)
        if not owner.endswith(_FUSED):
            yield _Piece(name, name, module, range(len(weight)))
            continue
        first = 0
        for part, width in zip(_UNFUSED, projections.widths, strict=True):
            yield _Piece(name.replace(_FUSED, part), name, module, range(first, first + width))
            first += width


class StoredBase:
    """Files of base weights that have been found to fit a model."""

    def __init__(self, path: Path, model: AdaptedLlama) -> None:
        """Read the headers of the files that `path` is or lists. The model may be on `meta`."""
        self._model, self._headers = model, _read_headers(path)
        self._is_fused = any(_FUSED in name for name in self._headers)
        self._refuse_unless_fitting(path)

    def _name_of(self, piece: _Piece) -> str:
        return piece.fused_name if self._is_fused else piece.metas_name

    def _refuse_unless_fitting(self, path: Path) -> None:
        wanted, found = {}, self._headers
        for piece in _pieces(self._model):
            rows, *columns = self._model.get_parameter(piece.fused_name).shape
            wanted[self._name_of(piece)] = [rows if self._is_fused else len(piece.rows), *columns]
        faults = {
            "missing": [name for name in wanted if name not in found],
            "unexpected": [name for name in found if name not in wanted],
            "of another shape": [
                name for name in wanted if name in found and found[name].shape != wanted[name]
            ],
            "quantized": [name for name, header in found.items() if header.dtype not in _TYPES],
        }
        if listed := [f"{kind}: {abridge(names)}" for kind, names in faults.items() if names]:
            raise InputError(
                f"{path} does not fit the model. Tensors {'; '.join(listed)}. Name the whole "
                "weights in 16 or 32 bits, or set --model or --quick to match them."
            )

    @torch.no_grad()
    def load(self) -> str:
        """Fill the model, one file at a time. Return a fingerprint that both forms share."""
        by_file: dict[Path, list[_Piece]] = {}
        for piece in _pieces(self._model):
            by_file.setdefault(self._headers[self._name_of(piece)].file, []).append(piece)
        first_rows = {}
        for file, pieces in by_file.items():
            with _opened(file) as opened:
                for piece in noting_progress(pieces):
                    read = self._reader(opened, piece)
                    _fill(piece, read, self._model.dtype)
                    # The fused form holds Meta's fp16 values in bf16.
                    first_row = read(range(1)).bfloat16().float().numpy()
                    first_rows[piece.metas_name] = zlib.crc32(first_row.tobytes())
        return hashlib.sha256(repr(sorted(first_rows.items())).encode()).hexdigest()[:16]

    def _reader(self, opened: Any, piece: _Piece) -> Callable[[range], Tensor]:
        stored = opened.get_slice(self._name_of(piece))
        offset = piece.rows.start if self._is_fused else 0
        return lambda rows: stored[offset + rows.start : offset + rows.stop]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    if file.suffix != ".safetensors":
        raise InputError(
            f"{file} cannot be read in parts. Name weights in transformers' form, in safetensors "
            "files, such as those that `trainmark data fetch llama2_70b_lora` gets."
        )
    try:
        with safetensors.safe_open(file, "pt") as opened:
            yield opened
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {file}: {error}. Copy or download it again.") from None


def _read_headers(path: Path) -> dict[str, _Header]:
    headers = {}
    for file in weight_files(path):
        with _opened(file) as opened:
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                stored = opened.get_slice(name)
                headers[name] = _Header(file, stored.get_shape(), stored.get_dtype())
    return {name: header for name, header in headers.items() if not name.endswith(_IGNORED)}


def _fill(piece: _Piece, read: Callable[[range], Tensor], dtype: torch.dtype) -> None:
    """Set this rank's rows of a piece. `read` gets rows that lie within one chunk of the piece."""
    weight = piece.module.get_parameter("weight")
    own, offset = local_rows(weight), piece.rows.start
    for chunk in range(offset, piece.rows.stop, _CHUNK_ROWS):
        start, stop = max(chunk, own.start), min(chunk + _CHUNK_ROWS, piece.rows.stop, own.stop)
        if start >= stop:
            continue
        values = read(range(start - offset, stop - offset)).to(weight.device).to(dtype)
        in_shard = slice(start - own.start, stop - own.start)
        if isinstance(piece.module, FrozenLinear):
            piece.module.set_rows(in_shard, values)
        else:
            local_shard(weight)[in_shard] = values


@torch.no_grad()
def fill_at_random(model: AdaptedLlama, seed: int) -> str:
    """Draw the frozen weights on the device, alike in any layout, and return a fingerprint."""
    for piece in noting_progress(_pieces(model)):
        _fill(piece, _drawer(piece, seed, len(model.blocks)), model.dtype)
    return f"random-{model.cos.device.type}-{seed}"


def _drawer(piece: _Piece, seed: int, layers: int) -> Callable[[range], Tensor]:
    weight = piece.module.get_parameter("weight")
    # Smaller in a deeper model, so that fp16 does not overflow.
    deviation = _DEVIATION / math.sqrt(2 * layers)

    def draw(rows: range) -> Tensor:
        if weight.ndim == 1:
            return torch.ones(len(rows))
        chunk, first = divmod(rows.start, _CHUNK_ROWS)
        key = f"{seed} {piece.metas_name} {chunk}".encode()
        random = torch.Generator(weight.device).manual_seed(zlib.crc32(key))
        shape = min(_CHUNK_ROWS, len(piece.rows)), weight.shape[1]
        values = torch.empty(shape, device=weight.device).normal_(0, deviation, generator=random)
        return values[first : first + len(rows)]

    return draw
