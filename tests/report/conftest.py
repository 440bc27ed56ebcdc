import shutil

import pytest
from PIL import Image

import trainmark
from support import shared_data


@pytest.fixture(scope="session")
def _five_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("five")
    # Nearly all are of one class, so a model that has learnt only that scores 15 of 16.
    for split in ("train", "val"):
        for number in range(16):
            path = root / split / str(number // 15) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (32, 32), (9 * (number % 8),) * 3).save(path)
    options = {"quick": True, "platform": "CPU", "model": "squeezenet1_1", "global_batch_size": 4}
    changes = {"targets.top1": 0.9, "num_classes": 2}
    trainmark.run("resnet50", data=root, out=root / "runs", runs=5, settings=changes, **options)
    return root / "runs"


@pytest.fixture
def runs(_five_runs, tmp_path):
    """Five short real runs that reached their target."""
    return shutil.copytree(_five_runs, tmp_path / "runs")


@pytest.fixture
def nvidia(tmp_path):
    """NVIDIA's five ResNet logs, of which number 2 was aborted."""
    source = shared_data("mlperf-logs/NVIDIA/results/eos_ngc23.09_mxnet/resnet")
    (tmp_path / "any name").mkdir()
    return [
        shutil.copyfile(source / f"result_{n}.txt", tmp_path / "any name" / f"{n}.log")
        for n in range(5)
    ]
