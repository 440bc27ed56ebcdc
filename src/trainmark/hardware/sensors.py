"""Reads one GPU's sensors. A field that it lacks is `None`, never an error."""

from collections.abc import Callable
from typing import Any

import pynvml

Reading = dict[str, Any]
Sensor = Callable[[], Reading]
# NVML's bit for each reason that costs speed. Idling and clocks set by hand do not count.
_THROTTLE_REASONS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}


def _or_none(read: Callable[[], Any], scale: float = 1) -> float | None:
    try:
        return float(read()) * scale
    except Exception:
        return None


def nvml_sensor(uuid: str) -> Sensor | None:
    """By UUID, because CUDA_VISIBLE_DEVICES renumbers GPUs and NVML ignores it."""
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return None

    def read() -> Reading:
        mask = _or_none(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))
        return {
            "utilization": _or_none(lambda: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu),
            "memory_gb": _or_none(lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used, 2**-30),
            "power_w": _or_none(lambda: pynvml.nvmlDeviceGetPowerUsage(gpu), 1e-3),
            "energy_j": _or_none(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu), 1e-3),
            "temperature_c": _or_none(
                lambda: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU)
            ),
            "fan_percent": _or_none(lambda: pynvml.nvmlDeviceGetFanSpeed(gpu)),
            "clock_mhz": _or_none(lambda: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM)),
            "memory_clock_mhz": _or_none(
                lambda: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM)
            ),
            "throttled_by": [
                name for bit, name in _THROTTLE_REASONS.items() if int(mask or 0) & bit
            ],
        }

    return read


def amdsmi_sensor(index: int) -> Sensor:
    """torch wraps amdsmi on ROCm, and maps HIP_VISIBLE_DEVICES. There its power is in watts."""
    from torch import cuda

    return lambda: {
        "utilization": _or_none(lambda: cuda.utilization(index)),
        "memory_gb": _or_none(lambda: cuda.device_memory_used(index), 2**-30),
        "power_w": _or_none(lambda: cuda.power_draw(index) or None),
        "temperature_c": _or_none(lambda: cuda.temperature(index)),
        "clock_mhz": _or_none(lambda: cuda.clock_rate(index)),
    }
