"""Plans for each platform, and simulated full runs before the official checkers."""

import json
import math
import shutil
import sys
from importlib import resources
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainmark
from support import execute, shared_data
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.plan.weak_scaling import plan_for
from trainmark.records.reader import read_log
from trainmark.report import mlperf_checkers
from trainmark.train.observers.events import Evaluated, Moment, RunStart
from trainmark.train.observers.mllog import MLLog

PLATFORMS = ["DGXA100", "DGXH100", "DGXH200", "DGXB200", "MI300X"]
RULES = resources.files("mlperf_logging") / "rcp_checker/training_6.1.0/rcps_llama31_8b.json"
POINTS = {point["BS"]: point for point in json.loads(RULES.read_text()).values()}


def llama_plan(platform="DGXH100", **options):
    return resolve("llama31_8b", Options(platform=platform, clear_caches=True, **options))


@pytest.mark.parametrize("batch", POINTS)
def test_each_convergence_point_has_the_references_hyperparameters(batch):
    recipe, theirs = llama_plan(global_batch_size=batch).recipe, POINTS[batch]["Hyperparams"]
    assert recipe.learning_rate == theirs["opt_base_learning_rate"]
    assert recipe.warmup_samples == theirs["opt_learning_rate_warmup_samples"]


def test_the_learning_rate_warms_up_and_falls_to_a_tenth():
    recipe = llama_plan(global_batch_size=32).recipe
    schedule = recipe.schedule(1)
    steps = (0, 127, 128, 128 + (1_200_000 - 128) // 2, 1_200_000)
    expected = [8e-4 / 129, 8e-4 * 128 / 129, 8e-4, 4.4e-4, 8e-5]
    assert [recipe.learning_rate_at(step, schedule) for step in steps] == pytest.approx(expected)
    assert llama_plan(global_batch_size=40).recipe.schedule(1).evaluation_steps[:2] == (308, 616)


@given(st.sampled_from(PLATFORMS), st.integers(1, 64))
def test_any_number_of_nodes_gets_a_closed_plan_that_fits(platform, nodes):
    plan = llama_plan(platform, nodes=nodes)
    recipe, groups = plan.recipe, 8 * nodes // plan.recipe.context_parallelism
    assert recipe.global_batch_size == plan.batch_size * plan.accumulation * groups
    assert plan.not_submittable_because == ()
    assert 16 <= recipe.global_batch_size <= 128
    assert 8 % recipe.context_parallelism == 0
    assert 8 * nodes % recipe.shard_devices == 0
    assert plan.layout.memory_gb < plan.platform.memory_gb
    if platform != "DGXA100":
        assert recipe.recomputed_layers == 0
        assert recipe.shard_devices == 8


@pytest.mark.parametrize(("nodes", "published"), [(1, 16), (8, 32), (16, 64)])
def test_the_chosen_batch_is_one_that_submitters_chose(nodes, published):
    assert llama_plan("DGXH200", nodes=nodes).recipe.global_batch_size == published


def test_what_the_user_pins_is_kept_or_refused(cli):
    pinned = llama_plan(nodes=4, global_batch_size=16)
    assert pinned.recipe.context_parallelism == 2
    assert pinned.batch_size == 1
    command = ["plan", "llama31_8b", "--platform=DGXH100"]
    cli(*command, "--set=context_parallelism=3").refused("1, 2, 4, 8")
    cli(*command, "--set=shard_devices=3").refused("does not divide")
    cli(*command, "--set=engine.zero=true").refused("engine.zero")
    cli(*command, "--model=llama-2b").refused("no size of Llama")
    cli(*command, "--nodes=129").refused("no convergence point")
    assert "leave the batch" in cli(*command, "--batch-size=8").out


@pytest.mark.parametrize(
    ("options", "fitting"),
    [(["DGXH100", "--devices=1"], "llama-3b"), (["P100"], "llama-400m"), (["DGX1"], "llama-1b")],
)
def test_small_gpus_are_told_a_size_that_fits(cli, options, fitting):
    command = ["plan", "llama31_8b", "--platform", *options]
    assert f"a size that fits: --model {fitting}." in cli(*command).out
    assert "Warning" not in cli(*command, "--model", fitting).out


def test_accept_takes_the_largest_size_that_fits_each_gpu_or_group_of_nodes():
    alone = plan_for("llama31_8b", Options(platform="DGXH100"))
    nodes = plan_for("llama31_8b", Options(platform="DGXH100"), 4, 8)
    assert alone.recipe.model == "llama-3b"
    assert nodes.recipe.model == "llama-8b"
    assert nodes.recipe.global_batch_size == 32
    assert nodes.recipe.shard_devices == 8


def simulate(plan, path, seed, samples):
    """Write the log of a run that reaches the target after `samples`, at ten a second."""

    def moment(step):
        seen = step * plan.recipe.global_batch_size
        return Moment(step, plan.recipe.epoch_number(step, schedule), seen, 0, 9000 + 100 * seen)

    schedule, log, step = plan.schedule(plan.recipe.train_samples), MLLog(path, plan), 0
    log.run_started(RunStart(seed, schedule, 1024, True, True, 1000, 9000, moment(0)))
    for last in schedule.evaluation_steps:
        log.block_started(moment(step), moment(last).epoch)
        step, scores = last, {"loss": 3.3 * samples / moment(last).samples}
        log.evaluated(Evaluated(moment(step).time_ms, moment(step), scores, 1024))
        if plan.meets_targets(scores):
            break
    log.run_stopped(moment(step), SimpleNamespace(status="success"))
    log.close()
    return read_log(path)


def reference_samples(plan):
    """Return the samples that ten reference runs needed at the next larger batch."""
    batch = min(size for size in POINTS if size >= plan.recipe.global_batch_size)
    return sorted(POINTS[batch]["Epochs to converge"])[1::2][:10]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_simulated_runs_of_each_config_pass_the_official_checkers(platform, tmp_path):
    for nodes in (1, 2, 3, 4, 8, 12, 16, 32, 64):
        plan = llama_plan(
            platform, nodes=nodes, precision="fp8" if "H" in platform and nodes > 8 else None
        )
        samples = enumerate(reference_samples(plan))
        logs = [simulate(plan, tmp_path / "log", seed, each) for seed, each in samples]
        assert logs[0].ruleset == "6.1.0"
        assert mlperf_checkers.compliance_objections(logs[0]) == []
        assert mlperf_checkers.check_convergence(logs).passed, nodes
    too_soon = [simulate(plan, tmp_path / "log", seed, 100_000) for seed in range(10)]
    assert not mlperf_checkers.check_convergence(too_soon).passed


def ten_runs(root, ruleset):
    """Write run folders with a real run's system, and a simulated config, log and result."""
    (real,) = trainmark.run(
        "llama31_8b", quick=True, platform="CPU", max_steps=1, out=root / "real"
    )
    plan = llama_plan(nodes=16, ruleset=ruleset)
    for seed, samples in enumerate(reference_samples(plan)):
        folder = root / "ten" / f"run_{seed}"
        folder.mkdir(parents=True)
        shutil.copy(f"{real.run_folder}/system.json", folder)
        simulate(plan, folder / "mllog.txt", seed, samples)
        closed = {"status": "success", "submittable": True, "not_submittable_because": []}
        (folder / "result.json").write_text(real.replace(**closed).model_dump_json())
        (folder / "config.json").write_text(json.dumps(plan.describe(), default=str))
    return root / "ten"


@pytest.mark.system
@pytest.mark.parametrize("ruleset", ["6.1.0", "5.1.0"])
def test_a_set_of_ten_passes_the_official_package_checker(cli, tmp_path, ruleset):
    runs = ten_runs(tmp_path, ruleset)
    made = cli("package", runs, "--org=Acme", "--out=out", "--json").json
    assert made["ruleset"] == ruleset
    assert made["division"] == "closed"
    checker = [sys.executable, "-m", "mlperf_logging.package_checker", made["tree"], "training"]
    ran = execute([*checker, ruleset], cwd=tmp_path)
    assert "FOUND NO ERRORS" in ran.out + ran.err
    (system,) = (tmp_path / "out/Acme/systems").iterdir()
    assert json.loads(system.read_text())["status"] == "Available on-premise"
    (script,) = tmp_path.glob("out/Acme/benchmarks/*/implementations/DGX*/run_and_time.sh")
    assert f"--ruleset={ruleset}" in script.read_text()


def test_amds_logs_get_their_official_score(cli):
    logs = shared_data("llama-logs")
    (score,) = cli("score", logs, "--ruleset=5.1.0", "--json").json["scores"]
    assert score["valid"]
    assert math.isclose(score["minutes"], 99.7085435363)
    (score,) = cli("score", logs, "--json").json["scores"]
    assert not score["valid"]
    assert "--ruleset" in score["problems"][0]


def test_an_open_log_is_blamed_only_for_its_own_faults(cli):
    options = ["llama31_8b", "--quick", "--max-steps=1", "--set=targets.loss=9", "--json"]
    run = cli("run", *options).json["run_folder"]
    ran = cli("score", "--check", run)
    assert ran.code == 0
    assert "takes no open run" in ran.out
    assert cli("score", "--check", run, "--ruleset=5.1").code == 0
    log = Path(run, "mllog.txt")
    log.write_text(log.read_text().replace("micro_batch_size", "other"))
    assert cli("score", "--check", run).code == 1
