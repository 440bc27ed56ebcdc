"""Finds which InfiniBand or RoCE ports a node has, and which network NCCL really uses."""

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

from trainmark.records.acceptance import Port

_ADAPTERS = Path("/sys/class/infiniband")
_DEVICES = Path("/dev/infiniband")
_LINK_COUNTERS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors")
_FORWARD_EVERY_S = 0.25
_VERBOSE = ("INFO", "TRACE")
_READ_BYTES = 4 << 20


class NcclLog:
    """Captures NCCL's log, which alone tells the network that NCCL took.

    NCCL opens its log once in a process, so `nccl_log()` gives the one instance.
    """

    def __init__(self) -> None:
        self._level = os.environ.get("NCCL_DEBUG", "").upper()
        users_file = os.environ.get("NCCL_DEBUG_FILE")
        self._is_redirected = not users_file or self._level not in (*_VERBOSE, "WARN")
        self._lock, self._forwarded = threading.Lock(), 0
        if users_file and not self._is_redirected:
            host = socket.gethostname().partition(".")[0]
            self._path = Path(users_file.replace("%h", host).replace("%p", str(os.getpid())))
        else:
            # In memory, so that nothing is left behind however the process ends.
            self._path = Path(f"/proc/self/fd/{os.memfd_create('nccl-log')}")
            threading.Thread(target=self._keep_forwarding, name="nccl-log", daemon=True).start()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Make NCCL write its INFO lines to this log. NCCL must start inside this context."""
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
        """Return the start of the log."""
        with suppress(OSError), self._path.open("rb") as file:
            return file.read(_READ_BYTES).decode(errors="replace")
        return ""

    def forward(self) -> None:
        """Print every warning, and whatever else the user's NCCL_DEBUG would have shown."""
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
    """Return the network that a log names: `InfiniBand`, `RoCE`, `TCP`, or a plug-in's name."""
    if not (chosen := re.search(r"NCCL INFO Using network (.+)", log)):
        return None
    name = chosen[1].strip()
    if name == "Socket":
        return "TCP"
    if name == "IB" or name.startswith("IBext"):
        links = set(re.findall(r"\[\d+\]\S+:\d+/(IB|RoCE)", log))
        return "RoCE" if links == {"RoCE"} else "InfiniBand"
    return name


def active_ports() -> list[str]:
    """Return the name and kind of each InfiniBand or RoCE port that is up."""
    found = []
    for port in sorted(_ADAPTERS.glob("*/ports/*")):
        with suppress(OSError):
            if (port / "state").read_text().split()[-1:] == ["ACTIVE"]:
                kind = (port / "link_layer").read_text().strip().replace("Ethernet", "RoCE")
                found.append(f"{port.parents[1].name}:{port.name} ({kind})")
    return found


def why_unused() -> str:
    """Return the likely reason why NCCL takes TCP on a node with an active port, and its fix."""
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
    """Return the network that this rank uses between nodes, or `None` if the log is silent."""
    return network_in(nccl_log().text()) if dist.get_backend() == "nccl" else "TCP"


def read_ports() -> list[Port]:
    """Read the state, speed and error counters of each InfiniBand or RoCE port from sysfs."""
    ports = []
    for folder in sorted(_ADAPTERS.glob("*/ports/*")):
        adapter = folder.parents[1]
        counts = [_word(folder / "counters" / name) for name in _LINK_COUNTERS]
        known = [int(count) for count in counts if count and count.isdecimal()]
        rate = _word(folder / "rate")  # "400 Gb/sec (4X NDR)"
        ports.append(
            Port(
                name=f"{adapter.name}:{folder.name}",
                state=_word(folder / "state", -1),  # "4: ACTIVE"
                gbit_per_s=float(rate) if rate else None,
                firmware=_word(adapter / "fw_ver"),
                link_errors=sum(known) if known else None,
            )
        )
    return ports


def _word(path: Path, place: int = 0) -> str | None:
    try:
        return path.read_text().split()[place]
    except (OSError, IndexError):
        return None
