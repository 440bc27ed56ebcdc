import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as oracle

from support import shared_data
from trainmark.benchmarks.maskrcnn import dali
from trainmark.benchmarks.maskrcnn.data import open_dataset
from trainmark.benchmarks.maskrcnn.heads import mask_targets
from trainmark.benchmarks.maskrcnn.loader import OrientedOrder, SceneLoader, resized_size
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.workload import make_workload

SQUARE = [16, 12, 32, 12, 32, 36, 16, 36]
RUN = ["run", "maskrcnn", "--quick", "--data=set", "--max-steps=2", "--json"]


def training_batches(root, loader, count):
    plan = resolve("maskrcnn", Options(platform="CPU", loader=loader))
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), seed=1)
    split = open_dataset(root, 80, with_train=True)[0].train
    batches = SceneLoader(workload, split, dali.CAFFE).training(0)
    return split, list(itertools.islice(batches, count))


@pytest.fixture
def awkward(tmp_path):
    """Write a set whose image 1 has a rectangle in each form of mask, among bad annotations."""
    pixels = np.zeros((48, 64), np.uint8)
    pixels[12:36, 16:32] = 1
    encoded = oracle.encode(np.asfortranarray(pixels))
    runs = [len(list(run)) for _, run in itertools.groupby(pixels.T.ravel())]

    def annotation(image, segmentation=(SQUARE,), bbox=(16, 12, 16, 24), **rest):
        return {
            "image_id": image,
            "category_id": 90,
            "bbox": bbox,
            "segmentation": segmentation,
            **rest,
        }

    document = {
        "images": [
            {"id": n, "file_name": f"{n}.jpg", "height": 48, "width": 64} for n in (1, 2, 3)
        ],
        "categories": [{"id": 90, "name": "b"}, {"id": 3, "name": "a"}],
        "annotations": [
            annotation(1, bbox=[5, 5, 0, 9]),
            annotation(1, [[1, 1, 2, 2], [*SQUARE, 7]]),
            annotation(1, bbox=[100, 100, 9, 9]),
            annotation(1, {"size": [48, 64], "counts": runs}, category_id=3),
            annotation(1, {"size": [48, 64], "counts": encoded["counts"].decode()}),
            annotation(1, [], bbox=[50, 40, 99, 99]),
            annotation(2, {"size": [48, 64], "counts": runs}, iscrowd=1),
        ],
    }
    rotation = Image.Exif()
    rotation[0x0112] = 6

    def write(**changes):
        for split in ("train2017", "val2017"):
            for folder in (split, "annotations"):
                (tmp_path / "set" / folder).mkdir(parents=True, exist_ok=True)
            for number in (1, 2, 3):
                Image.fromarray(pixels * 255).save(
                    tmp_path / "set" / split / f"{number}.jpg", exif=rotation
                )
            path = tmp_path / "set" / "annotations" / f"instances_{split}.json"
            path.write_text(json.dumps(document | changes), encoding="utf-8-sig")
        return tmp_path / "set"

    return write


def test_awkward_annotations_are_counted_and_their_images_still_evaluated(cli, awkward):
    awkward()
    ran = cli(*RUN)
    assert ran.code == 3
    assert ran.json["eval_samples"] == 3
    assert ran.json["data"]["train_samples"] == 1
    assert ran.json["data"]["details"] == {
        "empty_boxes": 2,
        "degenerate_polygons": 1,
        "instances_without_mask": 1,
        "crowd_regions": 1,
        "images_without_instances": 2,
    }
    assert "2 empty boxes" in ran.err


@pytest.mark.parametrize("loader", ["dali", "torch"])
def test_polygons_and_both_run_length_forms_stay_aligned_with_boxes_and_pixels(awkward, loader):
    lefts = set()
    for batch in training_batches(awkward(), loader, 4)[1]:
        targets = batch.targets
        assert targets.labels[:4].tolist() == [2, 1, 2, 2]
        whole = torch.tensor([0.0, 0, *batch.sizes[0][::-1]]).expand(4, 4)
        drawn = mask_targets(targets, torch.arange(4), whole)
        image = batch.images[:1, :1, : batch.sizes[0][0], : batch.sizes[0][1]]
        bright = torch.nn.functional.interpolate(image, (28, 28), mode="nearest-exact")[0, 0] > 25
        assert [bool((mask == bright).all()) for mask in drawn] == [True, True, True, False]
        assert mask_targets(targets, torch.arange(3), targets.boxes[:3]).all()
        lefts.add(round(targets.boxes[0, 0].item()))
    assert lefts == {round(16 * 1066 / 64), round(1066 - 1 - 31 * 1066 / 64)}


def test_the_loaders_agree_on_real_images():
    (_, first), (_, second) = (
        training_batches(shared_data("coco-small"), name, 7) for name in ("dali", "torch")
    )
    for one, other in zip(first, second, strict=True):
        assert one.indices == other.indices
        assert one.sizes == other.sizes
        assert one.targets.counts == other.targets.counts
        torch.testing.assert_close(one.targets[1:], other.targets[1:], rtol=0, atol=0)
        assert (one.images - other.images).abs().mean() < 0.5
        assert one.images.shape[2] % 32 == one.images.shape[3] % 32 == 0


def test_mask_targets_match_polygons_rasterised_for_each_region():
    root = shared_data("coco-small")
    split, batches = training_batches(root, "torch", 7)
    annotations = json.loads((root / "annotations/instances_train2017.json").read_text())[
        "annotations"
    ]
    agreement = []
    for batch in batches:
        image, count = batch.indices[0], batch.targets.counts[0]
        kept = [a for a in annotations if a["image_id"] == split.ids[image] and not a["iscrowd"]]
        ratio = (np.array(batch.sizes[0]) / split.sizes[image])[::-1]
        is_flipped = abs(kept[0]["bbox"][0] * ratio[0] - batch.targets.boxes[0, 0]) > 0.01
        regions = batch.targets.boxes[:count] + torch.tensor([3.0, -2, 6, -4])
        drawn = mask_targets(batch.targets, torch.arange(count), regions)
        for annotation, region, mask in zip(kept, regions.numpy(), drawn.numpy(), strict=True):
            polygons = [
                np.reshape(points, (-1, 2)) * ratio for points in annotation["segmentation"]
            ]
            if is_flipped:
                polygons = [points * [-1, 1] + [batch.sizes[0][1] - 1, 0] for points in polygons]
            scale = 28 / np.maximum(region[2:] - region[:2], 1)
            moved = [((points - region[:2]) * scale).ravel().tolist() for points in polygons]
            agreement.append(
                (oracle.decode(oracle.merge(oracle.frPyObjects(moved, 28, 28))) == mask).mean()
            )
    assert len(agreement) > 20
    assert np.mean(agreement) > 0.99


@pytest.mark.parametrize(
    ("shape", "size"),
    [((480, 640), (800, 1066)), ((640, 427), (1199, 800)), ((200, 640), (417, 1334))],
)
def test_resizing_is_the_references(shape, size):
    assert resized_size(shape, (800, 1333)) == size


@given(st.lists(st.booleans(), min_size=1, max_size=90), st.integers(1, 7))
def test_batches_share_an_orientation_and_epochs_stay_whole(is_portrait, size):
    count = len(is_portrait)
    order = OrientedOrder(count, size, 0, 1, 5, bytes(is_portrait))
    stream = order.between(0, 3 * count * size)
    assert (np.sort(stream.reshape(-1, count)) == np.arange(count)).all()
    kinds = np.array(is_portrait)[stream].reshape(-1, size)
    assert (kinds.any(axis=1) != kinds.all(axis=1)).sum() <= 2 * 3 * size


def test_bad_data_is_named_before_training(cli, awkward, tmp_path):
    awkward(categories=[{"id": 3, "name": "a"}])
    cli(*RUN).refused("category 90", "does not declare")
    awkward(images=[{"id": 1, "height": "tall", "width": 64}])
    cli(*RUN).refused("$.images[0].height")
    (awkward() / "train2017" / "1.jpg").unlink()
    cli(*RUN).refused("1 image that", "1.jpg")
    assert not list((tmp_path / "results").iterdir())


def test_data_check_names_damaged_and_resized_images(cli, awkward):
    root = awkward()
    (root / "val2017" / "2.jpg").write_bytes(b"")
    Image.new("RGB", (48, 64)).save(root / "val2017" / "3.jpg")
    first, second = cli("data", "check", "maskrcnn", "--data=set", "--json").json["problems"]
    assert "2.jpg is damaged" in first
    assert "3.jpg is 48 x 64 pixels" in second


def test_prepared_scenes_equal_the_packaged_ones(cli, tmp_path):
    cli("data", "prepare", "maskrcnn", "--quick", "--out=set")
    shutil.rmtree(tmp_path / "set" / "train2017")
    written, packaged = (open_dataset(root, 80, False)[0].val for root in (tmp_path / "set", None))
    assert all(written.images.read(index) == packaged.images.read(index) for index in range(96))
