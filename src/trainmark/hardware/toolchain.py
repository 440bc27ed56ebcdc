"""Checks whether this machine can build and run Triton kernels."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

FIX = "Install gcc and Python's headers (python3-dev), or use the container."


def missing() -> str:
    """Return what is missing to build kernels, or "" if nothing is.

    Triton builds a small C module on first use, as does `torch.compile`.
    """
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "there is no C compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h is missing"
    return ""


def runs_triton(device: torch.device) -> bool:
    """Return whether the device is an NVIDIA GPU from Ampere on, as the fused kernels need."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)
