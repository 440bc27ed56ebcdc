import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional
from torchvision.models._utils import IntermediateLayerGetter

from support import execute, losses, settings
from trainmark.benchmarks.spark.model import Mask, MaskedAutoencoder, reconstruction_loss
from trainmark.benchmarks.spark.outputs import write_appendix
from trainmark.plan.benchmarks import find_benchmark

FULL = find_benchmark("spark").recipe(quick=False)
SMALL = FULL.replace(image_size=96, decoder_width=64, drop_path=0)


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, keys = MaskedAutoencoder(SMALL).double(), torch.rand(3, 9)
    for module in model.encoder.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.uniform_(0.3, 1)
            module.bias.data.normal_()
    is_visible = (keys <= keys.kthvalue(4, keepdim=True).values).view(3, 1, 3, 3)
    return model, torch.randn(3, 3, 96, 96).double(), Mask(keys, 4), is_visible


def enlarged(is_visible, maps):
    return functional.interpolate(is_visible.float(), maps.shape[2:]).bool()


def test_hidden_pixels_never_reach_the_encoder(case):
    model, images, mask, is_visible = case
    changed = torch.where(enlarged(is_visible, images), images, 100 * torch.randn_like(images))
    torch.testing.assert_close(
        model.encode(changed, mask), model.encode(images, mask), rtol=0, atol=0
    )


def test_the_encoder_equals_dense_masked_layers_with_batch_norm_on_visible_positions(case):
    model, images, mask, is_visible = case
    dense = copy.deepcopy(model.encoder)

    def normalise_visible(norm, inputs, output):
        values, chosen = inputs[0].permute(0, 2, 3, 1), enlarged(is_visible, output)[:, 0]
        result = torch.zeros_like(values)
        result[chosen] = functional.batch_norm(
            values[chosen], None, None, norm.weight, norm.bias, True
        )
        return result.permute(0, 3, 1, 2)

    for module in dense.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_hook(normalise_visible)
        elif isinstance(module, torch.nn.Conv2d | torch.nn.MaxPool2d):
            module.register_forward_hook(
                lambda _, __, output: output * enlarged(is_visible, output)
            )
    stages = IntermediateLayerGetter(dense, {f"layer{n}": n for n in range(1, 5)})
    expected = stages(images * enlarged(is_visible, images)).values()
    torch.testing.assert_close(
        [mask.scatter(stage) for stage in model.encode(images, mask)], [*expected]
    )


@pytest.mark.system
def test_batch_norm_on_two_ranks_equals_ordinary_batch_norm():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ran = execute([*torchrun, Path(__file__).with_name("two_ranks.py")])
    assert ran.code == 0, ran.err


def test_only_hidden_patches_enter_the_loss(case):
    _, images, mask, is_visible = case
    predicted, errors = torch.randn_like(images, requires_grad=True), []
    loss = reconstruction_loss(predicted, images, mask)
    for image, _, row, column in (~is_visible).nonzero().tolist():
        place = np.s_[image, :, 32 * row : 32 * row + 32, 32 * column : 32 * column + 32]
        patch = images[place].numpy()
        target = (patch - patch.mean()) / np.sqrt(patch.var(ddof=1) + 1e-6)
        errors.append(((predicted[place].detach().numpy() - target) ** 2).mean())
    assert loss.item() == pytest.approx(np.mean(errors), rel=1e-5)
    loss.backward()
    assert not (predicted.grad * enlarged(is_visible, images)).any()


def test_the_published_sizes_and_schedules():
    with torch.device("meta"):
        model = MaskedAutoencoder(FULL)
    assert FULL.patches == 49
    assert FULL.visible_patches == 20
    assert [layer.out_channels for layer in model.projections] == [768, 384, 192, 96]
    assert model.to_rgb.in_channels == 24
    schedule = FULL.schedule(1_281_167)
    steps = (0, schedule.warmup_steps, schedule.max_steps - 1)
    assert [FULL.learning_rate_at(t, schedule) for t in steps] == pytest.approx(
        [1.6e-5, 3.2e-3, 3.2e-6]
    )
    assert [FULL.weight_decay_at(t, schedule) for t in steps[::2]] == pytest.approx([0.04, 0.2])
    assert FULL.rescaled(256).learning_rate == pytest.approx(2e-4)


def test_a_run_on_a_folder_without_classes(cli, tmp_path):
    (tmp_path / "set").mkdir()
    for number in range(8):
        Image.effect_noise((70, 80), 40).save(tmp_path / "set" / f"{number}.jpg")
    options = ["--quick", "--data=set", "--global-batch-size=7", "--json"]
    result = cli("run", "spark", *options, *settings(targets={}, epochs=2)).json
    folder = Path(result["run_folder"])
    assert result["status"] == "success"
    assert result["time_to_train_s"] is None
    assert result["submittable"] is False

    header, blank, *records = (folder / "pretrain_log.txt").read_text().splitlines()
    records = [json.loads(line) for line in records]
    assert json.loads(header)["model"] == "resnet50"
    assert blank == ""
    assert [record["cur_ep"] for record in records] == ["", "1/2", "2/2", "2/2"]
    assert [record["rema"] == "-" for record in records] == [False, False, False, True]
    assert [record["last_L"] for record in records[1:3]] == pytest.approx(losses(folder))

    encoder = load_file(folder / "checkpoints/encoder.safetensors")
    for model in (torchvision.models.resnet50(), timm.create_model("resnet50")):
        loaded = model.load_state_dict(encoder, strict=False)
        assert loaded.missing_keys == ["fc.weight", "fc.bias"]
        assert loaded.unexpected_keys == []
    scored = cli("evaluate", "spark", "--weights", folder, "--json").json
    assert scored["metrics"] == pytest.approx(result["metrics"], rel=1e-5)

    cli("report", folder)
    page = (tmp_path / "report.html").read_text()
    assert "Original, masked and reconstructed" in page
    assert "0.954" not in page
    write_appendix(folder, None, {1: 0.95})
    cli("report", folder)
    assert "| 1 | 0.950 | 0.954 |" in (tmp_path / "report.md").read_text()
