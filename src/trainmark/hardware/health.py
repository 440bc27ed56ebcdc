"""Reads a GPU's health from NVML, and the fabric's ports from sysfs. `None` is "cannot be read"."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from trainmark.records.acceptance import Port

Value = TypeVar("Value")
_ADAPTERS = Path("/sys/class/infiniband")
_LINK_COUNTERS = ("symbol_error", "link_error_recovery", "link_downed", "port_rcv_errors")


def _or_none(read: Callable[..., Value], *arguments: object) -> Value | None:
    try:
        return read(*arguments)
    except pynvml.NVMLError:
        return None


class GpuHealth:
    def __init__(self, uuid: str) -> None:
        _or_none(pynvml.nvmlInit)
        self._gpu = _or_none(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    def _read(self, call: Callable[..., Any], *arguments: object) -> Any:
        return None if self._gpu is None else _or_none(call, self._gpu, *arguments)

    def ecc_errors(self, kind: int = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED) -> int | None:
        count: int | None = self._read(
            pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC
        )
        return count

    def readings(self) -> dict[str, Any]:
        """Fields of a `Device`."""
        limit_mw = self._read(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        throttling = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return {
            "serial": self._read(pynvml.nvmlDeviceGetSerial),
            "firmware": self._read(pynvml.nvmlDeviceGetVbiosVersion),
            "ecc_corrected": self.ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
            "ecc_uncorrected": self.ecc_errors(),
            **self._bad_memory(),
            "pcie_width": self._read(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            "pcie_widest": self._read(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
            "pcie_generation": self._read(pynvml.nvmlDeviceGetMaxPcieLinkGeneration),
            "nvlinks_up": self._nvlinks_up(),
            "power_limit_w": limit_mw and limit_mw / 1000,
            "shows_throttling": throttling is not None,
        }

    def _bad_memory(self) -> dict[str, Any]:
        """Ampere and later remap rows; earlier GPUs retire pages."""
        if rows := self._read(pynvml.nvmlDeviceGetRemappedRows):
            correctable, uncorrectable, is_pending, has_failed = rows
            return {
                "remapped_rows": correctable + uncorrectable,
                "awaits_remapping": bool(is_pending),
                "remapping_failed": bool(has_failed),
            }
        is_pending = self._read(pynvml.nvmlDeviceGetRetiredPagesPendingStatus)
        return {"awaits_remapping": None if is_pending is None else bool(is_pending)}

    def _nvlinks_up(self) -> int | None:
        links = range(pynvml.NVML_NVLINK_MAX_LINKS)
        states = [self._read(pynvml.nvmlDeviceGetNvLinkState, link) for link in links]
        if all(state is None for state in states):
            return None
        return states.count(pynvml.NVML_FEATURE_ENABLED)


def read_ports() -> list[Port]:
    """As the kernel's sysfs-class-infiniband describes them."""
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
