import shutil

import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from support import (
    TRAINMARK,
    checker_objections,
    execute,
    log_events,
    metric_lines,
    settings,
    shared_data,
)
from trainmark.benchmarks.resnet50.model import build_classifier
from trainmark.benchmarks.resnet50.train import ResNet
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

SMALL = ["--quick", "--model=shufflenet_v2_x0_5", "--global-batch-size=12", "--json"]


def test_the_model_is_resnet50_v1_5_with_the_references_initialisation():
    model = build_classifier("resnet50", 1000)
    ResNet.initialise(model)
    assert sum(parameter.numel() for parameter in model.parameters()) == 25_557_032
    block = model.layer4[0]
    assert block.conv1.stride == (1, 1)
    assert block.conv2.stride == (2, 2)
    assert block.conv3.weight.std().item() == pytest.approx((2 / 512) ** 0.5, rel=0.01)
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.01)
    assert (block.bn3.weight == 1).all()
    assert not model.fc.bias.any()


def test_the_schedule_is_the_references():
    plan = resolve("resnet50", Options(platform="DGXH100"))
    recipe, schedule = plan.recipe, plan.schedule(1_281_167)
    warmup, total = 801, 14814
    for t in (1, 400, warmup):
        assert recipe.learning_rate_at(t - 1, schedule) == pytest.approx(11 * t / warmup)
    for t in (warmup + 1, 9000, total):
        expected = (11 - 1e-4) * (1 - (t - warmup) / (total - warmup + 1)) ** 2 + 1e-4
        assert recipe.learning_rate_at(t - 1, schedule) == pytest.approx(expected, rel=1e-12)
    assert recipe.learning_rate_at(total + 500, schedule) == 1e-4
    epochs = [recipe.epoch_number(step, schedule) for step in schedule.evaluation_steps]
    assert epochs == list(range(3, 40, 4))


@pytest.mark.parametrize("optimizer", ["lars", "sgd"])
def test_the_closed_checker_objects_only_to_the_accuracy(cli, tmp_path, picture, optimizer):
    for index in range(8):
        for split in ("train", "val"):
            picture(tmp_path / "set" / split / f"c{index % 2}" / f"{index}.jpg", index)
    arguments = ["--data=set", "--max-steps=2", "--global-batch-size=2", "--json"]
    ran = cli("run", "resnet50", *arguments, *settings(optimizer=optimizer, learning_rate=0.01))
    folder = ran.json["run_folder"]
    assert ran.code == 3
    assert ran.json["submittable"] is False
    assert any("not ImageNet" in reason for reason in ran.json["not_submittable_because"])
    assert log_events(folder, "submission_division")[0]["value"] == "open"
    assert checker_objections(folder, tmp_path) == []
    (objection,) = checker_objections(folder, tmp_path, closed=True)
    assert "eval_accuracy" in objection


@pytest.mark.system
def test_101_images_count_as_101_with_one_score_on_1_2_and_3_ranks(cli, folders):
    frozen = settings(learning_rate=1e-30, end_learning_rate=0, epochs=3)
    ran = cli("run", "resnet50", *SMALL, "--data", folders, "--devices=3", *frozen)
    evaluations = metric_lines(ran.json["run_folder"], "evaluation")
    assert [line["eval_samples"] for line in evaluations] == [101, 101, 101]
    for devices in (1, 2):
        scored = cli(
            "evaluate", "resnet50", "--weights=results/run_0", "--json", "--devices", devices
        )
        assert scored.json["eval_samples"] == 101
        assert scored.json["metrics"] == pytest.approx(ran.json["metrics"], rel=1e-5)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("loader", ["dali", "torch"])
def test_no_data_file_is_opened_before_run_start(folders, tmp_path, loader):
    strace = ["strace", "-f", "--seccomp-bpf", "-ttt", "-e", "trace=open,openat", "-o", "trace"]
    arguments = ["run", "resnet50", *SMALL, "--data", folders, "--max-steps=1", "--loader", loader]
    ran = execute([*strace, *TRAINMARK, *arguments, "--platform=CPU"], cwd=tmp_path)
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if ".JPEG" in line]
    assert len(calls) > 101
    first_ms = min(float(call.split()[1]) for call in calls) * 1000
    assert first_ms >= log_events(ran.json["run_folder"], "run_start")[0]["time_ms"]


def test_foreign_weights_are_never_scored_on_classes_in_an_unknown_order(cli, folders):
    torch.save(build_classifier("squeezenet1_1", 1000).state_dict(), "foreign.pth")
    arguments = ["--weights=foreign.pth", "--model=squeezenet1_1", "--data", folders]
    cli("evaluate", "resnet50", *arguments).refused("cannot be matched")


@pytest.mark.system
@pytest.mark.parametrize("loader", ["dali", "torch"])
def test_timm_weights_score_as_they_do_in_timm(cli, tmp_path, loader):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    usual = transforms.Compose(
        [*steps, transforms.Normalize(*map(model.default_cfg.get, ("mean", "std")))]
    )
    for photo in shared_data("coco-small").rglob("*.jpg"):
        with torch.no_grad():
            label = model(usual(Image.open(photo).convert("RGB"))[None]).argmax()
        (tmp_path / "val" / imagenet_synsets()[label]).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, tmp_path / "val" / imagenet_synsets()[label])
    arguments = ["--weights=timm/resnet50.a1_in1k", "--data=val", "--loader", loader, "--json"]
    scored = cli("evaluate", "resnet50", *arguments).json
    assert scored["eval_samples"] == 38
    assert scored["metrics"]["top1"] >= (1 if loader == "torch" else 36 / 38)
