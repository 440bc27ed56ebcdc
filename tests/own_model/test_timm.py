import math

import pytest
import timm
import torch

from support import losses
from trainmark.benchmarks.classifier.timm_models import build_timm
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

BRIEF = ("--batch-size=2", "--steps=1", "--warmup-steps=1", "--kernels=plain", "--json")


def plan_of(name, platform="1xH100", **settings):
    return resolve("classifier", Options(model=name, platform=platform, settings=settings))


@pytest.mark.parametrize(
    "name",
    [
        "resnet10t.c3_in1k",
        "vit_tiny_patch16_224",
        "convnext_atto",
        "mobilenetv3_small_050",
        "regnetx_002",
    ],
)
def test_a_family_is_timed_by_its_name(cli, name):
    ran = cli(
        "throughput", "classifier", f"--model=timm/{name}", "--set=image_size=64", *BRIEF
    ).json
    assert (ran["status"], ran["model"]) == ("success", f"timm/{name}")
    assert ran["flops_per_s"] > 0
    assert ran["first_loss"] == pytest.approx(math.log(1000), abs=1.5)


def test_the_images_have_the_size_of_the_network_and_its_tag():
    sizes = {"test_efficientnet": 160, "resnet10t.c3_in1k": 176, "resnet18.a1_in1k": 224}
    for name, size in sizes.items():
        assert plan_of(f"timm/{name}").recipe.image_size == size
    recipe = plan_of("timm/resnet18.a1_in1k", image_size=320).recipe
    assert (recipe.image_size, recipe.eval_resize) == (320, 336)


def test_the_work_of_a_network_is_that_counted_for_torchvisions():
    ours, theirs = (plan_of(name).recipe.describe_work() for name in ("timm/resnet18", "resnet18"))
    assert ours.parameters == theirs.parameters
    assert ours.flops == pytest.approx(theirs.flops, rel=1e-3)


def test_a_vision_transformer_has_the_flops_of_its_formula():
    width, tokens = 192, 197
    layers = 12 * (6 * tokens * 12 * width**2 + 12 * width * tokens**2)
    ends = 4 * 196 * 768 * width + 6 * width * 1000
    assert plan_of("timm/vit_tiny_patch16_224").recipe.count_sample_flops() == layers + ends


def test_the_batch_fits_and_plan_says_when_nothing_does(cli):
    small, large = (plan_of("timm/resnet18", "1xL4", image_size=size) for size in (224, 1024))
    assert small.batch_size > 4 * large.batch_size
    assert large.layout.memory_gb < large.platform.memory_gb
    huge = ["--model=timm/resnet18", "--set=image_size=10000", "--platform=1xL4"]
    assert "for one sample" in " ".join(cli("plan", "classifier", *huge).out.split())


def test_plan_refuses_what_cannot_run(cli):
    cli("plan", "classifier", "--model=timm/resnet51").refused("Did you mean resnet5")
    cli("plan", "classifier", "--model=timm/resnet18.absent").refused("no tag absent")
    cli("plan", "classifier", "--model=timm/").refused("is not in timm")
    cli("plan", "classifier", "--model=convnext_atto").refused("timm/NAME")
    too_small = ["--model=timm/convnext_atto", "--set=image_size=8"]
    cli("plan", "classifier", *too_small).refused("8 pixels", "its own of 224")


def test_several_heads_give_one_set_of_logits_and_are_all_trained(monkeypatch):
    create = timm.create_model

    def with_two_outputs(*arguments, **options):
        network = create(*arguments, depth=1, **options)
        network.set_distilled_training(True)
        return network

    monkeypatch.setattr(timm, "create_model", with_two_outputs)
    network = build_timm("timm/deit_tiny_distilled_patch16_224", 10, 32)
    logits = network(torch.randn(2, 3, 32, 32))
    logits.sum().backward()
    assert logits.shape == (2, 10)
    assert all(weight.grad is not None for weight in network.parameters())


@pytest.mark.system
def test_a_network_trains_and_its_weights_are_scored_alike(cli):
    options = ["--quick", "--model=timm/test_resnet", "--max-steps=64", "--seed=1", "--json"]
    ran = cli("run", "classifier", *options).json
    assert losses(ran["run_folder"])[-1] < 0.7 * math.log(10)
    weights = f"{ran['run_folder']}/checkpoints/model.safetensors"
    scored = cli("evaluate", "classifier", "--weights", weights, "--json").json
    assert scored["metrics"]["top1"] == ran["metrics"]["top1"]
