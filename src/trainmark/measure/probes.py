"""Short measurements of the hardware alone."""

import statistics
import time
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist

from trainmark.errors import RunError
from trainmark.hardware.device import COMPUTE_TYPES, autocast, synchronize
from trainmark.launch.ranks import Ranks
from trainmark.plan.frozen import Precision

_MATRIX_SIDE = {"cuda": 8192, "cpu": 1536}
_MESSAGE_FLOATS = {"cuda": 64 << 20, "cpu": 2 << 20}
_COPIED_FLOATS = {"cuda": 256 << 20, "cpu": 32 << 20}
_SEEDED_SIDE = {"cuda": 4096, "cpu": 256}
_REPEATS, _SEEDED_STEPS = 7, 20


def median_seconds(
    work: Callable[[], object], device: torch.device, repeats: int = _REPEATS
) -> float:
    """The first call is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        synchronize(device)
        started = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def matmul_flops(device: torch.device, precision: Precision) -> float:
    side = _MATRIX_SIDE[device.type]
    left, right, product = torch.randn(3, side, side, device=device).to(COMPUTE_TYPES[precision])
    return 2 * side**3 / median_seconds(lambda: torch.mm(left, right, out=product), device)


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second, by a copy within the device's memory."""
    source = torch.ones(_COPIED_FLOATS[device.type], device=device)
    copy = torch.empty_like(source)
    return 2 * source.nbytes / median_seconds(lambda: copy.copy_(source), device)


def multiplies_correctly(device: torch.device) -> bool:
    """Small whole numbers are exact in every format, so any difference is a fault."""
    numbers = torch.randint(-3, 4, (256, 256), generator=torch.Generator().manual_seed(0))
    on_device = numbers.float().to(device)
    return torch.equal((on_device @ on_device).cpu().long(), numbers @ numbers)


def seeded_outcome(device: torch.device, precision: Precision) -> str:
    """The last loss and a checksum of the weights, after steps that should repeat to the bit."""
    side, random = _SEEDED_SIDE[device.type], torch.Generator().manual_seed(0)
    # Unlike normal draws, whole numbers are the same on every processor.
    values = torch.randint(-128, 128, (4, side, side), generator=random, dtype=torch.int8)
    inputs, wanted, *layers = values.to(device) / 128
    weights = [(layer / side**0.5).requires_grad_() for layer in layers]
    optimizer = torch.optim.SGD(weights, lr=1)
    for step in range(_SEEDED_STEPS):
        with autocast(device, precision if step % 2 else "fp32"):
            outputs = (inputs @ weights[0]).relu() @ weights[1]
        loss = (outputs.float() - wanted).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    checksum = zlib.crc32(torch.cat(weights).detach().cpu().numpy().tobytes())
    return f"loss {loss.item():.7g}, weights {checksum:08x}"


def all_reduce_bandwidth(ranks: Ranks, size: int | None = None, repeats: int = _REPEATS) -> float:
    """Bus bandwidth in bytes a second, as nccl-tests defines it, for a message of `size` bytes."""
    world, floats = ranks.world_size, size // 4 if size else _MESSAGE_FLOATS[ranks.device.type]
    message = torch.ones(floats, device=ranks.device)
    dist.all_reduce(message)
    if not (message == world).all():
        raise RunError(f"All-reduce gave rank {ranks.rank} wrong sums. Check its network adapter.")
    message.zero_()
    seconds = median_seconds(lambda: dist.all_reduce(message), ranks.device, repeats)
    return message.nbytes * 2 * (world - 1) / world / seconds


def best_link_bandwidth(ranks: Ranks, per_node: int) -> float:
    """Bytes a second between this node and the faster of its two neighbours in a ring.

    A slow link spoils one of each neighbour's two figures, but both of its own node's.
    """
    message = torch.zeros(_MESSAGE_FLOATS[ranks.device.type], device=ranks.device)
    firsts, best = range(0, ranks.world_size, per_node), 0.0
    even, odd = (zip(firsts[start::2], firsts[start + 1 :: 2], strict=False) for start in (0, 1))
    for low, high in (*even, *odd, (firsts[0], firsts[-1])):
        if ranks.rank in (low, high):

            def there_and_back(low: int = low, high: int = high) -> None:
                for sender, receiver in ((low, high), (high, low)):
                    if ranks.rank == sender:
                        dist.send(message, receiver)
                    else:
                        dist.recv(message, sender)

            best = max(best, 2 * message.nbytes / median_seconds(there_and_back, ranks.device))
    return best
