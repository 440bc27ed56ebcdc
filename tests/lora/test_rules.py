"""The recipe beside MLPerf's rules, and simulated full runs before the official checkers."""

import json
import shlex
import shutil
import sys
from importlib import resources
from types import SimpleNamespace

import pytest

import trainmark
from support import ROOT, execute
from trainmark.plan.departures import DepartureCode
from trainmark.plan.estimates import reference_mean
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.records.reader import read_log
from trainmark.report import mlperf_checkers
from trainmark.train.observers.events import Evaluated, Moment, RunStart
from trainmark.train.observers.mllog import MLLog

NAME = "llama2_70b_lora"
RULESETS = ["4.0.0", "4.1.0", "5.0.0", "5.1.0", "6.0.0", "6.1.0"]
CONFIGS = sorted(path.stem for path in (ROOT / "benchmarks" / NAME / "configs").glob("*.toml"))
MS_PER_SAMPLE = 500


def points_of(ruleset):
    rules = resources.files("mlperf_logging") / f"rcp_checker/training_{ruleset}/rcps_{NAME}.json"
    return {point["BS"]: point for point in json.loads(rules.read_text()).values()}


POINTS = points_of("6.1.0")


def lora_plan(platform="DGXH100", **options):
    return resolve(NAME, Options(platform=platform, clear_caches=True, **options))


def simulate(plan, path, seed, samples):
    """Write the log of a run that meets its target after `samples`, or never if that is None."""

    def moment(step):
        seen = step * plan.recipe.global_batch_size
        epoch = plan.recipe.epoch_number(step, schedule)
        return Moment(step, epoch, seen, 0, 9000 + MS_PER_SAMPLE * seen)

    schedule, log, step = plan.schedule(plan.recipe.train_samples), MLLog(path, plan), 0
    is_closed, status = not plan.departures, "not_converged"
    log.run_started(RunStart(seed, schedule, 173, is_closed, True, 1000, 9000, moment(0)))
    if plan.departures:
        log.departures_found(plan.departures)
    for last in schedule.evaluation_steps:
        log.block_started(moment(step), moment(last).epoch)
        has_arrived = samples is not None and moment(last).samples >= samples
        step, scores = last, {"loss": plan.recipe.targets["loss"] + (0 if has_arrived else 0.01)}
        log.evaluated(Evaluated(moment(step).time_ms, moment(step), scores, 173))
        if plan.meets_targets(scores):
            status = "success"
            break
    log.run_stopped(moment(step), SimpleNamespace(status=status))
    log.close()
    return read_log(path)


def simulate_set(plan, folder, lengths):
    """Write a log for each length, filed as in a submission."""
    (folder / NAME).mkdir(exist_ok=True)
    paths = (folder / NAME / f"result_{seed}.txt" for seed in range(len(lengths)))
    return [simulate(plan, path, seed, lengths[seed]) for seed, path in enumerate(paths)]


def reference_samples(plan):
    """Return the samples that ten reference runs needed at this batch, or at the next larger."""
    points = points_of(plan.benchmark.manifest.ruleset)
    batch = min(size for size in points if size >= plan.recipe.global_batch_size)
    return sorted(points[batch]["samples to converge"])[1::2][:10]


def score_of(cli, folder):
    (score,) = cli("score", folder, "--json").json["scores"]
    return score


@pytest.mark.parametrize("batch", POINTS)
def test_each_convergence_point_has_the_references_hyperparameters(batch):
    recipe, theirs = lora_plan(global_batch_size=batch).recipe, POINTS[batch]["Hyperparams"]
    assert recipe.learning_rate == theirs["opt_base_learning_rate"]
    assert recipe.training_steps == theirs["max_steps"]
    assert recipe.warmup_share == theirs["opt_learning_rate_warmup_epochs"]
    assert recipe.max_grad_norm == theirs["opt_max_grad_norm"]
    assert (recipe.lora_rank, recipe.lora_alpha) == (theirs["lora_r"], theirs["lora_alpha"])


@pytest.mark.parametrize(("batch", "samples"), [(8, 3179), (16, 4032), (32, 6037), (128, 11_264)])
def test_a_plan_expects_the_references_mean_to_converge(batch, samples):
    mean = reference_mean(lora_plan(global_batch_size=batch), 3901)
    assert (mean.steps - 1) * batch < samples <= mean.steps * batch
    assert not mean.is_out_of_reach


@pytest.mark.system
@pytest.mark.parametrize(("share", "steps"), [(0, 1024), (0.01, 1024), (0.1, 800)])
def test_each_learning_rate_is_that_of_the_references_trainer(share, steps):
    import torch

    optimization = pytest.importorskip("transformers.optimization")
    recipe = lora_plan(settings={"warmup_share": share, "training_steps": steps}).recipe
    schedule = recipe.schedule(3901)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=4e-4)
    warmup = {0: 0, 0.01: 11, 0.1: 80}[share]
    theirs = optimization.get_cosine_schedule_with_warmup(optimizer, warmup, steps)
    for step in range(steps):
        assert recipe.learning_rate_at(step, schedule) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("batch", "published"),
    [
        (8, [1536, 1920]),
        (9, [1548, 1935]),
        (16, [1920, 2304]),
        (32, [2688, 3072]),
        (48, [3456, 3840]),
        (64, [4224, 4608]),
        (72, [5184, 5616]),
        (128, [7296, 7680]),
    ],
)
def test_the_first_evaluations_fall_where_the_published_logs_have_them(batch, published, tmp_path):
    plan = lora_plan(nodes=batch, global_batch_size=batch)
    log = simulate(plan, tmp_path / "log", 0, published[1])
    assert [event.metadata["samples_count"] for event in log.all("eval_accuracy")] == published


def test_the_log_has_each_value_that_the_reference_logs(tmp_path):
    simulate(lora_plan(), tmp_path / "log", 7, 3072)
    lines = (tmp_path / "log").read_text().splitlines()
    events = (json.loads(line.removeprefix(":::MLLOG ")) for line in lines)
    logged = {event["key"]: event["value"] for event in events}
    reference = {
        "submission_benchmark": NAME,
        "submission_division": "closed",
        "global_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "train_samples": 3901,
        "seed": 7,
        "opt_base_learning_rate": 4e-4,
        "opt_learning_rate_warmup_factor": 0,
        "opt_learning_rate_training_steps": 1024,
        "opt_adamw_weight_decay": 1e-4,
        "opt_gradient_clip_norm": 0.3,
        "lora_alpha": 32,
        "lora_rank": 16,
    }
    assert {key: logged.get(key) for key in reference} == reference


@pytest.mark.parametrize("ruleset", RULESETS)
def test_simulated_runs_pass_each_ruleset_that_has_the_benchmark(cli, ruleset, tmp_path):
    plan = lora_plan(ruleset=ruleset)
    simulate_set(plan, tmp_path, reference_samples(plan))
    score = score_of(cli, tmp_path / NAME)
    assert (score["ruleset"], score["division"], score["problems"]) == (ruleset, "closed", [])
    assert [run["objections"] for run in score["runs"]] == [[]] * 10
    assert score["convergence"]["passed"]


def test_a_ruleset_without_the_benchmark_is_refused(cli):
    cli("plan", NAME, "--platform=DGXH100", "--ruleset=3.1").refused(*RULESETS)


@pytest.mark.parametrize("platform", [name for name in CONFIGS if name != "CPU"])
def test_each_config_makes_a_compliant_log_on_any_number_of_nodes(platform, tmp_path):
    for nodes in (1, 3, 16, 128):
        log = simulate(lora_plan(platform, nodes=nodes), tmp_path / "log", 0, 4000)
        assert log.value("submission_division") == "closed", log.departures
        assert mlperf_checkers.compliance_objections(log) == []


@pytest.mark.parametrize(
    ("batch", "too_few", "enough"),
    # The point at 32 is pruned, so the checker interpolates there, far below its mean of 6,037.
    [(8, 2688, 3072), (16, 3456, 3840), (32, 4608, 4992), (64, 6528, 6912), (128, 10_368, 10_752)],
)
def test_the_convergence_check_counts_the_logged_samples(batch, too_few, enough, tmp_path):
    plan = lora_plan(global_batch_size=batch)
    early = mlperf_checkers.check_convergence(simulate_set(plan, tmp_path, [too_few] * 10))
    assert not early.passed
    assert "faster than the reference allows" in early.message
    accepted = mlperf_checkers.check_convergence(simulate_set(plan, tmp_path, [enough] * 10))
    assert accepted.passed
    means = {8: 3179, 16: 4032, 32: 5065, 64: 7131, 128: 11_264}
    assert accepted.scaling == pytest.approx(means[batch] / enough, rel=2e-4)


def test_one_of_ten_runs_may_fail_and_two_may_not(cli, tmp_path):
    simulate_set(lora_plan(), tmp_path, [None, 3072, *[3456] * 8])
    score = score_of(cli, tmp_path / NAME)
    assert score["valid"]
    assert score["minutes"] == pytest.approx(3456 * MS_PER_SAMPLE / 60e3)
    simulate_set(lora_plan(), tmp_path, [None, None, *[3456] * 8])
    score = score_of(cli, tmp_path / NAME)
    assert (score["valid"], score["minutes"]) == (False, None)


@pytest.mark.parametrize(
    ("precision", "layout", "linear", "sent"),
    [
        ("fp8", {"shard_devices": 8}, "fp8", "fp8"),
        ("fp8", {"shard_devices": 1, "context_parallelism": 1}, "fp8", "fp32"),
        ("fp8", {"shard_devices": 1, "context_parallelism": 2}, "fp8", "bfloat16"),
        ("fp8", {"shard_devices": 1, "narrow_exchange": True}, "fp8", "bfloat16"),
        ("bf16", {"shard_devices": 8}, "bfloat16", "bfloat16"),
    ],
)
def test_the_log_tells_the_lowest_precisions(precision, layout, linear, sent, tmp_path):
    plan = lora_plan("B300", precision=precision, settings=layout)
    log = simulate(plan, tmp_path / "log", 0, 3072)
    lowest = {"linear": linear, "attn": "bfloat16", "comm": sent}
    assert {part: log.value(f"lowest_numerical_precision_in_{part}") for part in lowest} == lowest


def test_the_log_tells_how_many_gpus_share_a_sequence(tmp_path):
    log = simulate(lora_plan(nodes=9), tmp_path / "log", 0, 3072)
    keys = ("global_batch_size", "context_parallelism", "micro_batch_size", "tensor_parallelism")
    assert [log.value(key) for key in keys] == [9, 8, 1, 1]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lora_alpha", 999),
        ("lora_rank", 8),
        ("lora_dropout", 0),
        ("max_grad_norm", 50),
        ("weight_decay", 0.5),
        ("beta_1", 0.8),
        ("beta_2", 0.95),
        ("epsilon", 1e-5),
        ("max_length", 4096),
        ("eval_every_samples", 192),
        ("eval_every_samples", 768),
        ("model", "llama2-7b"),
        ("pretrained", False),
        ("targets", {"loss": 0.9}),
    ],
)
def test_a_change_that_the_rules_forbid_leaves_the_closed_division(key, value, tmp_path):
    plan = lora_plan(settings={key: value})
    (departure,) = plan.departures
    assert departure.code == DepartureCode.CHANGED_RECIPE
    assert departure.sentence.startswith(f"{key} is ")

    # Of all these, the official checker would notice only the rank.
    path = tmp_path / "log"
    assert simulate(plan, path, 0, 3072).value("submission_division") == "open"
    path.write_text(path.read_text().replace('"open"', '"closed"'))
    assert bool(mlperf_checkers.compliance_objections(read_log(path))) == (key == "lora_rank")


@pytest.mark.parametrize("ruleset", ["4.0.0", "6.1.0"])
def test_no_global_batch_above_128_is_submittable(ruleset):
    assert lora_plan(global_batch_size=128, ruleset=ruleset).departures == ()
    (reason,) = lora_plan(global_batch_size=136, ruleset=ruleset).not_submittable_because
    assert "no convergence point above a global batch of 128" in reason


def test_what_the_rules_leave_free_stays_in_the_closed_division():
    free = {"learning_rate": 5.5e-4, "training_steps": 800, "warmup_share": 0.01}
    plan = lora_plan(global_batch_size=24, settings=free)
    assert plan.accumulation > 1
    assert plan.departures == ()


@pytest.mark.parametrize("ruleset", ["5.1.0", "6.1.0"])
def test_an_open_set_needs_a_loss_below_one(cli, ruleset, tmp_path):
    def score_with(samples=3072, **options):
        simulate_set(lora_plan(ruleset=ruleset, **options), tmp_path, [samples] * 10)
        return score_of(cli, tmp_path / NAME), cli("score", "--check", tmp_path / NAME).code

    score, code = score_with(settings={"lora_alpha": 64})
    assert (score["division"], score["valid"], code) == ("open", True, 0)
    score, code = score_with(settings={"targets.loss": 1.0})
    assert (score["valid"], code) == (False, 1)
    # A quick run's log is not at fault, but its set is no more valid for that.
    score, code = score_with(samples=768, quick=True)
    assert (score["valid"], code) == (False, 0)
    assert "takes no open run" in score["problems"][0]
    assert score_with(samples=None, quick=True)[1] == 1


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("real")
    (result,) = trainmark.run(NAME, quick=True, platform="CPU", max_steps=1, out=out)
    return result


def write_run_folders(root, real, plan, lengths):
    """Write run folders with a real run's system, and a simulated config, log and result."""
    for seed, samples in enumerate(lengths):
        folder = root / f"run_{seed}"
        folder.mkdir(parents=True)
        shutil.copy(f"{real.run_folder}/system.json", folder)
        simulate(plan, folder / "mllog.txt", seed, samples)
        result = real.replace(
            status="success" if samples else "not_converged",
            submittable=bool(samples),
            not_submittable_because=[],
            not_submittable_codes=[],
        )
        (folder / "result.json").write_text(result.model_dump_json())
        (folder / "config.json").write_text(json.dumps(plan.describe(), default=str))
    return root


def recipe_of_packaged_script(folder):
    """Plan with the options of a package's script, by the package's own code."""
    *_, command = (folder / "run_and_time.sh").read_text().splitlines()
    options = [word for word in shlex.split(command) if word.startswith("--")]
    program = (
        f"import sys, runpy, trainmark.benchmarks.{NAME}.train\n"
        "print(sys.modules['trainmark.benchmarks.llama31_8b.model'].__file__, file=sys.stderr)\n"
        "runpy.run_module('trainmark', run_name='__main__')"
    )
    code = folder.parent / "trainmark"
    command = [sys.executable, "-c", program, "plan", NAME, *options, "--clear-caches", "--json"]
    ran = execute(command, cwd=folder, PYTHONPATH=code)
    assert str(code / "trainmark/benchmarks/llama31_8b/model.py") in ran.err
    assert ran.json["not_submittable_because"] == []
    return ran.json["recipe"]


@pytest.mark.system
@pytest.mark.parametrize("ruleset", ["6.1.0", "5.1.0"])
def test_a_set_of_ten_passes_the_official_package_checker(cli, tmp_path, real_run, ruleset):
    plan = lora_plan(ruleset=ruleset)
    runs = write_run_folders(tmp_path / "ten", real_run, plan, [None, *[3072] * 9])
    made = cli("package", runs, "--org=Acme", "--out=out", "--json").json
    assert (made["ruleset"], made["division"]) == (ruleset, "closed")

    # They converged sooner than the reference's mean of 3,179, and are scored as if they had not.
    (scaling,) = tmp_path.glob(f"out/Acme/results/*/{NAME}/scaling.json")
    assert json.loads(scaling.read_text())["scaling_factor"] == pytest.approx(1.0347, abs=1e-4)
    assert made["minutes"][NAME] == pytest.approx(3179 * MS_PER_SAMPLE / 60e3, rel=2e-4)
    checker = [sys.executable, "-m", "mlperf_logging.package_checker", made["tree"], "training"]
    ran = execute([*checker, ruleset], cwd=tmp_path)
    assert "FOUND NO ERRORS" in ran.out + ran.err

    if ruleset == "6.1.0":
        (folder,) = tmp_path.glob(f"out/Acme/benchmarks/{NAME}/implementations/DGX*")
        assert recipe_of_packaged_script(folder) == plan.recipe.model_dump(mode="json")


@pytest.mark.system
def test_a_set_that_converged_too_soon_is_not_packaged(cli, tmp_path, real_run):
    runs = write_run_folders(tmp_path / "ten", real_run, lora_plan(), [2688] * 10)
    cli("package", runs, "--org=Acme", "--out=out").refused("faster than the reference allows")
    assert not (tmp_path / "out").exists()
