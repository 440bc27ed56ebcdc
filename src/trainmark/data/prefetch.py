"""Reads batches ahead, in worker processes, in order."""

import gc
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, get_worker_info

from trainmark.data.waiting import waiting_for_data
from trainmark.errors import InputError, RunError
from trainmark.processes import KILLED_HINT, holding_stop_signals, serve_only

Key = TypeVar("Key")
Item = TypeVar("Item")
_END: Any = object()
_STOP_WITHIN_S = 2


class _Reads(Dataset[Any], Generic[Key, Item]):
    """A data set that returns its errors, which DataLoader would wrap in a traceback if raised."""

    def __init__(self, read: Callable[[Key], Item]) -> None:
        self._read = read

    def __getitem__(self, key: Key) -> Item | InputError | RunError:
        try:
            item = self._read(key)
        except InputError as error:
            return error
        try:
            # Left to the queue's own thread, a failure would lose the item and hang the run.
            for part in tree_leaves(item) if get_worker_info() else ():
                if isinstance(part, torch.Tensor):
                    part.share_memory_()
        except RuntimeError:
            return RunError(
                "The loader ran out of shared memory. Enlarge /dev/shm (docker run --ipc=host), "
                "or lower --workers."
            )
        return item


def prefetch(
    read: Callable[[Key], Item], keys: Iterable[Key], workers: int, pin_memory: bool = False
) -> Generator[Item, None, None]:
    """Yield `read(key)` for each key. Tensors in the result travel through shared memory."""
    others = set(multiprocessing.active_children())
    items = _start(read, keys, workers, pin_memory)
    processes = set(multiprocessing.active_children()) - others
    try:
        while True:
            try:
                with waiting_for_data():
                    item = next(items, _END)
            except (RuntimeError, OSError, EOFError) as error:
                raise _death_among(processes) or error from None
            if item is _END:
                return
            if isinstance(item, InputError | RunError):
                raise item
            yield item
    finally:
        # A worker that is stuck on its storage would never leave by itself.
        kill_timer = threading.Timer(_STOP_WITHIN_S, _kill, [processes])
        kill_timer.start()
        if processes:
            items._shutdown_workers()  # type: ignore[attr-defined]
        kill_timer.cancel()


def _start(
    read: Callable[[Key], Any], keys: Iterable[Key], workers: int, pin_memory: bool
) -> Iterator[Any]:
    on_child = signal.getsignal(signal.SIGCHLD)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Reads(read),
            batch_size=None,
            sampler=keys,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=partial(_set_up_worker, os.getpid()),
            multiprocessing_context="fork" if workers else None,
            # Its own generator, or starting a loader would shift the model's dropout.
            generator=torch.Generator(),
        )
        # torch makes SIGTERM fatal to a new worker before its set-up can have it ignored.
        with holding_stop_signals():
            items = iter(loader)
    # torch's handler would report a dead worker from wherever the run is, such as mid-update.
    if threading.current_thread() is threading.main_thread() and on_child is not None:
        signal.signal(signal.SIGCHLD, on_child)
    return items


def _death_among(processes: set[BaseProcess]) -> RunError | None:
    for process in processes:
        process.join(0.1)
        if code := process.exitcode:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else "crashed"
            return RunError(f"A loader process {how}. {KILLED_HINT}, and lower --workers.")
    return None


def _kill(processes: set[BaseProcess]) -> None:
    for process in processes:
        process.kill()


def to_device(values: torch.Tensor | NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy values to the device through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _unchanged(item: Any) -> Any:
    return item


def _set_up_worker(parent: int, worker: int) -> None:
    serve_only(parent)
    gc.freeze()  # inherited objects may own threads that this process does not have
