"""Each quick recipe reaches its target, and the official checker accepts its log."""

import os
from pathlib import Path

import pytest

from support import ROOT, TRAINMARK, checker_objections, execute, losses

pytestmark = [pytest.mark.system, pytest.mark.minutes(3)]


@pytest.mark.parametrize(
    ("benchmark", "devices"),
    [
        pytest.param("resnet50", 1, marks=pytest.mark.minutes(9)),
        ("maskrcnn", 1),
        pytest.param("bert", 1, marks=pytest.mark.long),
        pytest.param("squad", 1, marks=pytest.mark.long),
        pytest.param("spark", 1, marks=pytest.mark.long),
        pytest.param("resnet50", 2, marks=pytest.mark.long),
        pytest.param("bert", 2, marks=pytest.mark.long),
        pytest.param("squad", 2, marks=pytest.mark.long),
        pytest.param("maskrcnn", 2, marks=pytest.mark.long),
    ],
)
def test_quick_run(tmp_path, benchmark, devices):
    arguments = ["run", benchmark, "--quick", "--platform=CPU", "--devices", devices, "--seed=1"]
    ran = execute([*TRAINMARK, *arguments, "--json"], cwd=tmp_path, HF_HUB_OFFLINE=1)
    result = ran.json
    assert ran.code == 0, ran.err
    assert result["loader"] == "dali"
    assert result["world_size"] == devices
    assert sum(result["phases_s"].values()) == pytest.approx(result["wall_s"], rel=0.01)
    assert checker_objections(result["run_folder"], tmp_path) == []
    weights = ["--weights", result["run_folder"], "--platform=CPU", "--json"]
    scored = execute([*TRAINMARK, "evaluate", benchmark, *weights], HF_HUB_OFFLINE=1)
    assert scored.json["metrics"] == pytest.approx(result["metrics"], rel=2e-3)
    if benchmark == "maskrcnn":
        # Only a trained detector finds enough to show whether padding moves its score.
        alone = execute([*TRAINMARK, "evaluate", benchmark, *weights, "--set=eval_batch_size=1"])
        assert alone.json["metrics"] == pytest.approx(scored.json["metrics"], rel=1e-4)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.long)])
def test_llamas_quick_run(tmp_path, devices):
    arguments = ["run", "llama31_8b", "--quick", "--platform=CPU", "--devices", devices, "--seed=1"]
    ran = execute([*TRAINMARK, *arguments, "--json"], cwd=tmp_path, HF_HUB_OFFLINE=1)
    assert ran.code == 0, ran.err
    assert ran.json["world_size"] == devices
    assert sum(ran.json["phases_s"].values()) == pytest.approx(ran.json["wall_s"], rel=0.01)


@pytest.mark.parametrize("devices", [pytest.param(1, marks=pytest.mark.long), 2])
def test_loras_quick_run_reaches_its_target_and_resumes_exactly(tmp_path, devices):
    def run(*options):
        command = [*TRAINMARK, "run", "llama2_70b_lora", "--json", *options]
        return execute(command, cwd=tmp_path, HF_HUB_OFFLINE=1)

    quick = ["--quick", "--platform=CPU", "--devices", devices, "--seed=1"]
    whole = run(*quick)
    assert whole.code == 0, whole.err
    assert whole.json["world_size"] == devices
    assert sum(whole.json["phases_s"].values()) == pytest.approx(whole.json["wall_s"], rel=0.01)

    stopped = run(*quick, "--max-steps=40", "--out=stopped").json
    assert stopped["status"] == "not_converged"
    resumed = run("--resume", stopped["run_folder"], "--max-steps=160").json
    assert resumed["status"] == "success"
    assert resumed["metrics"] == whole.json["metrics"]
    assert losses(resumed["run_folder"]) == losses(whole.json["run_folder"])


@pytest.mark.xdist_group("wheel")
def test_an_installed_wheel_runs_outside_the_checkout(tmp_path, installed_wheel):
    package = next(installed_wheel.glob("lib/*/site-packages/trainmark"))
    one_step = ["--quick", "--seed=1", "--max-steps=1", "--model=resnet18", "--set=targets.top1=0"]
    ran = execute(
        ["bash", package / "benchmarks/resnet50/run_and_time.sh", *one_step],
        cwd=tmp_path,
        TRAINMARK_PYTHON=installed_wheel / "bin/python",
        DGXSYSTEM="CPU",
        CLEAR_CACHES=0,
    )
    assert ran.code == 0, ran.err
    assert ran.out.splitlines()[-1].startswith("RESULT,resnet50,1,")
    assert checker_objections(tmp_path / "results/run_0", tmp_path) == []


@pytest.mark.xdist_group("wheel")
def test_the_wheel_holds_every_file_of_the_package(installed_wheel):
    def files_in(package):
        found = (
            Path(top, name)
            for top, _, names in os.walk(package, followlinks=True)
            for name in names
        )
        return {path.relative_to(package) for path in found if path.suffix != ".pyc"}

    installed = next(installed_wheel.glob("lib/*/site-packages/trainmark"))
    assert files_in(ROOT / "src/trainmark") - files_in(installed) == set()
