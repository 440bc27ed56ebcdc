"""The vendors' peak rates of dense matrix products. docs/measuring.md gives the sources."""

import re

from trainmark.plan.frozen import Precision

# In TFLOP/s, by a pattern for the driver's name. The first that matches counts.
_PEAKS: dict[str, dict[Precision, float]] = {
    r"MIG|Laptop|H100 NVL|H200 NVL|4090 D": {},
    r"P100-PCIE": {"fp16": 18.7},
    r"P100-SXM2": {"fp16": 21.2},
    r"V100-PCIE": {"fp32": 14, "fp16": 112},
    r"V100-SXM\d": {"fp32": 15.7, "fp16": 125},
    r"A100": {"fp32": 19.5, "tf32": 156, "fp16": 312, "bf16": 312},
    r"H100 PCIe": {"fp32": 51.2, "tf32": 378, "fp16": 756, "bf16": 756, "fp8": 1513},
    r"H100 80GB HBM3|H200": {"fp32": 66.9, "tf32": 494.7, "fp16": 989, "bf16": 989, "fp8": 1979},
    r"B200": {"fp16": 2250, "bf16": 2250, "fp8": 4500},
    r"L40S": {"fp16": 362, "bf16": 362, "fp8": 733},
    r"RTX 4090": {"fp16": 165.2, "bf16": 165.2, "fp8": 330.3},
    r"MI300X": {"fp16": 1307.4, "bf16": 1307.4},
}


def peak_flops(device_name: str, precision: Precision) -> float | None:
    for pattern, rates in _PEAKS.items():
        if re.search(rf"\b({pattern})\b", device_name):
            return rates[precision] * 1e12 if precision in rates else None
    return None
