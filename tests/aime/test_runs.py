"""The example commands of that tool's README, scaled down, and the flags that act at run time."""

import shutil
from pathlib import Path

import pytest
import torch
import torchvision
from PIL import Image

from support import final_weights, losses, metric_lines, settings

SMALL = ["-cpu", "-m", "squeezenet1_1", *settings(image_size=32, eval_resize=32, num_classes=2)]
SYNTHETIC = [*SMALL, "-ne", 1, "-b", 4, "-ni", 12]


@pytest.fixture
def aime(cli):
    return lambda *flags: cli("aime", *flags, "--json")


@pytest.fixture
def images(tmp_path):
    for split in ("train", "val"):
        for name in ("red", "blue"):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(8):
                Image.new("RGB", (40 + number, 40), name).save(
                    tmp_path / split / name / f"{number}.jpg"
                )
    return [*SMALL, "-m", "resnet18", "-b", 8, "-tf", "train", "-s", 1]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["-amp"],
        ["--parallel"],
        ["-ddp", "-up"],
        ["-op", "Lamb"],
        pytest.param(["--compile"], marks=pytest.mark.long),
    ],
    ids=str,
)
def test_synthetic_examples(aime, flags):
    ran = aime(*SYNTHETIC, *flags)
    assert ran.code == 0
    assert ran.json["samples_trained"] == 12
    assert ran.json["compiled"] == ("--compile" in flags)
    assert ran.json["precision"] == ("bf16" if "-amp" in flags else "fp32")
    assert "the data is synthetic" in ran.json["not_submittable_because"]
    assert ran.json["native_command"] in ran.err


def test_pure_fp16_keeps_half_weights(aime):
    folder = Path(aime(*SYNTHETIC, "-f").json["run_folder"])
    weights = torch.load(folder / "checkpoints/epoch_1.pt")["model"]
    assert {weight.dtype for weight in weights.values()} == {torch.float16}


def test_the_log_has_the_mean_the_label_and_the_progress(aime, tmp_path):
    result = aime(
        *SYNTHETIC, "-ni", 24, "-mi", "-w", 2, "-lb", "-ce", 3, "-dn", "mine", "-ln", "../a.log"
    ).json
    times = [line["elapsed_s"] for line in metric_lines(result["run_folder"])]
    assert result["mean_samples_per_s"] == pytest.approx(4 * 4 / (times[5] - times[1]))
    log = (tmp_path / "log/a.log").read_text()
    assert "Data: mine" in log
    assert "Mean after warm-up" in log
    assert log.count("  loss ") == 2


@pytest.mark.system
def test_epochs_decay_resume_and_evaluate(aime, images):
    whole = aime(*images, "-ne", 6, "-slr", 5, "-lr", 0.01, "-ef", "val", "-cf", "whole").json
    learning_rates = [line["learning_rate"] for line in metric_lines(whole["run_folder"])]
    assert learning_rates == pytest.approx([0.01] * 10 + [0.001] * 2)
    shared = [*images, "-slr", 5, "-lr", 0.01, "-ef", "val", "-cf", "parts"]
    aime(*shared, "-ne", 4)
    resumed = aime(*shared, "-ne", 2, "-le", -1).json
    assert losses(resumed["run_folder"]) == losses(whole["run_folder"])[8:]
    assert aime(*shared, "-eo", "-le", 6).json["metrics"] == whole["metrics"]
    aime(*shared, "-le", 2, "-b", 4).refused("global batch of 8")


@pytest.mark.long
def test_a_trained_model_tells_both_pictures_apart(aime, images, tmp_path):
    # Batch norm's running statistics take some fifty steps to settle.
    for folder in (tmp_path / "train").iterdir():
        for number in range(8, 512):
            (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 8}.jpg")
    shared = [*images, "-b", 16, "-lr", 0.001, "-ef", "val"]
    assert aime(*shared, "-ne", 1).json["metrics"]["top1"] == 1
    for name in ("red", "blue"):
        assert aime(*shared, "-pl", f"val/{name}/3.jpg").json["label"] == name


def test_split_data_holds_images_out(aime, images):
    result = aime(*images, "-ne", 1, "-sd", 0.75, "-ev", "-na", "-sc").json
    assert result["data"]["train_samples"] == 12
    assert result["eval_samples"] == 4
    assert not list(Path(result["run_folder"]).glob("checkpoints/epoch_*"))


def test_pretrained_loads_torchvisions_weights(aime, images, tmp_path, monkeypatch):
    model = torchvision.models.squeezenet1_1()
    model.classifier[1].bias.data[1] = 1000
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    name = Path(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url).name
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / name)
    assert aime(*SMALL, "-pt", "-pl", "val/red/3.jpg").json["label"] == "goldfish"


@pytest.mark.long
def test_two_gpus_on_folders_with_and_without_zero(aime, images):
    command = [*images, "--num_gpus", 2, "--eval", "--eval_image_folder", "val"]
    plain = aime(*command, "-ne", 3, "-cf", "plain").json
    aime(*command, "-ne", 2, "-do", "-cf", "zero")
    sharded = aime(*command, "-ne", 1, "-do", "-cf", "zero", "-le", -1).json
    saved = torch.load(Path(sharded["run_folder"]) / "checkpoints/epoch_3.pt")
    shards = [len(rank["optimizer_shard"]["state"]) for rank in saved["ranks"]]
    assert 0 < max(shards) < sum(shards) == 62
    torch.testing.assert_close(*(final_weights(run["run_folder"]) for run in (plain, sharded)))


@pytest.mark.long
def test_the_bert_examples(aime, cli, tmp_path):
    command = ["-cpu", "--num_gpus", 2, "--model", "bert-quick", "--data_name", "squad"]
    command += ["--global_batch_size", 48, "-ne", 1, "-lr", 0.0005]
    assert aime(*command, "-syn", "-ni", 96, "-ng", 1).json["steps"] == 2
    cli("data", "prepare", "squad", "--quick", "--out=data/squad")
    shutil.copy("data/squad/dev-generated.json", "data/squad/train-generated.json")
    assert aime(*command, "-ctf", "features.npz").json["metrics"] == {}
    assert (tmp_path / "features.npz").exists()
    resumed = aime(*command, "--eval", "--global_eval_batch_size", 64, "--load_from_epoch", 1).json
    assert resumed["steps"] == 23
    assert resumed["eval_samples"] == 531
