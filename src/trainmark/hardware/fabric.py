"""Which fast network a node has, and which one the ranks really use."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from trainmark.hardware.nccl_log import nccl_log, network_in

_ADAPTERS = Path("/sys/class/infiniband")
_DEVICES = Path("/dev/infiniband")


def active_ports() -> list[str]:
    """InfiniBand and RoCE ports, as the kernel's sysfs-class-infiniband describes them."""
    found = []
    for port in sorted(_ADAPTERS.glob("*/ports/*")):
        with suppress(OSError):
            if (port / "state").read_text().split()[-1:] == ["ACTIVE"]:
                kind = (port / "link_layer").read_text().strip().replace("Ethernet", "RoCE")
                found.append(f"{port.parents[1].name}:{port.name} ({kind})")
    return found


def why_unused() -> str:
    """The likely reason why NCCL takes TCP on a node with an active port, and its fix."""
    for name, value in (("NCCL_IB_DISABLE", "1"), ("NCCL_NET", "Socket")):
        if os.environ.get(name, "").lower() == value.lower():
            return f"{name} is {value}: unset it."
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "libibverbs is missing: install libibverbs1 and ibverbs-providers."
    if not any(os.access(device, os.W_OK) for device in _DEVICES.glob("uverbs*")):
        return f"The job cannot open {_DEVICES}/uverbs*: give it, or its container, those devices."
    return "Check NCCL_IB_HCA and /etc/nccl.conf, and run with NCCL_DEBUG=INFO."


def network_in_use() -> str | None:
    """Between nodes. None if NCCL's log does not say."""
    return network_in(nccl_log().text()) if dist.get_backend() == "nccl" else "TCP"
