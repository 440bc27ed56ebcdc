"""Saves a sharded model through `torch.distributed.checkpoint` (DCP), and loads it in any layout.

Importing DCP takes a second, so import this module only where it is needed.
"""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future
from torch.optim import Optimizer

from trainmark.data.weights.checkpoint_shards import (
    MODEL,
    OPTIMIZER,
    DamagedCheckpointError,
    IndexEntry,
    SavedTensors,
    as_saved,
    check_fits,
    load_into,
    open_shards,
    with_prefix,
)
from trainmark.errors import RunError
from trainmark.files import replacing
from trainmark.launch.ranks import Ranks
from trainmark.records.run_folder import CHUNK_INDEX, shards_folder
from trainmark.train.checkpoints.files import write_failure
from trainmark.train.tensor_shards import is_sharded, shard_group

#: DCP keeps a file's tensors in host memory until the file is written, so files are kept small.
_FILE_BYTES = 1 << 30
#: A save is on the clock, and a core hashes only about 1 GB/s. So these hash while DCP writes.
_HASHING_THREADS = 4
_HASHED_BYTES = 4 << 20


def save_shards(
    checkpoint: Path, model: nn.Module, optimizer: Optimizer, ranks: Ranks, shard_count: int
) -> str | RunError:
    """Write the folder of shards. All ranks call this, and those of the first replica write.

    Each rank gets the SHA-256 of the index for the main file, or else the first failure.
    """
    writer = _Writer(shards_folder(checkpoint))
    if ranks.rank < shard_count:
        weights = model.state_dict(keep_vars=True)
        tensors = with_prefix(MODEL, weights)
        for name, weight in weights.items():
            tensors |= with_prefix(f"{OPTIMIZER}{name}.", optimizer.state.get(weight, {}))
        detached = {name: tensor.detach() for name, tensor in tensors.items()}
        group = shard_group(next(filter(is_sharded, weights.values())))
        # DCP gathers its plans, for which NCCL needs room, as in `gather_on_main`.
        torch.cuda.empty_cache()
        dcp.save(detached, storage_writer=writer, process_group=group)
    written = ranks.gather_on_main((writer.entries, writer.failure))
    return ranks.from_main(lambda: _write_index(shards_folder(checkpoint) / CHUNK_INDEX, written))


def load_in_any_layout(
    checkpoint: Path, contents: Mapping[str, Any], model: nn.Module, optimizer: Optimizer
) -> str | None:
    """Fill this rank's weights and optimizer state, however the checkpoint was sharded.

    If a part that this rank needs is damaged, it returns the cause and leaves them half-filled.
    """
    weights = model.state_dict(keep_vars=True)
    try:
        if contents.get("weight_shards"):
            saved = open_shards(checkpoint, contents)
        else:
            saved = _unsharded_tensors(contents, weights, optimizer)
        check_fits(weights, saved, checkpoint)
        optimizer_state = _allocate_optimizer_state(optimizer, weights, saved)
        load_into(with_prefix(MODEL, weights) | optimizer_state, saved)
    except DamagedCheckpointError as error:
        return error.cause
    return None


def _unsharded_tensors(
    contents: Mapping[str, Any], weights: Mapping[str, Tensor], optimizer: Optimizer
) -> SavedTensors:
    """Name the tensors of a checkpoint in one file as those of a sharded one are named."""
    tensors = with_prefix(MODEL, contents["model"])
    names = {weight: name for name, weight in weights.items()}
    # An optimizer's state dict numbers the weights in the order of its groups.
    ordered = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, weight in enumerate(ordered):
        state = contents["optimizer"]["state"].get(number, {})
        tensors |= with_prefix(f"{OPTIMIZER}{names[weight]}.", state)
    return {name: as_saved(tensor) for name, tensor in tensors.items()}


def _allocate_optimizer_state(
    optimizer: Optimizer, weights: Mapping[str, Tensor], saved: SavedTensors
) -> dict[str, Tensor]:
    """Give the optimizer unfilled state, sharded like its weights, and return it by saved name."""
    allocated = {}
    for saved_name, tensor in saved.items():
        if not saved_name.startswith(OPTIMIZER):
            continue
        name, _, key = saved_name.removeprefix(OPTIMIZER).rpartition(".")
        weight = weights[name]
        if tensor.shape == weight.shape:
            state = torch.empty_like(weight, dtype=tensor.dtype)
        else:
            state = torch.empty(tensor.shape, dtype=tensor.dtype, device=weight.device)
        optimizer.state[weight][key] = allocated[saved_name] = state
    return allocated


def _write_index(
    path: Path, written: list[tuple[list[IndexEntry], RunError | None]]
) -> str | RunError:
    for _, failure in written:
        if failure:
            return failure
    index = msgspec.json.encode([entry for entries, _ in written for entry in entries])
    try:
        with replacing(path) as partial:
            partial.write_bytes(index)
    except OSError as error:
        return write_failure(path, error)
    return hashlib.sha256(index).hexdigest()


class _Writer(dcp.FileSystemWriter):
    """Writes DCP's own format, and lists each chunk that this rank wrote.

    A failure is kept and not raised: DCP would pickle it for the other ranks, and lose its cause.
    """

    def __init__(self, folder: Path) -> None:
        # Copying ahead would pin host memory, which torch never gives back.
        super().__init__(folder, per_thread_copy_ahead=0)
        self._folder = folder
        self.entries: list[IndexEntry] = []
        self.failure: RunError | None = None

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        with self._keeping_failure():
            return super().prepare_local_plan(plan)
        return plan

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        results: list[WriteResult] = []
        hashing = []
        with self._keeping_failure(), ThreadPoolExecutor(_HASHING_THREADS) as threads:
            for number, items in enumerate(_split_into_files(plan.items)):
                naming = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number}_")
                file_plan = replace(plan, items=items, storage_data=naming)
                written = super().write_data(file_plan, planner).wait()
                by_index = {item.index: item for item in items}
                for result in written:
                    hashing.append(threads.submit(self._entry, by_index[result.index], result))
                results += written
            self.entries += [entry.result() for entry in hashing]
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        with self._keeping_failure():
            super().finish(metadata, results)

    def _entry(self, item: dcp.WriteItem, result: WriteResult) -> IndexEntry:
        tensor, place = item.tensor_data, result.storage_data
        assert tensor is not None
        return IndexEntry(
            tensor=item.index.fqn,
            dtype=str(tensor.properties.dtype),
            shape=tuple(tensor.size),
            offsets=tuple(tensor.chunk.offsets),
            sizes=tuple(tensor.chunk.sizes),
            file=place.relative_path,
            start=place.offset,
            length=place.length,
            sha256=_sha256_of(self._folder / place.relative_path, place.offset, place.length),
        )

    @contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:
            self.failure = self.failure or write_failure(self._folder, error)


def _sha256_of(path: Path, start: int, length: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        file.seek(start)
        for done in range(0, length, _HASHED_BYTES):
            digest.update(file.read(min(_HASHED_BYTES, length - done)))
    return digest.hexdigest()


def _split_into_files(items: list[dcp.WriteItem]) -> Iterator[list[dcp.WriteItem]]:
    in_file: list[dcp.WriteItem] = []
    size = 0
    for item in items:
        assert item.tensor_data is not None
        in_file.append(item)
        size += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if size >= _FILE_BYTES:
            yield in_file
            in_file, size = [], 0
    if in_file:
        yield in_file
