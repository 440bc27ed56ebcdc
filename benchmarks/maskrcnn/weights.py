"""Reads a backbone (the reference's pickle, torchvision's, timm's) or a whole trained model."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from trainmark.data.array_pickles import unpickle_arrays
from trainmark.data.weights.reading import Tensors, locate_weights, read_weights
from trainmark.errors import InputError

_CAFFE_NAMES = (
    (r"^conv1_w$", "conv1.weight"),
    (r"^res_conv1_bn_", "bn1_"),
    (r"^res(\d)_(\d+)_", lambda match: f"layer{int(match[1]) - 1}.{match[2]}."),
    (r"branch2([abc])_w$", lambda match: f"conv{'abc'.index(match[1]) + 1}.weight"),
    (r"branch2([abc])_bn_", lambda match: f"bn{'abc'.index(match[1]) + 1}_"),
    (r"branch1_w$", "downsample.0.weight"),
    (r"branch1_bn_", "downsample.1_"),
    (r"(bn\d|downsample\.1)_s$", r"\1.weight"),
    (r"(bn\d|downsample\.1)_b$", r"\1.bias"),
)
# The classifier, the solver's state, and convolution biases that the reference does not load.
_UNUSED_BLOBS = re.compile(r"^(fc1000|pred)_|_momentum$|(conv1|branch\d[abc]?)_b$")


@dataclass(frozen=True)
class Pretrained:
    """The weights that a run starts from, and what kind they are."""

    tensors: Tensors
    is_caffe: bool
    is_backbone_only: bool
    #: The COCO category of each label, if the weights say.
    category_ids: tuple[int | str, ...] = ()


def read_pretrained(source: str | Path) -> Pretrained:
    """Read a backbone or a whole model, from a file, a folder or a name on the hub."""
    path = locate_weights(source)
    if path.suffix == ".pkl":
        return Pretrained(read_caffe_backbone(path), is_caffe=True, is_backbone_only=True)
    tensors, metadata = read_weights(path)
    if "backbone.is_caffe" in tensors:
        categories = tuple(json.loads(metadata.get("category_ids", "[]")))
        is_caffe = bool(tensors["backbone.is_caffe"])
        return Pretrained(tensors, is_caffe, is_backbone_only=False, category_ids=categories)
    unused = re.compile(r"^fc\.|num_batches_tracked$")
    backbone = {name: tensor for name, tensor in tensors.items() if not unused.search(name)}
    return Pretrained(backbone, is_caffe=False, is_backbone_only=True)


def read_caffe_backbone(path: Path) -> Tensors:
    """Read Detectron's pickle without executing code, and give it torchvision's names."""
    try:
        with path.open("rb") as file:
            blobs = unpickle_arrays(file, fix="use the reference's R-50.pkl")
        blobs = blobs.get("blobs", blobs)
        arrays = {name: blobs[name].array for name in blobs if not _UNUSED_BLOBS.search(name)}
        if any(array.dtype.kind != "f" for array in arrays.values()):
            raise TypeError("an array is not of floats")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path} as Detectron weights: {error!r}. Download it again."
        ) from None
    tensors = {}
    for name, array in arrays.items():
        for pattern, replacement in _CAFFE_NAMES:
            name = re.sub(pattern, replacement, name)
        tensors[name] = torch.from_numpy(array.astype(np.float32))
        # The statistics are already folded into each scale and shift.
        if name.endswith(".bias"):
            tensors[name.replace("bias", "running_mean")] = torch.zeros(array.shape)
            tensors[name.replace("bias", "running_var")] = torch.ones(array.shape)
    return tensors
