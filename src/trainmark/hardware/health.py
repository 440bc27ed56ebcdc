"""Reads a GPU's health from NVML. A reading of `None` means that it cannot be read."""

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

Value = TypeVar("Value")


def _or_none(read: Callable[..., Value], *arguments: object) -> Value | None:
    try:
        return read(*arguments)
    except pynvml.NVMLError:
        return None


class GpuHealth:
    """Reads the error counters, links and limits of the GPU with this UUID."""

    def __init__(self, uuid: str) -> None:
        _or_none(pynvml.nvmlInit)
        self._gpu = _or_none(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")

    def _read(self, call: Callable[..., Any], *arguments: object) -> Any:
        return None if self._gpu is None else _or_none(call, self._gpu, *arguments)

    def ecc_errors(self, kind: int = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED) -> int | None:
        """Return the number of ECC errors since the driver was loaded."""
        count: int | None = self._read(
            pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC
        )
        return count

    def readings(self) -> dict[str, Any]:
        """Return all readings, by the names that an acceptance's record of a device has."""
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
        """Read the rows that Ampere and later GPUs remap, or the pages that earlier ones retire."""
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
