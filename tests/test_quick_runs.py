"""Each quick recipe reaches its target, and the official checker accepts its log."""

import pytest

from support import TRAINMARK, checker_objections, execute

pytestmark = [pytest.mark.system, pytest.mark.minutes(3)]


@pytest.mark.parametrize(
    ("benchmark", "devices"),
    [
        ("maskrcnn", 1),
        *(pytest.param(name, 1, marks=pytest.mark.long) for name in ("bert", "squad", "spark")),
        *(
            pytest.param(name, 2, marks=pytest.mark.long)
            for name in ("resnet50", "bert", "squad", "maskrcnn")
        ),
    ],
)
def test_quick_run(tmp_path, benchmark, devices):
    arguments = ["run", benchmark, "--quick", "--platform=CPU", "--devices", devices, "--seed=1"]
    ran = execute([*TRAINMARK, *arguments, "--json"], cwd=tmp_path, HF_HUB_OFFLINE=1)
    result = ran.json
    assert (ran.code, result["loader"], result["world_size"]) == (0, "dali", devices), ran.err
    assert sum(result["phases_s"].values()) == pytest.approx(result["wall_s"], rel=0.01)
    assert checker_objections(result["run_folder"], tmp_path) == []
    weights = ["--weights", result["run_folder"], "--platform=CPU", "--json"]
    scored = execute([*TRAINMARK, "evaluate", benchmark, *weights], HF_HUB_OFFLINE=1)
    assert scored.json["metrics"] == pytest.approx(result["metrics"], rel=2e-3)


@pytest.mark.minutes(14)
def test_an_installed_wheel_runs_outside_the_checkout(tmp_path, installed_wheel):
    package = next(installed_wheel.glob("lib/*/site-packages/trainmark"))
    ran = execute(
        ["bash", package / "benchmarks/resnet50/run_and_time.sh", "--quick", "--seed=1"],
        cwd=tmp_path,
        TRAINMARK_PYTHON=installed_wheel / "bin/python",
        DGXSYSTEM="CPU",
        CLEAR_CACHES=0,
    )
    assert ran.code == 0, ran.err
    assert ran.out.splitlines()[-1].startswith("RESULT,resnet50,1,")
    assert checker_objections(tmp_path / "results/run_0", tmp_path) == []
