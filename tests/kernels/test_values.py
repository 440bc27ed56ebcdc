"""Each fused implementation against eager code: on a GPU, or else in Triton's interpreter.

The shapes are awkward on purpose: no count of rows is a multiple of a tile.
"""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from trainmark.benchmarks.bert.architectures import Architecture
from trainmark.benchmarks.bert.attention import attention
from trainmark.benchmarks.bert.layer import Style, encoder_layer
from trainmark.benchmarks.bert.tuned.attention import Sequences, attend, attend_backward
from trainmark.benchmarks.bert.tuned.layer_norm import add_norm, add_norm_backward
from trainmark.benchmarks.bert.weights import build_stock
from trainmark.benchmarks.maskrcnn import boxes, operators
from trainmark.benchmarks.resnet50.model import bottleneck, stem
from trainmark.data.text.packing import pack, place
from trainmark.hardware import toolchain
from trainmark.hardware.device import COMPUTE_TYPES, autocast, set_precision
from trainmark.kernels.adam import AdamSettings, lamb_step
from trainmark.kernels.dropout import Draw
from trainmark.kernels.operator import KernelContext
from trainmark.kernels.self_check import error_of

IS_INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = torch.device("cpu") if IS_INTERPRETED else torch.device("cuda", 0)
# The interpreter multiplies wrongly in bf16. fp32, which no GPU is given, is the sharper test.
PRECISIONS = ["fp32", "fp16"] if IS_INTERPRETED else ["fp16", "bf16"]
pytestmark = [
    pytest.mark.skipif(not (IS_INTERPRETED or toolchain.runs_triton(DEVICE)), reason="an old GPU"),
    # The interpreter also computes the lanes that are masked out.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    set_precision("tf32")


def assert_right(operator, precision, *arguments):
    context = KernelContext(DEVICE, precision, COMPUTE_TYPES[precision])
    with autocast(DEVICE, precision):
        assert error_of(operator, context, arguments) < 1


def randomised(module):
    """Randomise the vectors, as 1 and 0 would hide a mix-up. Negative weights flip a max-pool."""
    for weight in module.parameters():
        if weight.ndim == 1:
            weight.data.normal_(0.5, 0.5)
    return module.to(DEVICE, memory_format=torch.channels_last)


def maps(precision, *shape):
    values = torch.randn(shape, device=DEVICE).to(COMPUTE_TYPES[precision])
    return values.contiguous(memory_format=torch.channels_last).requires_grad_()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("size", [(20, 24), (18, 13)])
def test_stem(precision, size):
    convolution, norm = randomised(nn.Conv2d(3, 16, 7, 2, 3, bias=False)), nn.BatchNorm2d(16)
    images = maps("fp32", 3, 3, *size).detach()
    assert_right(stem, precision, convolution, randomised(norm), nn.MaxPool2d(3, 2, 1), images)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("inputs", "width", "stride"), [(160, 40, 1), (16, 16, 1), (32, 16, 2)])
def test_bottleneck(precision, inputs, width, stride):
    shortcut = None
    if inputs != 4 * width:
        convolution = nn.Conv2d(inputs, 4 * width, 1, stride, bias=False)
        shortcut = nn.Sequential(convolution, nn.BatchNorm2d(4 * width))
    block = randomised(Bottleneck(inputs, width, stride, shortcut))
    # With fewer pixels, one ReLU that rounding flips in just one of the two outweighs all else.
    assert_right(bottleneck, precision, block, maps(precision, 7, inputs, 7, 9))


def packed(*lengths):
    tokens = [np.zeros(length) for length in lengths]
    return place(pack(tokens, tokens, DEVICE.type, {}), DEVICE)


def bert_layer(activation, heads=2):
    stock = build_stock("BertModel", Architecture(1, 32 * heads, heads, 144, 10), 0.1, activation)
    layer = stock.encoder.layer[0]
    for weight in layer.parameters():
        weight.data.normal_(std=0.15)
    return randomised(layer)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("activation", "rows"), [("gelu", None), ("gelu_pytorch_tanh", [0, 5, 80])]
)
def test_encoder_layer(precision, activation, rows):
    layer = bert_layer(activation, heads=3)
    # Its gradient is zero but for rounding, which no two implementations share.
    layer.attention.self.key.bias.requires_grad_(precision != "fp32")
    hidden = torch.randn(90, 96, device=DEVICE, requires_grad=True)
    rows = rows and torch.tensor(rows, device=DEVICE)
    style = Style(activation, in_fp8=False)
    assert_right(encoder_layer, precision, layer, hidden, packed(70, 19, 1), rows, style)


def round_to_fp8(values, from_type, to_type, mode):
    """The interpreter's own rounding loses the carry into the exponent: 1.97 becomes 1."""
    dtype = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}[to_type.name]
    return torch.from_numpy(values).to(dtype).view(torch.uint8).numpy()


def test_encoder_layer_in_fp8(monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter._convert_float", round_to_fp8)
    if not IS_INTERPRETED and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    hidden = torch.randn(90, 64, device=DEVICE, requires_grad=True)
    arguments = bert_layer("gelu"), hidden, packed(70, 19, 1), None, Style("gelu", in_fp8=True)

    def twice(implementation, *inputs):
        """The second pass takes its scales from the first."""
        encoder_layer.call_in_check(implementation, *inputs).sum().backward()
        return encoder_layer.call_in_check(implementation, *inputs)

    for operator in (encoder_layer, replace(encoder_layer, call_in_check=twice)):
        with autocast(DEVICE, "fp16"):
            assert error_of(operator, KernelContext(DEVICE, "fp8", torch.float16), arguments) < 1


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention(precision, dropout):
    projected = torch.randn(148, 3, 2, 32, device=DEVICE).to(COMPUTE_TYPES[precision])
    assert_right(attention, precision, projected.requires_grad_(), packed(83, 64, 1), dropout)


def assert_near(found, expected):
    assert (found - expected).norm() < 3e-3 * expected.norm()


def test_attention_drops_the_same_weights_in_both_directions():
    lengths, heads, width, rate = [150, 64, 3], 2, 64, 0.25
    sequences = Sequences(packed(*lengths)["starts"], max(lengths), heads)
    projected = torch.randn(sum(lengths), 3 * heads * width, device=DEVICE).half()
    dropout = Draw.of(rate, DEVICE)
    contexts, log_sums = attend(projected, sequences, dropout)
    gradients = torch.randn_like(contexts)
    found = attend_backward(gradients, contexts, log_sums, projected, sequences, dropout)

    exact, expected = projected.double().requires_grad_(), []
    masks = torch.stack([dropout.mask(len(projected), max(lengths), head) for head in range(heads)])
    for part, mask in zip(exact.split(lengths), masks.split(lengths, dim=1), strict=True):
        query, key, value = part.view(-1, 3, heads, width).permute(1, 2, 0, 3)
        weights = (query @ key.mT / width**0.5).softmax(dim=2)
        weights = weights * mask[:, :, : len(part)] / (1 - rate)
        expected.append((weights @ value).transpose(0, 1).flatten(1))
    assert_near(contexts, torch.cat(expected))
    assert_near(found, *torch.autograd.grad(torch.cat(expected), exact, gradients.double()))


def test_the_layer_norm_drops_the_same_values_in_both_directions():
    values, residual, gradients = torch.randn(3, 37, 96, device=DEVICE).half()
    bias, norm = torch.randn(96, device=DEVICE), randomised(nn.LayerNorm(96))
    inputs = [tensor.double().requires_grad_() for tensor in (values, residual, bias)]
    output, saved = add_norm(values.clone(), bias, 0.25, residual, norm)
    to_values, to_residual, vectors = add_norm_backward(gradients, None, norm, saved)

    mask = saved.dropout.mask(37, 96)
    expected = norm.double()((inputs[0] + inputs[2]) * mask / 0.75 + inputs[1])
    assert_near(output, expected)
    wanted = torch.autograd.grad(expected, [*inputs, *norm.parameters()], gradients.double())
    for found, exact in zip([to_values, to_residual, *vectors], wanted, strict=True):
        assert_near(found, exact)


@pytest.mark.parametrize(("overflow", "width"), [(None, 5), (0.0, 5), (1.0, 5), (None, 4)])
def test_lamb(overflow, width):
    """Where 4 divides every size, the kernel takes wider loads."""
    shapes = [(3, width), (300, 111), (8, 4, 3, 3), (2, 2)]
    tensors = [[torch.rand(shape, device=DEVICE) for shape in shapes] for _ in range(4)]
    tensors[0][3].zero_()
    tensors.append([torch.full((), 2.0, device=DEVICE) for _ in shapes])
    found_inf = None if overflow is None else torch.full((), overflow, device=DEVICE)
    assert_right(lamb_step, "fp32", tensors, found_inf, AdamSettings(0.1, 0.05, 0.6, 0.999, 1e-6))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("side", "stride", "is_bare"), [(1, 1, False), (1, 1, True), (1, 2, False), (3, 1, False)]
)
def test_convolution(precision, side, stride, is_bare):
    weight, bias = maps("fp32", 72, 136, side, side), torch.randn(72, device=DEVICE)
    residual = None if is_bare else maps(precision, 2, 72, 10 // stride, 6 // stride)
    scale = None if is_bare else torch.rand(72, 1, 1, 1, device=DEVICE) / 10
    arguments = weight, bias.requires_grad_(), residual, scale, stride, not is_bare
    assert_right(operators._CONVOLVE, precision, maps(precision, 2, 136, 10, 6), *arguments)


def random_boxes(*shape, extent=100):
    corners = torch.rand(*shape, 2, device=DEVICE) * extent
    return torch.cat([corners, corners + torch.rand_like(corners) * extent], dim=-1)


def test_suppression():
    found = random_boxes(2, 2, 150, extent=40)
    expected = operators.survivors.eager(found, 0.4)
    assert 0.1 < expected.float().mean() < 0.6
    assert_right(operators.survivors, "fp32", found, 0.4)


def test_anchor_matching():
    anchors = torch.cat([boxes.level_anchors(stride, 19, 21, DEVICE) for stride in (4, 8)])
    truths = random_boxes(3, 4).round()
    truths[0, 1] = truths[0, 0]
    assert_right(operators.compare_anchors, "fp32", anchors, truths, [4, 0, 2])


def test_roi_align():
    pyramid = [maps("fp32", 2, 5, 32 >> level, 24 >> level) for level in range(4)]
    found = [[0, -9, -9, 70, 140], [1, 3.3, 5, 4, 5.5], [1, 40, 60, 99, 135], [0, 9, 2, 80, 77]]
    regions = torch.tensor(found, device=DEVICE)
    levels = torch.arange(4.0, device=DEVICE)
    requests = [
        operators.Request(regions, levels, 2),
        operators.Request(regions[:2], levels[2:], 3),
    ]
    assert_right(operators.pool_all, "fp32", pyramid, requests)
