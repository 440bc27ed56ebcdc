"""Brings packed batches to the device through a DALI graph."""

from collections.abc import Generator, Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch

from trainmark.data.dali import run_graph
from trainmark.data.text.packing import Batch, HostBatch, place


def graph(on_gpu: bool, values: Any) -> list[Any]:
    from nvidia.dali import fn, types

    return [fn.cast(values.gpu() if on_gpu else values, dtype=types.INT64)]


def deliver(
    batches: Iterable[HostBatch], loader: str, device: torch.device
) -> Generator[Batch, None, None]:
    """Yield the batches on the device. DALI copies them ahead of the step, on its own stream.

    It has no HDF5 reader, and its TFRecord reader returns garbage for a list that is too short, so
    both loaders read in Python.
    """
    if loader != "dali":
        yield from (place(batch, device) for batch in batches)
        return

    device_graph = partial(graph, device.type == "cuda")
    outputs = run_graph(device_graph, batches, lambda batch: [batch.values[None]], 1, 1, device, 1)
    with closing(outputs):
        for batch, (values,) in outputs:
            yield batch.on_device(values[0])
