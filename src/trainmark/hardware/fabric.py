"""Which fast network a node has, and which one the ranks really use."""

import ctypes
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch.distributed as dist

_FORWARD_EVERY_S = 0.25
_VERBOSE = ("INFO", "TRACE")
_READ_BYTES = 4 << 20


class NcclLog:
    """NCCL opens its log once in a process, so `nccl_log()` gives the one instance."""

    def __init__(self) -> None:
        self._level = os.environ.get("NCCL_DEBUG", "").upper()
        own_file = os.environ.get("NCCL_DEBUG_FILE")
        self._is_redirected = not own_file or self._level not in (*_VERBOSE, "WARN")
        self._lock, self._forwarded = threading.Lock(), 0
        if own_file and not self._is_redirected:
            host = socket.gethostname().partition(".")[0]
            self._path = Path(own_file.replace("%h", host).replace("%p", str(os.getpid())))
        else:
            # In memory, so that nothing is left behind however the process ends.
            self._path = Path(f"/proc/self/fd/{os.memfd_create('nccl-log')}")
            threading.Thread(target=self._keep_forwarding, name="nccl-log", daemon=True).start()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """NCCL must start inside this."""
        wanted = {}
        if self._is_redirected:
            wanted["NCCL_DEBUG_FILE"] = str(self._path)
        if self._level not in _VERBOSE:
            wanted["NCCL_DEBUG"] = "INFO"
        before = {name: os.environ.get(name) for name in wanted}
        os.environ.update(wanted)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
            self.forward()

    def text(self) -> str:
        with suppress(OSError), self._path.open("rb") as file:
            return file.read(_READ_BYTES).decode(errors="replace")
        return ""

    def forward(self) -> None:
        """Pass on what the user's own NCCL_DEBUG would have shown, and every warning."""
        if not self._is_redirected:
            return
        with self._lock, self._path.open("rb") as file:
            file.seek(self._forwarded)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._forwarded += len(line)
                if self._level in _VERBOSE or b" NCCL WARN " in line:
                    print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _keep_forwarding(self) -> None:
        while True:
            time.sleep(_FORWARD_EVERY_S)
            with suppress(OSError, ValueError):
                self.forward()


@cache
def nccl_log() -> NcclLog:
    return NcclLog()


def network_in(log: str) -> str | None:
    """`InfiniBand`, `RoCE`, `TCP`, or a plug-in's own name."""
    if not (chosen := re.search(r"NCCL INFO Using network (.+)", log)):
        return None
    name = chosen[1].strip()
    if name == "Socket":
        return "TCP"
    if name == "IB" or name.startswith("IBext"):
        links = set(re.findall(r"\[\d+\]\S+:\d+/(IB|RoCE)", log))
        return "RoCE" if links == {"RoCE"} else "InfiniBand"
    return name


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
