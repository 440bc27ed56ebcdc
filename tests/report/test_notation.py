"""Readers see no Python notation, also of runs that stored it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainmark.records.upgrades import from_python_notation, upgrade_departures
from trainmark.wording import format_value

PYTHON = re.compile(r"""[{}\[\]]|'\w+'|\b(True|False|None)\b|\(\d+,""")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple) | st.dictionaries(st.sampled_from("abc"), inner)
    ),
    max_leaves=4,
)


def reworded(sentence):
    (departure,) = upgrade_departures(None, [sentence])
    return departure.sentence


@settings(max_examples=30)
@given(VALUES, st.text(" is,not{}[]'1", max_size=20))
def test_a_stored_value_reads_like_a_new_one(value, text):
    assert from_python_notation(str(value)) == format_value(value)
    assert reworded(f"the data is not {text}") == f"the data is not {text}"


@pytest.mark.parametrize(
    ("setting", "stored", "reason"),
    [
        (
            "targets.box_ap=0.08",
            "targets is {'box_ap': 0.08, 'mask_ap': 0.339}, "
            "not {'box_ap': 0.377, 'mask_ap': 0.339}",
            "targets is box_ap 0.08 and mask_ap 0.339, not box_ap 0.377 and mask_ap 0.339",
        ),
        ("max_grad_norm=2", "max_grad_norm is 2.0, not None", "max_grad_norm is 2.0, not none"),
        (
            "engine.epoch_checkpoints=true",
            "engine.epoch_checkpoints is True, not False",
            "engine.epoch_checkpoints is true, not false",
        ),
        (
            "reference_points=[]",
            "reference_points is (), not (Point(global_batch_size=8),)",
            "reference_points is changed",
        ),
    ],
)
def test_a_reason_is_in_plain_words(cli, setting, stored, reason):
    plan = ["plan", "maskrcnn", "--platform=DGXH100", f"--set={setting}"]
    assert reason in cli(*plan, "--json").json["not_submittable_because"]
    assert reworded(stored) == reason
    assert not PYTHON.findall(cli(*plan).out)


def test_old_runs_are_scored_and_reported_in_plain_words(cli, runs, tmp_path):
    for path in runs.glob("*/result.json"):
        old = {"not_submittable_because": ["targets is {'top1': 0.9}, not {'top1': 0.75}"]}
        path.write_text(json.dumps(json.loads(path.read_text()) | old))
    cli("report", runs, "--out=report.md")
    refusal = cli("package", runs, "--org=A", "--out=out").err
    for text in (cli("score", runs).out, (tmp_path / "report.md").read_text(), refusal):
        assert "targets is top1 0.9, not top1 0.75" in text
        assert not PYTHON.findall(re.sub(r"### Commands.*", "", text, flags=re.S))
