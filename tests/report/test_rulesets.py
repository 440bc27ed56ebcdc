import json
import shutil
from pathlib import Path

import pytest

from support import shared_data
from trainmark.plan.rulesets import describe_closed_round, is_round_over, known_rulesets

ONE_STEP = ["--quick", "--max-steps=1", "--loader=torch", "--workers=0", "--json"]


def test_each_benchmark_has_its_own_ruleset_and_takes_any_that_holds_it(cli):
    def ruleset(*arguments):
        return cli("plan", *arguments, "--platform=DGXH100", "--json").json["ruleset"]

    for name in ("resnet50", "bert", "maskrcnn"):
        assert ruleset(name) == "3.1.0"
    assert ruleset("llama31_8b") == known_rulesets()[-1]
    assert ruleset("resnet50", "--ruleset=v4.0") == "4.0.0"
    assert ruleset("bert", "--ruleset=5.0.0") == "5.0.0"
    cli("plan", "maskrcnn", "--ruleset=4.0.0").refused("Choose from: 0.7.0", "3.1.0.")
    cli("plan", "squad", "--ruleset=3.1.0").refused("Leave out")
    cli("score", ".", "--ruleset=9").refused("unknown", "6.1.0")


def test_a_batch_beyond_an_earlier_rounds_points_is_not_submittable(cli):
    options = [
        "bert",
        "--platform=DGXH100",
        "--global-batch-size=16384",
        "--clear-caches",
        "--json",
    ]
    reasons = [
        cli("plan", *options, f"--ruleset={ruleset}").json["not_submittable_because"]
        for ruleset in ("3.1.0", "1.0.0")
    ]
    assert reasons[0] == []
    assert "no convergence point" in reasons[1][0]


def test_every_round_but_the_newest_is_over():
    *earlier, newest = known_rulesets()
    assert all(map(is_round_over, earlier))
    assert not is_round_over(newest)
    assert f"run with --ruleset {newest}" in describe_closed_round("5.1.0", ["llama31_8b"])


def test_a_log_names_its_ruleset_and_passes_it_in_either_division(cli, tmp_path):
    options = [*ONE_STEP, "--set=duplicates=1", "--ruleset=5.0.0"]
    run = Path(cli("run", "bert", *options).json["run_folder"])
    text = (run / "mllog.txt").read_text()
    (tmp_path / "bare.txt").write_text(text)
    (score,) = cli("score", "bare.txt", "--json").json["scores"]
    assert score["ruleset"] == "5.0.0"
    assert score["runs"][0]["objections"] == []
    cli("run", "bert", "--resume", run, "--ruleset=3.1.0").refused("ruleset was 5.0.0")


@pytest.mark.parametrize("ruleset", known_rulesets())
def test_any_ruleset_gives_a_time(cli, ruleset):
    (logs,) = shared_data("mlperf-logs").glob("*/results/*/resnet")
    (score,) = cli("score", logs, "--ruleset", ruleset, "--json").json["scores"]
    assert score["unscaled_minutes"] == pytest.approx(13.522, abs=0.001)
    if ruleset in ("3.1.0", "4.0.0", "5.1.0"):
        assert score["valid"] == (ruleset != "5.1.0")


@pytest.mark.system
def test_each_ruleset_gets_a_package_with_the_description_that_it_wants(cli, runs, tmp_path):
    later = shutil.copytree(runs, tmp_path / "later")
    for config in later.glob("*/config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"ruleset": "4.0.0"}))
    (tmp_path / "system.toml").write_text('status = "cloud"')
    options = ["--org=Acme", "--out=out", "--division=open", "--system=system.toml", "--json"]
    packages = cli("package", runs, later, *options).json["packages"]
    assert [package["tree"] for package in packages] == ["out/3.1.0/Acme", "out/4.0.0/Acme"]
    systems = sorted(tmp_path.glob("out/*/Acme/systems/*.json"))
    statuses = [json.loads(file.read_text())["status"] for file in systems]
    assert statuses == ["cloud", "Available cloud"]
