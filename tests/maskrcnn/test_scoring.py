import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as oracle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.models.detection.roi_heads import paste_masks_in_image

from support import checker_objections, shared_data
from trainmark.benchmarks.maskrcnn.masks import encode_part, paste


@pytest.fixture
def score(cli, tmp_path):
    truth = shared_data("coco-known-answer/instances_val2014_100.json")

    def call(results):
        (tmp_path / "results.json").write_text(json.dumps(results))
        return cli("evaluate", "maskrcnn", "--data", truth, "--predictions=results.json", "--json")

    return call


def known(kind):
    return json.loads(
        shared_data(f"coco-known-answer/instances_val2014_fake{kind}100_results.json").read_text()
    )


def test_the_known_answers(score):
    assert score(known("bbox")).json["metrics"] == {"box_ap": pytest.approx(0.504581, abs=5e-7)}
    assert score(known("segm")).json["metrics"] == {"mask_ap": pytest.approx(0.319545, abs=5e-7)}
    both = score(known("bbox") + known("segm")).json
    assert both["metrics"] == pytest.approx({"box_ap": 0.504581, "mask_ap": 0.319545}, abs=5e-7)
    assert both["eval_samples"] == 100


def test_no_detections_score_zero_and_foreign_images_are_refused(score):
    assert score([]).json["metrics"] == {"box_ap": 0, "mask_ap": 0}
    score([known("bbox")[0] | {"image_id": 7}]).refused("result 0 has image 7")
    score([known("segm")[0] | {"segmentation": {"size": [2, 2], "counts": [4]}}]).refused(
        "does not cover"
    )


@given(
    st.integers(0, 999), st.integers(0, 3), st.integers(0, 3), st.integers(0, 2), st.integers(0, 2)
)
def test_run_lengths_found_inside_a_box_equal_pycocotools(seed, top, left, below, beside):
    part = np.random.default_rng(seed).random((4, 3)) < 0.7
    whole = np.pad(part, ((top, below), (left, beside))).astype(np.uint8)
    expected = oracle.encode(np.asfortranarray(whole))["counts"].decode()
    assert encode_part(part, top, left, *whole.shape)["counts"] == expected


@pytest.mark.parametrize("box", [[3.2, 4.7, 41.1, 30.3], [0, 0, 63, 47], [60.5, 9, 60.5, 9]])
def test_pasting_equals_torchvisions(box):
    torch.manual_seed(0)
    mask = torch.rand(28, 28)
    expected = (
        paste_masks_in_image(mask[None, None], torch.tensor([box]).float(), (48, 64))[0, 0] > 0.5
    )
    assert (oracle.decode(paste(mask, box, 48, 64)) == expected.numpy()).all()


@pytest.mark.system
def test_a_runs_score_is_what_pycocotools_gives_its_result_files(cli, tmp_path):
    cli("data", "prepare", "maskrcnn", "--quick", "--out=set")
    result = cli(
        "run",
        "maskrcnn",
        "--quick",
        "--data=set",
        "--max-steps=70",
        "--seed=1",
        "--workers=2",
        "--json",
    ).json
    truth = COCO(tmp_path / "set/annotations/instances_val2017.json")
    for kind, name in (("bbox", "box_ap"), ("segm", "mask_ap")):
        evaluation = COCOeval(truth, truth.loadRes(f"{result['run_folder']}/{kind}.json"), kind)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert 0.01 < result["metrics"][name] == pytest.approx(evaluation.stats[0], abs=1e-9)
    assert checker_objections(result["run_folder"], tmp_path) == []
