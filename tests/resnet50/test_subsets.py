"""Parts of ImageNet in shards: numbered anew, or with shards missing."""

import json
from pathlib import Path

import pytest
import torch
import torchvision
import webdataset
from safetensors import safe_open
from safetensors.torch import save_file

from support import settings, write_tfrecord
from trainmark.data.images.dataset import open_dataset
from trainmark.data.images.formats.recordio import write_records

#: Two of Imagenette's classes, with ImageNet's labels.
LABELS = {"n02102040": 217, "n02979186": 482}
SMALL = ["--quick", "--loader=torch", "--workers=0", "--json", *settings(num_classes=1000)]


@pytest.fixture
def image(picture, tmp_path):
    (tmp_path / "set").mkdir()
    return picture(tmp_path / "one.jpg").read_bytes()


def write_tar(path, image, classes, with_ids=True):
    with webdataset.TarWriter(str(path)) as tar:
        for key, name in enumerate(classes):
            stem = f"{name}_{key}" if with_ids else f"{key}"
            tar.write({"__key__": stem, "jpg": image, "cls": list(LABELS).index(name)})


def test_imagenets_weights_score_a_renumbered_subset_by_its_ids(cli, image, tmp_path):
    tensors = torchvision.models.squeezenet1_1().state_dict()
    tensors["classifier.1.bias"][217] = torch.tensor(1e4)
    save_file(tensors, tmp_path / "always_217.safetensors")
    command = ["evaluate", "classifier", "--model=squeezenet1_1", "--data=set", *SMALL]
    command.append("--weights=always_217.safetensors")
    classes = ["n02102040"] * 3 + ["n02979186"]
    write_tar(tmp_path / "set/val-0000.tar", image, classes)
    assert cli(*command).json["metrics"]["top1"] == 0.75
    write_tar(tmp_path / "set/val-0000.tar", image, classes, with_ids=False)
    assert "use 2 of the model's 1,000 labels, up to 1" in cli(*command).err


def test_training_keeps_the_numbers_that_both_splits_share(cli, image, tmp_path):
    write_tar(tmp_path / "set/train-0000.tar", image, [*LABELS] * 2)
    write_tar(tmp_path / "set/val-0000.tar", image, LABELS, with_ids=False)
    data = open_dataset(tmp_path / "set", 1000)
    for split in (data.train, data.val):
        assert [split.read(row)[1] for row in (0, 1)] == [0, 1]
    options = ["--model=squeezenet1_1", "--data=set", "--max-steps=1", "--global-batch-size=2"]
    folder = Path(cli("run", "classifier", *options, *SMALL).json["run_folder"])
    with safe_open(folder / "checkpoints/model.safetensors", "pt") as file:
        classes = json.loads(file.metadata()["classes"])
    write_tar(tmp_path / "set/val-0000.tar", image, LABELS)
    assert open_dataset(tmp_path / "set", 1000, False, classes).val.read(1)[1] == 1


def test_renumbered_records_meet_class_folders_at_imagenets_labels(image, picture, tmp_path):
    examples = [
        {"image/encoded": image, "image/class/label": [number], "image/class/synset": name.encode()}
        for number, name in enumerate(LABELS, start=1)
    ]
    write_tfrecord(tmp_path / "set/train-00000-of-00001", examples)
    for name in LABELS:
        picture(tmp_path / "set/val" / name / "0.jpg")
    data = open_dataset(tmp_path / "set", 1000)
    for split in (data.train, data.val):
        assert [split.read(row)[1] for row in (0, 1)] == list(LABELS.values())


@pytest.mark.parametrize(("classes", "warned_splits"), [(10, 2), (1000, 0)])
def test_a_sample_of_a_large_set_shows_unused_labels(image, tmp_path, classes, warned_splits):
    for split in ("train", "val"):
        samples = ((b"", number % classes) for number in range(1000))
        write_records(samples, tmp_path / f"set/{split}.rec", tmp_path / f"set/{split}.idx")
    warnings = open_dataset(tmp_path / "set", 1000).warnings
    assert len(warnings) == warned_splits
    assert all("no label above 9 " in warning for warning in warnings)


@pytest.mark.parametrize("benchmark", ["resnet50", "classifier", "spark"])
def test_missing_shards_fail_the_check(cli, image, tmp_path, benchmark):
    for name in ("train-0000", "train-0007", "val-0008"):
        write_tar(tmp_path / f"set/{name}.tar", image, LABELS)
    ran = cli("data", "check", benchmark, "--data=set", "--json")
    (problem,) = ran.json["problems"]
    assert ran.code == 1
    assert "gaps in their numbers: 1 to 6" in problem
    (tmp_path / "set/train-0007.tar").rename(tmp_path / "set/train-0001.tar")
    assert cli("data", "check", benchmark, "--data=set").code == 0


def test_a_run_names_missing_shards_at_its_start(cli, image, tmp_path):
    for name in ("train-0000", "train-0002", "val-0000"):
        write_tar(tmp_path / f"set/{name}.tar", image, LABELS)
    options = ["--model=squeezenet1_1", "--data=set", "--max-steps=1", "--global-batch-size=2"]
    assert "gaps in their numbers: 1." in cli("run", "classifier", *options, *SMALL).err


def test_the_classifier_checks_the_folders_that_it_would_train_on(cli, folders):
    (folders / "train/ant/0.JPEG").write_text("no image")
    options = settings(train_folder=str(folders / "train"), train_share=0.75)
    found = cli("data", "check", "classifier", *options, "--json").json
    assert found["train_samples"] == 18
    assert found["eval_samples"] == 6
    (problem,) = found["problems"]
    assert "0.JPEG is damaged" in problem
