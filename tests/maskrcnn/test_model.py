import math
import os
import pickle

import numpy as np
import pytest
import torch
import torchvision
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection._utils import BoxCoder

from trainmark import InputError
from trainmark.benchmarks.maskrcnn import boxes, dali, heads
from trainmark.benchmarks.maskrcnn.batch import Targets, Truths, by_image
from trainmark.benchmarks.maskrcnn.heads import RegionHeads, pool
from trainmark.benchmarks.maskrcnn.model import Backbone, Detector, near_candidates
from trainmark.benchmarks.maskrcnn.proposals import ProposalNetwork, match_anchors
from trainmark.benchmarks.maskrcnn.synthetic import synthetic_batch
from trainmark.benchmarks.maskrcnn.weights import read_pretrained
from trainmark.data.weights.reading import load_exactly
from trainmark.plan.benchmarks import find_benchmark

FULL, QUICK = (find_benchmark("maskrcnn").recipe(quick) for quick in (False, True))
CPU = torch.device("cpu")


def pyramid(channels, count=2):
    torch.manual_seed(0)
    sizes = [(24, 32), (12, 16), (6, 8), (3, 4), (2, 2)]
    return [torch.randn(count, channels, *size, requires_grad=True) for size in sizes]


def test_anchors_are_the_references():
    anchors = boxes.level_anchors(16, 2, 3, CPU)
    assert anchors[:3].tolist() == [[-84, -40, 99, 55], [-56, -56, 71, 71], [-36, -80, 51, 95]]
    assert (anchors[:3, 2:] - anchors[:3, :2] + 1).tolist() == [[184, 96], [128, 128], [88, 176]]
    assert (anchors[3] - anchors[0]).tolist() == [16, 0, 16, 0]
    assert (anchors[9] - anchors[0]).tolist() == [0, 16, 0, 16]


def test_box_coding_counts_both_end_pixels():
    anchor, target = torch.tensor([[0.0, 0, 9, 19]]), torch.tensor([[5.0, 0, 24, 9]])
    deltas = boxes.encode(target, anchor, boxes.HEAD_WEIGHTS)
    assert deltas[0].tolist() == pytest.approx([10, -2.5, 5 * math.log(2), -5 * math.log(2)])
    torch.testing.assert_close(boxes.decode(deltas, anchor, boxes.HEAD_WEIGHTS), target)
    assert boxes.iou(anchor, target).item() == pytest.approx(50 / 350)
    wild = torch.randn(1, 4) * 40
    theirs = BoxCoder((10, 10, 5, 5)).decode_single(wild, boxes.outer(anchor))
    torch.testing.assert_close(boxes.outer(boxes.decode(wild, anchor, boxes.HEAD_WEIGHTS)), theirs)


def test_anchors_that_cross_the_edge_stay_out_of_the_loss():
    anchors = torch.tensor([[0.0, 0, 9, 9], [-1, 0, 9, 9], [20, 20, 29, 29], [20, 20, 30, 29]])
    truths = Truths([1], torch.tensor([[0]]), anchors[None, :1])
    is_positive, is_negative, _ = match_anchors(anchors, truths, boxes.last_pixels([(30, 30)], CPU))
    assert is_positive.tolist() == [[True, False, False, False]]
    assert is_negative.tolist() == [[False, False, True, False]]


@pytest.mark.parametrize(("positives", "negatives"), [(0, 500), (10, 500), (300, 500), (300, 20)])
def test_sampling_fills_its_quota(positives, negatives):
    places = torch.arange(1000)
    chosen, in_use = boxes.draw_samples(places < positives, places >= 1000 - negatives, 256, 0.5)
    drawn, wanted = chosen[in_use].unique(), min(positives, 128)
    assert (drawn < positives).sum() == wanted
    assert len(drawn) == in_use.sum() == wanted + min(negatives, 256 - wanted)


def test_predicting_only_sampled_anchors_equals_the_dense_head_in_value_and_gradient():
    rpn, levels = ProposalNetwork(QUICK), pyramid(QUICK.pyramid_channels)
    for parameter in rpn.parameters():
        parameter.data.normal_(std=0.1)
    dense = [
        torch.cat([level.permute(0, 2, 3, 1).reshape(2, -1, width) for level in outputs], dim=1)
        for outputs, width in zip(rpn.head(levels), (1, 4), strict=True)
    ]
    places = torch.stack([torch.randperm(dense[0].shape[1]) for _ in range(2)])
    expected = [part[torch.arange(2)[:, None], places].squeeze(2) for part in dense]
    sparse = list(rpn.predict_at(levels, places))
    torch.testing.assert_close(sparse, expected, rtol=1e-4, atol=1e-4)
    gradients = (
        torch.autograd.grad(sum(part.sin().mean() for part in parts), [*levels, *rpn.parameters()])
        for parts in (sparse, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_training_proposals_are_limited_over_the_batch_and_test_proposals_per_image():
    rpn, levels = ProposalNetwork(QUICK.replace(candidates=30)), pyramid(QUICK.pyramid_channels)
    levels = [torch.cat([level[:1] * 9, level[1:]]) for level in levels]
    arguments = levels, rpn.anchors(levels), [(96, 128)] * 2
    assert [len(proposed) for proposed in rpn.propose(*arguments)] == [30, 0]
    assert [len(proposed) for proposed in rpn.eval().propose(*arguments)] == [40, 40]


def test_regions_are_pooled_from_the_level_of_their_size():
    levels = [
        torch.full((1, 1, 1024 // stride, 1024 // stride), float(stride))
        for stride in (4, 8, 16, 32)
    ]
    sides = [900.0, 111, 448, 112, 224, 223]
    regions = torch.tensor([[0, 0, 0, side - 1, side - 1] for side in sides])
    strides = pool(levels, regions, 7).mean(dim=(1, 2, 3)).tolist()
    assert strides == pytest.approx([32, 4, 32, 8, 16, 8])


def test_the_full_model_has_the_references_layout_and_initialisation():
    model = Detector(FULL, caffe=True)
    with torch.device("meta"):
        stock = torchvision.models.detection.maskrcnn_resnet50_fpn(
            weights_backbone=None, num_classes=81
        )
    norms = sum(p.numel() for p in stock.backbone.body.parameters() if p.ndim == 1)
    assert (
        sum(p.numel() for p in model.parameters())
        == sum(p.numel() for p in stock.parameters()) - norms
    )
    frozen = {name.split(".")[1] for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {"conv1", "layer1"}
    block, heads = model.backbone.layer2[0], model.roi_heads
    assert block.conv1.stride == (2, 2)
    assert block.conv2.stride == (1, 1)
    assert block.bn1.eps == 0
    assert heads.box_predictor.bbox_pred.weight.std().item() == pytest.approx(0.001, rel=0.02)
    assert heads.box_head.fc7.weight.max().item() == pytest.approx((3 / 1024) ** 0.5, rel=0.001)
    assert not any(p.any() for name, p in model.named_parameters() if name.endswith("bias"))


def test_a_torchvision_backbone_computes_what_torchvision_does(tmp_path):
    stock, images = torchvision.models.resnet50(), torch.randn(2, 3, 64, 64)
    stock(images)
    torch.save(stock.eval().state_dict(), tmp_path / "resnet50.pth")
    pretrained = read_pretrained(tmp_path / "resnet50.pth")
    backbone = Backbone(64, FULL.blocks, 2, pretrained.is_caffe)
    load_exactly(backbone, pretrained.tensors, "file", lambda name: name == "is_caffe")
    expected = IntermediateLayerGetter(stock, {f"layer{n}": n for n in range(1, 5)})(images)
    torch.testing.assert_close(backbone(images), list(expected.values()), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_the_references_pickle_is_read_by_its_blob_names(tmp_path, protocol):
    source = Backbone(4, (2, 1, 1, 1), 2, caffe=True)
    pairs = {"conv1": (source.conv1, None), "res_conv1": (None, source.bn1)}
    for stage in range(1, 5):
        for number, block in enumerate(getattr(source, f"layer{stage}")):
            prefix = f"res{stage + 1}_{number}_branch"
            for index, letter in enumerate("abc", start=1):
                pairs[f"{prefix}2{letter}"] = (
                    getattr(block, f"conv{index}"),
                    getattr(block, f"bn{index}"),
                )
            if block.downsample:
                pairs[f"{prefix}1"] = tuple(block.downsample)
    blobs = {"fc1000_w": np.ones(3), "conv1_b": np.zeros(4), "conv1_w_momentum": np.ones(3)}
    for name, (conv, norm) in pairs.items():
        if conv:
            blobs[f"{name}_w"] = np.asfortranarray(conv.weight.detach())
        if norm:
            blobs |= {
                f"{name}_bn_s": norm.weight.normal_().numpy(),
                f"{name}_bn_b": norm.bias.normal_().numpy(),
            }
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps({"blobs": blobs}, protocol))
    expected = {name: value for name, value in source.state_dict().items() if name != "is_caffe"}
    torch.testing.assert_close(read_pretrained(tmp_path / "R-50.pkl").tensors, expected)


def test_a_pickle_of_anything_but_arrays_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for contents in (Payload(), {"conv1_w": np.array([None])}, [1]):
        (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(contents))
        with pytest.raises(InputError):
            read_pretrained(tmp_path / "R-50.pkl")
    assert not (tmp_path / "ran").exists()


def test_no_positive_proposal_gives_finite_losses_and_a_gradient_for_every_weight():
    model, batch = Detector(QUICK, caffe=True), synthetic_batch(QUICK, dali.CAFFE, 2, [0], CPU)
    nothing = Targets([0, 0], *(part[:0] for part in batch.targets[1:]))
    losses = model(batch._replace(targets=nothing, near_boxes=None))
    sum(losses.values()).backward()
    assert losses["mask"] == losses["box"] == losses["rpn_box"] == 0
    assert losses["class"] > 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_synthetic_data_gives_the_mask_head_a_trained_networks_work():
    sampler, positives = RegionHeads(QUICK.replace(regions_per_image=512)), 0
    for seed in range(8):
        batch = synthetic_batch(QUICK, dali.CAFFE, 25, [seed], CPU)
        truths = by_image(batch.targets)
        regions = sampler.sample(*near_candidates(batch.near_boxes, truths), truths)
        positives += (regions.owners >= 0).sum().item()
    assert positives / 200 == pytest.approx(70, abs=7)


def test_padding_the_mask_head_changes_no_loss_and_no_gradient(monkeypatch):
    model, batch = Detector(QUICK, caffe=True), synthetic_batch(QUICK, dali.CAFFE, 2, [0], CPU)

    def outcome():
        torch.manual_seed(0)
        losses = model(batch)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    exact = outcome()
    monkeypatch.setattr(heads, "padded_count", lambda regions, device: regions + 9)
    torch.testing.assert_close(outcome(), exact)


def test_each_gradient_has_its_weights_strides_as_distributed_training_expects():
    model = Detector(QUICK, caffe=True).to(memory_format=torch.channels_last)
    sum(model(synthetic_batch(QUICK, dali.CAFFE, 1, [0], CPU)).values()).backward()
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    assert {name: weight.grad.stride() for name, weight in trained.items()} == {
        name: weight.stride() for name, weight in trained.items()
    }
