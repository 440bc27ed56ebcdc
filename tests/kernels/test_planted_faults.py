"""Faults are planted in copies of the kernels, and the run's own check must find each."""

import importlib.util
import os
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from trainmark.benchmarks.bert.architectures import Architecture
from trainmark.benchmarks.bert.attention import attention
from trainmark.benchmarks.bert.layer import Style, encoder_layer
from trainmark.benchmarks.bert.weights import build_stock
from trainmark.benchmarks.maskrcnn import operators
from trainmark.benchmarks.resnet50.model import bottleneck
from trainmark.data.text.packing import pack, place
from trainmark.kernels.operator import KernelContext
from trainmark.kernels.self_check import error_of
from trainmark.source import path_of

CPU = torch.device("cpu")
pytestmark = [
    pytest.mark.skipif(os.environ["TRITON_INTERPRET"] != "1", reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
#: Each after those that it imports.
KERNEL_MODULES = [
    "kernels.fused.matmul",
    "benchmarks.resnet50.tuned.batch_norm",
    "benchmarks.resnet50.tuned.pooled_norm",
    "benchmarks.resnet50.tuned.projected_norm",
    "benchmarks.resnet50.tuned.blocks",
    "benchmarks.bert.tuned.dropout",
    "benchmarks.bert.tuned.attention",
    "benchmarks.bert.tuned.layer_norm",
    "benchmarks.bert.tuned.encoder_layer",
    "benchmarks.maskrcnn.tuned.convolution",
]
# Taller tiles only make the interpreter faster.
TALL_TILES = [
    ("matmul", "Tile(64, 128, 64,", "Tile(4096, 128, 64,"),
    ("matmul", "_CROSS = Tile(128, 128, 64", "_CROSS = Tile(128, 128, 4096"),
    ("batch_norm", "Tile(64, 64)", "Tile(4096, 64)"),
]
NAN = 'float("nan")'


def new_bottleneck():
    """Return a call of a newly built block, on the last stage's pixels at a batch of 400."""
    block = Bottleneck(32, 8).to(memory_format=torch.channels_last)
    for module in block.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_in", nonlinearity="relu")
    maps = torch.randn(400, 32, 7, 7).relu().half().contiguous(memory_format=torch.channels_last)
    return bottleneck, block, maps.requires_grad_()


def two_sequences():
    tokens = [np.zeros(length) for length in (70, 19)]
    return place(pack(tokens, tokens, "cpu", {}), CPU)


def new_layer():
    layer = build_stock("BertModel", Architecture(1, 128, 2, 256, 10), 0.1, "gelu").encoder.layer[0]
    hidden = torch.randn(89, 128, requires_grad=True)
    return encoder_layer, layer.train(), hidden, two_sequences(), None, Style("gelu", False)


def new_attention():
    """Return a call with scores as small as those of an untrained BERT-large."""
    projected = (0.64 * torch.randn(89, 3, 2, 64)).half()
    return attention, projected.requires_grad_(), two_sequences(), 0.1


def new_convolution():
    """Return a call with a frozen batch norm that has no trained weights."""
    maps, weight = torch.randn(2, 16, 6, 6).half(), torch.randn(8, 16, 3, 3, requires_grad=True)
    bias, scale = torch.zeros(8), torch.ones(8, 1, 1, 1)
    return operators._CONVOLVE, maps.requires_grad_(), weight, bias, None, scale, 1, True


FAULTS = {
    "batch norm goes backward without its mean and variance": (
        new_bottleneck,
        ("batch_norm", "scale * (gradient - offset - (value - mean) * slope)", "scale * gradient"),
        ("projected_norm", "folded, plus_matmul=(values, pull), bias=offset)", "folded)"),
    ),
    "the last batch norm ignores its weight and bias": (
        new_bottleneck,
        ("projected_norm", "weight * tl.load(norm_weight + channel) * inverse", "weight * inverse"),
        ("projected_norm", "tl.load(norm_bias + channel) - ", "-"),
        ("projected_norm", "tl.load(norm_weight + channel) * inverse", "inverse"),
    ),
    "the backward pass has no ReLU": (
        new_bottleneck,
        ("batch_norm", "tl.where(value * scale + shift > 0, gradient, 0)", "gradient"),
    ),
    "hidden dropout gives NaN": (
        new_layer,
        ("layer_norm", "value * kept_scale, 0)", f"value * kept_scale, {NAN})"),
    ),
    "attention's dropout gives NaN": (
        new_attention,
        ("attention", "tl.where(kept, weights, 0)", f"tl.where(kept, weights, {NAN})"),
    ),
    "hidden dropout is not scaled": (
        new_layer,
        ("layer_norm", "value * kept_scale, 0)", "value, 0)"),
    ),
    "attention goes backward with another mask": (
        new_attention,
        ("attention", "head, queries, first_key", "head + 1, queries, first_key"),
    ),
    "attention drops nothing": (new_attention, ("dropout", ">= threshold", ">= 0")),
    "a convolution ignores its frozen batch norm's shift": (
        new_convolution,
        ("convolution", " + tl.load(bias + column, column < columns)", ""),
    ),
}


@pytest.fixture
def error_with(tmp_path, monkeypatch):
    def check(make_call, *edits):
        for module in KERNEL_MODULES:
            name = module.rpartition(".")[2]
            text = path_of(module.replace(".", "/") + ".py").read_text()
            for _, old, new in (edit for edit in [*TALL_TILES, *edits] if edit[0] == name):
                assert old in text
                text = text.replace(old, new)
            (tmp_path / f"{name}.py").write_text(text)
            load(f"trainmark.{module}", tmp_path / f"{name}.py")
        torch.manual_seed(0)
        operator, *arguments = make_call()
        with torch.autocast("cpu", torch.float16):
            # A copy of the operator has not yet looked its fused implementation up.
            return error_of(
                replace(operator), KernelContext(CPU, "fp16", torch.float16), tuple(arguments)
            )

    def load(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[name])

    return check


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_finds_a_planted_fault(error_with, fault):
    assert error_with(*FAULTS[fault]) > 2


@pytest.mark.parametrize("make_call", [new_bottleneck, new_layer, new_attention, new_convolution])
def test_the_same_kernels_pass_without_one(error_with, make_call):
    assert error_with(make_call) < 1
