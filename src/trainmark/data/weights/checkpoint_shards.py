"""Reads a checkpoint's tensors into a model that may be sharded in any other way.

`torch.distributed.checkpoint` (DCP) works out which saved chunks each rank needs. Its default
reader is not used: it unpickles `.metadata`, which can execute code, and it notices no damage.
trainmark lists the chunks in a JSON file instead, each with its SHA-256. The main file of the
checkpoint holds the SHA-256 of that list, so no part can come from another save unnoticed.

Importing DCP takes a second, so import this module only where it is needed.
"""

import hashlib
import io
import itertools
import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from trainmark.data.weights.torch_files import is_intact, load_torch_file
from trainmark.errors import InputError, abridge
from trainmark.records.run_folder import CHUNK_INDEX, shards_folder

#: A weight is saved as `model.<name>`, and its optimizer state as `optimizer.<name>.<key>`.
MODEL, OPTIMIZER = "model.", "optimizer."
_FOREIGN = "from another step, rank or run"


class DamagedCheckpointError(InputError):
    """A part of a checkpoint is missing, changed, or from another save."""

    def __init__(self, checkpoint: Path, part: Path, problem: str) -> None:
        self.cause = f"{checkpoint} is damaged: {part.parent.name}/{part.name} {problem}"
        super().__init__(f"{self.cause}. Copy the checkpoint again, or name an earlier one.")


class IndexEntry(msgspec.Struct, frozen=True):
    """Where one chunk lies, both in its tensor and in the files that DCP wrote."""

    tensor: str
    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: Annotated[str, msgspec.Meta(pattern=r"^\w+\.distcp$")]
    start: int
    length: int
    sha256: str


class Chunk(NamedTuple):
    """The part of a tensor that one rank saved."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    read: Callable[[], Tensor]


class SavedTensor(NamedTuple):
    """A tensor in a checkpoint, whose values have not been read yet."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: list[Chunk]


SavedTensors = dict[str, SavedTensor]


def open_shards(checkpoint: Path, contents: Mapping[str, Any]) -> SavedTensors:
    """List the tensors of a sharded checkpoint, whose main file holds `contents`."""
    if "index_sha256" not in contents:
        return _open_rank_files(checkpoint, contents)
    index = shards_folder(checkpoint) / CHUNK_INDEX
    listed = _read_verified(checkpoint, index, contents["index_sha256"])
    saved: SavedTensors = {}
    try:
        for entry in msgspec.json.decode(listed, type=list[IndexEntry]):
            tensor = SavedTensor(entry.shape, _dtypes()[entry.dtype], [])
            chunk = Chunk(entry.offsets, entry.sizes, partial(_read_chunk, checkpoint, entry))
            saved.setdefault(entry.tensor, tensor).chunks.append(chunk)
    except (msgspec.DecodeError, KeyError):
        raise DamagedCheckpointError(checkpoint, index, "is not a list of chunks") from None
    return saved


def as_saved(tensor: Tensor) -> SavedTensor:
    """Present a whole tensor as a saved one, so that it can be loaded into shards."""
    shape = tuple(tensor.shape)
    return SavedTensor(shape, tensor.dtype, [Chunk((0,) * tensor.ndim, shape, lambda: tensor)])


def with_prefix(prefix: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in table.items()}


def load_weights(weights: Mapping[str, Tensor], checkpoint: Path) -> None:
    """Fill a model's state dict from a run's checkpoint. A rank reads only the chunks it needs."""
    contents = load_torch_file(checkpoint, mmap=True)
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise InputError(
            f"{checkpoint} cannot be read in parts. Name weights in safetensors files, or a "
            "checkpoint that trainmark saved."
        )
    if contents.get("weight_shards"):
        saved = open_shards(checkpoint, contents)
    else:
        saved = {MODEL + name: as_saved(tensor) for name, tensor in contents["model"].items()}
    check_fits(weights, saved, checkpoint)
    load_into(with_prefix(MODEL, weights), saved)


def read_whole_weights(checkpoint: Path, contents: Mapping[str, Any]) -> dict[str, Tensor]:
    """Put the weights of a sharded checkpoint together in this process's memory."""
    saved = open_shards(checkpoint, contents)
    weights = {
        name: torch.empty(tensor.shape, dtype=tensor.dtype)
        for name, tensor in _saved_weights(saved).items()
    }
    load_into(with_prefix(MODEL, weights), saved)
    return weights


def check_fits(weights: Mapping[str, Tensor], saved: SavedTensors, checkpoint: Path) -> None:
    """Refuse a checkpoint whose weights differ from the model's in name or shape."""
    wanted = {name: tuple(weight.shape) for name, weight in weights.items()}
    found = {name: tensor.shape for name, tensor in _saved_weights(saved).items()}
    if unlike := [name for name in wanted | found if wanted.get(name) != found.get(name)]:
        raise InputError(
            f"{checkpoint} does not fit the model. These tensors are missing, unexpected or of "
            f"another shape: {abridge(unlike)}. Set --model or --quick to match the checkpoint."
        )


def load_into(targets: Mapping[str, Tensor], saved: SavedTensors) -> None:
    """Copy saved values into `targets` in place, one chunk at a time and with no collectives."""
    detached = {name: target.detach() for name, target in targets.items()}
    try:
        with warnings.catch_warnings():
            # DCP says so whenever `no_dist` is given.
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(detached, storage_reader=_Reader(saved), no_dist=True)
    except dcp.CheckpointException as wrapper:
        error, _ = wrapper.failures[0]
        raise error from None


def _saved_weights(saved: SavedTensors) -> SavedTensors:
    return {
        name.removeprefix(MODEL): tensor for name, tensor in saved.items() if name.startswith(MODEL)
    }


@cache
def _dtypes() -> dict[str, torch.dtype]:
    return {str(value): value for value in vars(torch).values() if type(value) is torch.dtype}


def _read_verified(
    checkpoint: Path, path: Path, sha256: str, start: int = 0, length: int = -1
) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            data = file.read(length)
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
        raise DamagedCheckpointError(checkpoint, path, problem) from None
    if hashlib.sha256(data).hexdigest() != sha256:
        problem = f"is cut short, has changed, or is {_FOREIGN}"
        raise DamagedCheckpointError(checkpoint, path, problem)
    return data


def _read_chunk(checkpoint: Path, entry: IndexEntry) -> Tensor:
    path = shards_folder(checkpoint) / entry.file
    data = _read_verified(checkpoint, path, entry.sha256, entry.start, entry.length)
    try:
        tensor: Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:  # a foreign pickle can raise anything
        raise DamagedCheckpointError(checkpoint, path, "holds more than tensors") from None
    return tensor


class _Reader(dcp.StorageReader):
    """Gives DCP the chunks of saved tensors. It never offers a byte item, which DCP unpickles."""

    def __init__(self, saved: SavedTensors) -> None:
        self._saved = saved

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata({name: _metadata_of(tensor) for name, tensor in self._saved.items()})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            if 0 in item.lengths:
                continue
            where = item.storage_index
            assert where.index is not None
            values = self._saved[where.fqn].chunks[where.index].read()
            spans = zip(item.storage_offsets, item.lengths, strict=True)
            needed = tuple(slice(start, start + length) for start, length in spans)
            target = planner.resolve_tensor(item)
            target.copy_(values[needed])
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def _metadata_of(tensor: SavedTensor) -> dcp.TensorStorageMetadata:
    chunks = [
        dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        for chunk in tensor.chunks
    ]
    properties = TensorProperties(dtype=tensor.dtype)
    return dcp.TensorStorageMetadata(properties, torch.Size(tensor.shape), chunks)


def _open_rank_files(checkpoint: Path, contents: Mapping[str, Any]) -> SavedTensors:
    """List the tensors of a checkpoint of release 0.1.0, which has each rank's rows in `<rank>.pt`.

    Each file maps a weight's name to that weight and its optimizer state.
    """
    paths = [shards_folder(checkpoint) / f"{rank}.pt" for rank in range(contents["weight_shards"])]
    shards = [_map_rank_file(checkpoint, path, contents.get("save_id")) for path in paths]
    # Most such files have no label, but the optimizer counts its steps in each.
    for path, shard in zip(paths, shards, strict=True):
        if _step_counts(shard) != _step_counts(shards[0]):
            raise DamagedCheckpointError(checkpoint, path, f"or {paths[0].name} is {_FOREIGN}")
    is_file_intact = cache(is_intact)

    def read(path: Path, values: Tensor) -> Tensor:
        if not is_file_intact(path):
            raise DamagedCheckpointError(checkpoint, path, "has changed")
        return values

    saved: SavedTensors = {}
    for name, tensors in shards[0].items():
        for key, first in tensors.items():
            parts = [shard[name][key] for shard in shards]
            reads = [partial(read, path, part) for path, part in zip(paths, parts, strict=True)]
            if first.ndim == 0:
                tensor = SavedTensor((), first.dtype, [Chunk((), (), reads[0])])
            else:
                tensor = _stacked_rows(parts, reads)
            saved[MODEL + name if key == "weight" else f"{OPTIMIZER}{name}.{key}"] = tensor
    return saved


def _map_rank_file(
    checkpoint: Path, path: Path, save_id: str | None
) -> dict[str, dict[str, Tensor]]:
    """Map a rank's file into memory. If the save has an id, the file carries it in a label."""
    try:
        stored = load_torch_file(path, mmap=True)
        label = stored.get("label", {"save_id": None, "rank": int(path.stem)})
        belongs = label["save_id"] == save_id and label["rank"] == int(path.stem)
    except Exception:  # a damaged pickle can raise anything
        raise DamagedCheckpointError(checkpoint, path, "is missing or unreadable") from None
    if not belongs:
        raise DamagedCheckpointError(checkpoint, path, f"is {_FOREIGN}")
    shard: dict[str, dict[str, Tensor]] = stored.get("tensors", stored)
    return shard


def _step_counts(shard: Mapping[str, Mapping[str, Tensor]]) -> dict[str, float]:
    return {name: float(tensors.get("step", 0)) for name, tensors in shard.items()}


def _stacked_rows(parts: list[Tensor], reads: list[partial[Tensor]]) -> SavedTensor:
    *first_rows, row_count = itertools.accumulate(map(len, parts), initial=0)
    other_offsets = (0,) * (parts[0].ndim - 1)
    chunks = [
        Chunk((first_row, *other_offsets), tuple(part.shape), read)
        for first_row, part, read in zip(first_rows, parts, reads, strict=True)
    ]
    return SavedTensor((row_count, *parts[0].shape[1:]), parts[0].dtype, chunks)
