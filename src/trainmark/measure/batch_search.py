"""Finds the largest batch that fits."""

from collections.abc import Callable

import torch

from trainmark.errors import RunError
from trainmark.hardware.device import autocast
from trainmark.launch.ranks import Ranks
from trainmark.measure.meter import Meter, proc_bytes
from trainmark.plan.plan import Plan

_LARGEST = 4096
# For the loader's buffers, and for batches longer than the ones tried.
_HEADROOM = {"cuda": 0.9, "cpu": 0.4}


def largest_batch(meter: Meter, plan: Plan, ranks: Ranks) -> int:
    if ranks.device.type == "cuda":
        size = largest_fitting(lambda size: all(ranks.gather(meter.trainer.fits(size))))
    else:
        # Linux kills a process that tries too much, so the limit is calculated.
        free_bytes = proc_bytes("/proc/meminfo", "MemAvailable") // plan.devices
        size = min(ranks.gather(free_bytes // _bytes_per_sample(meter)))
    if not size:
        raise RunError("Not even one sample fits. Stop whatever else uses the device.")
    size = min(_LARGEST, int(size * _HEADROOM[ranks.device.type]))
    return size - size % 8 if size >= 16 else max(1, size)


def largest_fitting(fits: Callable[[int], bool]) -> int:
    """Doubles, then bisects to within a thirtieth."""
    good, bad = 0, 2
    while bad <= 2 * _LARGEST and fits(bad):
        good, bad = bad, 2 * bad
    while bad <= 2 * _LARGEST and bad - good > max(1, good // 30):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good


def _bytes_per_sample(meter: Meter) -> int:
    """What the forward pass keeps for the backward pass."""
    workload, model, kept = meter.workload, meter.trainer.model, {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    saving = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with saving, autocast(workload.device, workload.plan.precision):
        workload.loss(model, workload.synthetic_batch(4, 0))
    for parameter in model.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    return max(1, sum(kept.values()) // 4)
