"""COCO as labelling tools export it."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as oracle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from support import log_events
from trainmark import InputError
from trainmark.benchmarks.maskrcnn.coco import read_document
from trainmark.benchmarks.maskrcnn.data import open_dataset
from trainmark.benchmarks.maskrcnn.masks import RunLengths, checked

SIZE = (48, 64)
COCO_LAYOUT = ("annotations/instances_{}2017.json", "{}2017")
RUN = ["run", "maskrcnn", "--quick", "--data=set", "--max-steps=1", "--global-batch-size=2"]


def outline(x, y):
    return [[x, y, x + 20, y, x + 20, y + 16, x, y + 16]]


def encoded(x, y):
    mask = oracle.merge(oracle.frPyObjects(outline(x, y), *SIZE))
    return {"size": list(SIZE), "counts": mask["counts"].decode()}


def document(ids=(1, 2), image=(), annotation=(), name="{}.jpg"):
    images = [
        {"id": key, "file_name": name.format(n), "height": 48, "width": 64, **dict(image)}
        for n, key in enumerate(ids)
    ]
    shared = {"category_id": 1, "bbox": [4, 4, 20, 16], "area": 320, "iscrowd": 0}
    shared |= {"segmentation": outline(4, 4), **dict(annotation)}
    annotations = [{"id": n + 1, "image_id": key, **shared} for n, key in enumerate(ids)]
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "a"}]}


def write(contents, layout=COCO_LAYOUT, splits=("train", "val"), **saving):
    for split in splits:
        annotations, folder = (Path("set", name.format(split)) for name in layout)
        for path in (annotations.parent, folder):
            path.mkdir(parents=True, exist_ok=True)
        annotations.write_text(json.dumps(contents))
        for number in range(len(contents["images"])):
            Image.new("RGB", SIZE[::-1], split[0] == "v").save(folder / f"{number}.jpg", **saving)
    return Path("set")


def results(ids=(1, 2), shifts=(0, 0)):
    return [
        {
            "image_id": key,
            "category_id": 1,
            "score": 0.5,
            "bbox": [4 + shift, 4, 20, 16],
            "segmentation": encoded(4 + shift, 4),
        }
        for key, shift in zip(ids, shifts, strict=True)
    ]


@pytest.fixture
def score(cli):
    def call(truth, found, *options):
        Path("truth.json").write_text(json.dumps(truth))
        Path("found.json").write_text(json.dumps(found))
        files = ["--data=truth.json", "--predictions=found.json"]
        return cli("evaluate", "maskrcnn", *files, "--json", *options)

    return call


@pytest.mark.parametrize(
    ("layout", "splits", "name"),
    [
        (("{}/_annotations.coco.json", "{}"), ("train", "valid"), "{}.jpg"),
        (("annotations/instances_{}.json", "images/{}"), ("Train", "Validation"), "{}.jpg"),
        (("{}/labels.json", "{}/data"), ("train", "validation"), "{}.jpg"),
        (("{}/result.json", "{}/images"), ("train", "val"), "images\\{}.jpg"),
        ((COCO_LAYOUT[0], "{}2017/images"), ("train", "val"), "images\\{}.jpg"),
        (("{}.json", "{}"), ("train", "val"), "C:\\Users\\a\\{}.jpg"),
    ],
)
def test_layouts_and_windows_names(cli, layout, splits, name):
    data, _ = open_dataset(write(document(name=name), layout, splits), 80, with_train=True)
    for split, opened in zip(splits, (data.train, data.val), strict=True):
        folder = f"set/{layout[1].format(split)}"
        names = [opened.images.name(n) for n in range(len(opened))]
        assert names == [f"{folder}/{n}.jpg" for n in "01"]


@pytest.mark.parametrize("ids", [("b", "a", "c10"), (30, -2, 7)])
def test_any_ids_score_as_in_pycocotools(score, ids):
    found = results(ids, shifts=(0, 30, 3))
    scored = score(document(ids), found).json["metrics"]
    truth = COCO("truth.json")
    for kind, name in (("bbox", "box_ap"), ("segm", "mask_ap")):
        evaluation = COCOeval(truth, truth.loadRes("found.json"), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert 0 < scored[name] == pytest.approx(evaluation.stats[0])


@pytest.mark.parametrize(
    "truth",
    [
        document(image={"width": None, "height": None}),
        document(image={"width": 0}, annotation={"segmentation": encoded(4, 4), "bbox": []}),
        document(ids=("1", 2.0), annotation={"bbox": [], "iscrowd": None}),
    ],
)
def test_what_a_file_leaves_out_is_taken_from_its_masks(score, truth):
    assert score(truth, results()).json["metrics"] == pytest.approx({"box_ap": 1, "mask_ap": 1})


def test_annotations_are_read_as_utf_8_and_other_text_is_refused_for_that_cause(tmp_path):
    def read(encoding, licence="", category="a"):
        contents = document() | {"licenses": [{"name": licence}]}
        contents["categories"][0]["name"] = category
        text = json.dumps(contents, ensure_ascii=False)
        (tmp_path / "truth.json").write_text(text, encoding=encoding)
        return read_document(tmp_path / "truth.json")

    assert read("utf-8-sig", category="Kühe").categories[0].name == "Kühe"
    assert read("cp1252", licence="© Société") == read("utf-8")
    for unreadable in ({"encoding": "utf-16"}, {"encoding": "cp1252", "category": "Kühe"}):
        with pytest.raises(InputError, match="save it as UTF-8"):
            read(**unreadable)


def test_a_run_measures_unsized_images_and_writes_their_own_ids(cli):
    write(document(ids=("b", "a"), image={"width": None, "height": None}))
    assert open_dataset(Path("set"), 80, True)[0].train.sizes.tolist() == [[48, 64]] * 2
    ran = cli(*RUN, "--set=num_classes=1", "--workers=0", "--json").json
    found = json.loads(Path(ran["run_folder"], "bbox.json").read_text())
    assert {result["image_id"] for result in found} == {"a", "b"}


def test_painted_masks_that_are_marked_as_crowds(cli, score):
    painted = document(annotation={"iscrowd": 1, "segmentation": encoded(4, 4)})
    write(painted)
    way_out = "crowds_are_instances=true"
    cli("data", "check", "maskrcnn", "--data=set").refused("All 2 annotations", way_out)
    score(painted, results()).refused(way_out)
    scored = score(painted, results(), "--set", way_out).json
    assert scored["metrics"]["mask_ap"] == pytest.approx(1)


def test_boxes_alone_have_no_mask_score(cli, score):
    boxes = document(annotation={"segmentation": []})
    scored = score(boxes, results())
    assert scored.json["metrics"] == {"box_ap": pytest.approx(1)}
    assert "no masks" in scored.err
    write(boxes)
    assert "no masks" in cli("data", "check", "maskrcnn", "--data=set").out
    cli(*RUN).refused("targets={box_ap=")
    ran = cli(*RUN, "--set=targets={box_ap=0.5}", "--workers=0", "--json").json
    assert list(ran["metrics"]) == ["box_ap"]
    assert list(log_events(ran["run_folder"], "eval_accuracy")[0]["value"]) == ["BBOX"]


def test_rotated_photos_are_counted_and_named(cli):
    rotation = Image.Exif()
    rotation[0x0112] = 3
    write(document())
    write(document(), splits=["val"], exif=rotation)
    checked = cli("data", "check", "maskrcnn", "--data=set", "--json").json
    assert checked["images_with_exif_rotation"] == 2
    assert "val2017/1.jpg" in checked["warnings"][-1]


@given(st.integers(0, 9999), st.integers(1, 400))
def test_run_lengths_pass_whole_or_as_a_bytes_repr_and_never_cut(seed, height):
    rows = np.random.default_rng(seed).random((1, 30)) < 0.5
    pixels = np.repeat(rows, height, axis=0) & (np.arange(height)[:, None] % 7 > seed % 5 - 2)
    counts = oracle.encode(np.asfortranarray(pixels, np.uint8))["counts"]
    for text in (counts.decode(), str(counts)):
        assert checked(RunLengths(pixels.shape, text), pixels.shape, "").counts == counts.decode()
    for text in (counts.decode()[:-1], counts.decode() + "P", f"é{counts.decode()}"):
        with pytest.raises(InputError):
            checked(RunLengths(pixels.shape, text), pixels.shape, "")


def test_damaged_run_lengths_are_named(score):
    damaged = {"size": list(SIZE), "counts": encoded(4, 4)["counts"][:-2]}
    score(document(), [results()[0] | {"segmentation": damaged}]).refused("result 0")
    score(document(annotation={"segmentation": damaged}), results()).refused("annotation 1")
