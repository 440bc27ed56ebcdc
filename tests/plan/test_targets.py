"""A target on `loss` is never taken for a floor unless the manifest says so."""

import tarfile
from pathlib import Path

import pytest

from record_release import ARCHIVES, RECORDED_IN
from trainmark import InputError
from trainmark.plan.benchmarks import find_benchmark

FIX = 'better = { loss = "less" }'
STORED = "runs/line/run_0"


@pytest.fixture
def old_line(cli, tmp_path):
    """Unpack the first release's `line`, whose manifest has no `better`, and a run of it."""
    with tarfile.open(ARCHIVES[0]) as archive:
        members = [member for member in archive if "/line/" in member.name]
        archive.extractall(tmp_path, members, filter="data")
    config = Path(STORED, "config.json")
    config.write_text(config.read_text().replace(str(RECORDED_IN), str(tmp_path)))
    return "./line"


def test_a_new_run_is_refused_until_the_manifest_says_which_way_is_better(cli, old_line):
    cli("plan", old_line).refused(FIX)
    cli("run", old_line).refused(FIX)
    assert not Path("results").exists()
    assert cli("plan", old_line, "--set=targets={}").code == 0
    manifest = Path(old_line, "benchmark.toml")
    manifest.write_text(f"{FIX}\n{manifest.read_text()}")
    assert cli("plan", old_line, "--json").json["better"] == {"loss": "less"}


def test_a_stored_run_is_reported_and_trains_on_to_its_ceiling(cli, old_line):
    assert cli("report", STORED, "--out=report.md").code == 0
    assert "line" in Path("report.md").read_text()
    assert len(cli("score", STORED, "--json").json["scores"]) == 1
    # A resumed run stores its plan again, which must keep the ceiling.
    resume = ["run", old_line, f"--resume={STORED}", "--json"]
    assert cli(*resume, "--max-steps=4").json["status"] == "not_converged"
    result = cli(*resume, "--max-steps=250").json
    assert result["status"] == "success"
    assert result["metrics"]["loss"] <= 0.001


def test_a_recipe_that_is_not_told_the_direction_does_not_guess():
    recipe = find_benchmark("llama31_8b").recipe(quick=False)
    with pytest.raises(InputError, match="more or less"):
        recipe.meets_targets({"loss": 11.0})
