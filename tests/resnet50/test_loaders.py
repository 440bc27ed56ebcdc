import itertools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from support import shared_data
from trainmark import InputError
from trainmark.benchmarks.resnet50 import dali
from trainmark.data.images.dataset import open_dataset
from trainmark.data.images.loader import ImageLoader
from trainmark.data.images.transform import DRAWS_PER_IMAGE, Transform
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.workload import make_workload

LOADERS = ["dali", "torch"]
TRANSFORM = Transform(224, 256, 0.05)
GREY_LEVEL = 1 / 255 / 0.225


def loader_of(images, loader):
    plan = resolve("resnet50", Options(platform="CPU", loader=loader, batch_size=4))
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), seed=3)
    return ImageLoader(workload, images, TRANSFORM, dali.pipeline)


def joined(batches):
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def assert_scored_as_torchvision_would(images, loader):
    usual = transforms.Compose(
        [
            transforms.Resize(256),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    opened = (Image.open(images.name(index)).convert("RGB") for index in range(len(images)))
    expected = torch.stack([usual(image) for image in opened])
    pixels, _ = joined(loader_of(images, loader).evaluation())
    assert (pixels - expected).abs().mean(dim=(1, 2, 3)).max() < GREY_LEVEL


@pytest.fixture
def photos(tmp_path):
    for index, photo in enumerate(sorted(shared_data("coco-small").rglob("*.jpg"))[:10]):
        (tmp_path / f"class{index}").mkdir()
        shutil.copy(photo, tmp_path / f"class{index}")
    return open_dataset(tmp_path, 10, with_train=False).val


def test_both_loaders_give_the_same_samples_crops_and_flips(photos):
    streams = (loader_of(photos, name).training(first=1) for name in LOADERS)
    (dali, dali_labels), (pil, pil_labels) = (joined(itertools.islice(s, 6)) for s in streams)
    assert torch.equal(dali_labels, pil_labels)
    assert sorted(dali_labels[6:16]) == list(range(10))
    assert (dali - pil).abs().mean(dim=(1, 2, 3)).max() < GREY_LEVEL
    assert dali.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("loader", LOADERS)
def test_evaluation_images_equal_torchvisions(photos, loader):
    assert_scored_as_torchvision_would(photos, loader)


@pytest.mark.parametrize("loader", LOADERS)
def test_awkward_files_load(tmp_path, picture, loader):
    folder = tmp_path / "my données" / "café 猫"
    picture(folder / "grey.JPG", 1, mode="L")
    picture(folder / "cmyk.jpeg", 2, mode="CMYK")
    picture(folder / "png named.JPEG", 3, mode="RGBA", form="PNG")
    picture(folder / "gif.jpg", 4, mode="P", form="GIF")
    picture(folder / "nested" / "ü.jpg", 5, size=(1, 1))
    trailing = picture(folder / "trailing.jpg", 6)
    trailing.write_bytes(trailing.read_bytes() + b"\0\0")
    rotation = Image.Exif()
    rotation[0x0112] = 6
    Image.open(trailing).save(folder / "rotated.jpg", exif=rotation)
    images = open_dataset(folder.parent, 10, with_train=False).val
    assert len(images) == 7
    assert_scored_as_torchvision_would(images, loader)
    assert joined(itertools.islice(loader_of(images, loader).training(0), 4))[0].isfinite().all()


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-40],
        lambda data: b"<html>",
        lambda data: data.replace(b"\xff\xc4\x00\xb5\x10\x00", b"\xff\xc4\x00\xb5\x10\xff"),
    ],
    ids=["empty", "truncated", "html", "tables"],
)
def test_a_damaged_image_is_named(folders, loader, damage):
    images, bad = open_dataset(folders, 10).train, folders / "train" / "bee" / "4.JPEG"
    bad.write_bytes(damage(bad.read_bytes()))
    with pytest.raises(InputError, match=f"{bad} is damaged"):
        list(itertools.islice(loader_of(images, loader).training(0), 6))


def test_crops_are_distributed_as_torchvisions():
    count, shape = 4000, (375, 500)
    draws = np.random.default_rng(0).random((count, DRAWS_PER_IMAGE))
    crops = TRANSFORM.random_crops(np.tile(shape, (count, 1)), draws)
    assert (crops[:, :2] >= 0).all()
    assert (crops[:, :2] + crops[:, 2:] <= shape).all()
    torch.manual_seed(0)
    image, choose = torch.empty(3, *shape), transforms.RandomResizedCrop.get_params
    usual = np.array([choose(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(count)])
    for quantile in (10, 50, 90):
        ours, theirs = (np.percentile(values, quantile, axis=0) for values in (crops, usual))
        np.testing.assert_allclose(ours, theirs, atol=10)
    assert TRANSFORM.random_flips(draws).mean() == pytest.approx(0.5, abs=0.03)
