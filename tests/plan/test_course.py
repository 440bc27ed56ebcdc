"""The published curves, and the verdict on a run's scores."""

import json
import math

import pytest

from support import ROOT, shared_data
from trainmark import api
from trainmark.errors import InputError
from trainmark.plan.departures import RESUMED, Departure, DepartureCode
from trainmark.plan.options import Options
from trainmark.plan.yardsticks.course import watch
from trainmark.plan.yardsticks.curves import published_curves

NVIDIA = "mlperf-logs/NVIDIA/results/eos_ngc23."
#: Where each benchmark's logs lie, and the options that give trainmark their recipe.
LOGS = {
    "resnet50": (f"{NVIDIA}09_mxnet/resnet", {}),
    "bert": (f"{NVIDIA}04_pytorch/bert", {}),
    "maskrcnn": (f"{NVIDIA}04_pytorch/maskrcnn", {}),
    "llama31_8b": ("llama-logs/AMD/results/*/llama31_8b", {"global_batch_size": 32}),
}
LORA = "llama2_70b_lora"
#: The median loss of AMD's ten LoRA runs on the MI300X in round 5.1, derived independently.
AMD_LORA = {1536: 0.9402, 1920: 0.9338, 2304: 0.9297, 2688: 0.9285, 3072: 0.9240}
EPOCH_SAMPLES = {"resnet50": 1_281_167, "maskrcnn": 117_266}


def plan_of(name, platform="DGXH100", **options):
    return api.make_plan(name, Options(platform=platform, **options))


def watch_of(name, **options):
    return watch(plan_of(name, **options))


def logged_runs(name, status="success"):
    """Return each log's samples and scores at each evaluation, read without trainmark's parser."""
    top, pattern = LOGS[name][0].split("/", 1)
    names = list(plan_of(name).recipe.targets)
    runs = []
    for path in shared_data(top).glob(f"{pattern}/result_*.txt"):
        text = path.read_text()
        if f'"status": "{status}"' not in text:
            continue
        lines = [line for line in text.splitlines() if '"key": "eval_accuracy"' in line]
        evaluations = []
        for event in (json.loads(line.split(":::MLLOG ")[1]) for line in lines):
            value, place = event["value"], event["metadata"]
            values = [value["BBOX"], value["SEGM"]] if name == "maskrcnn" else [value]
            position = place.get("samples_count") or place["epoch_num"]
            scores = dict(zip(names, values, strict=True))
            evaluations.append((position * EPOCH_SAMPLES.get(name, 1), scores))
        runs.append(evaluations)
    assert runs
    return runs


def verdicts(course, evaluations, change=lambda score: score):
    return [
        {
            standing.verdict
            for standing in course.judge(
                samples, 0, {metric: change(score) for metric, score in scores.items()}
            )
        }
        for samples, scores in evaluations
    ]


@pytest.mark.parametrize("name", LOGS)
def test_published_logs_are_on_course_and_halved_ones_are_not(name):
    course = watch_of(name, **LOGS[name][1]).course
    factor = 2 if name == "llama31_8b" else 0.5
    for run in logged_runs(name):
        assert verdicts(course, run) == [{"on_course"}] * len(run)
        halved = verdicts(course, run, lambda score: factor * score)
        assert halved[1:] == [{"worse"}] * (len(run) - 1)


def test_a_published_run_that_diverged_is_caught_at_once():
    (run,) = logged_runs("maskrcnn", "aborted")
    found = verdicts(watch_of("maskrcnn").course, run)
    assert found == [{"on_course"}] * 8 + [{"worse"}] * (len(run) - 8)


@pytest.mark.parametrize("name", LOGS)
def test_a_run_that_stops_learning_is_caught_in_its_first_half(name):
    course = watch_of(name, **LOGS[name][1]).course
    for run in logged_runs(name):
        stuck = [(samples, run[0][1]) for samples, _ in run[: len(run) // 2]]
        assert "worse" in verdicts(course, stuck)[-1]


def test_curves_agree_with_those_derived_independently():
    known = json.loads(shared_data("published/curves.json").read_text())
    del known["source"], known["columns"]
    assert len(known) == 5
    for title, rows in known.items():
        name, metric, *_, batch = title.replace("resnet", "resnet50").split()
        curves = [
            curve
            for curve in published_curves()
            if (curve.benchmark, curve.recipe["global_batch_size"]) == (name, int(batch))
        ]
        course = watch_of(name, global_batch_size=int(batch)).course
        for position, runs, least, median, greatest in rows:
            samples = position * EPOCH_SAMPLES.get(name, 1)
            band = course.band(metric, samples)
            # Ours have the other rounds too, so they hold round 3.1's range and are a little wider.
            assert band.runs >= runs, (title, position)
            assert band.least - 1e-4 <= least <= greatest <= band.greatest + 1e-4, (title, position)
            largest = max(curves, key=lambda curve: curve.runs[0])
            ours = largest.scores[metric].median[largest.evaluation_at(samples)]
            assert ours == pytest.approx(median, abs=0.002 + (greatest - least) / 4)


def test_the_curve_of_the_lora_reference_agrees_with_amds_medians():
    recipe = {"global_batch_size": 8, "learning_rate": 4e-4, "training_steps": 1024}
    (curve,) = (each for each in published_curves() if each.recipe == recipe | {"warmup_share": 0})
    assert curve.samples[:5] == list(AMD_LORA)
    assert curve.scores["loss"].median[:5] == pytest.approx(list(AMD_LORA.values()), abs=0.0015)


def test_the_flat_curves_of_lora_have_limits_that_a_published_spike_does_not_widen():
    course = watch_of(LORA).course
    assert course.band("loss", 2688).greatest > 1.1
    run = [(samples, {"loss": loss}) for samples, loss in AMD_LORA.items()]
    assert verdicts(course, run) == [{"on_course"}] * 5
    assert verdicts(course, run, lambda loss: loss + 0.01) == [{"on_course"}] * 5
    assert verdicts(course, run, lambda loss: loss + 0.03) == [{"worse"}] * 5
    assert verdicts(course, run, lambda loss: loss - 0.02) == [{"better"}] * 5


def test_a_lora_run_may_neither_meet_its_target_at_once_nor_stay_short_of_it():
    course = watch_of(LORA).course
    assert verdicts(course, [(1536, {"loss": 0.925})]) == [{"better"}]
    assert verdicts(course, [(4224, {"loss": AMD_LORA[1536]})]) == [{"worse"}]


@pytest.mark.parametrize("batch", [8, 9, 16, 18, 32, 64, 72])
def test_lora_is_watched_from_its_first_evaluation_at_each_published_batch(batch):
    plan = plan_of(LORA, nodes=batch)
    assert plan.recipe.global_batch_size == batch
    first = plan.schedule(plan.recipe.train_samples).evaluation_steps[0] * batch
    run = [(first, {"loss": loss}) for loss in (0.915, 0.945, 1.0)]
    assert verdicts(watch(plan).course, run) == [{"better"}, {"on_course"}, {"worse"}]


@pytest.mark.parametrize("name", LOGS)
def test_the_default_recipe_of_each_named_system_is_watched_from_its_first_evaluation(name):
    platforms = [path.stem for path in (ROOT / "benchmarks" / name / "configs").glob("*.toml")]
    plans = {}
    for platform in platforms:
        for nodes in (1, 8):
            try:
                plan = plan_of(name, platform, nodes=nodes)
            except InputError:
                assert nodes > 1 or platform == "CPU" or name == "llama31_8b"
            else:
                plans[repr(plan.recipe)] = plan
    assert len(plans) > 1
    for plan in (plan for plan in plans.values() if plan.has_official_model):
        course, words = watch(plan)
        assert course, (plan.platform.name, plan.nodes, words)
        recipe = plan.recipe
        first = plan.schedule(recipe.train_samples).evaluation_steps[0] * recipe.global_batch_size
        assert course.judge(first, 0, recipe.targets)[0].verdict == "better"


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("resnet50", {"quick": True}, "quick recipe"),
        ("resnet50", {"model": "resnet18"}, "model is resnet18"),
        ("resnet50", {"settings": {"targets.top1": 0.5}}, "targets is"),
        ("resnet50", {"settings": {"image_size": 160}}, "image_size is 160"),
        ("resnet50", {"settings": {"optimizer": "sgd"}}, "too few"),
        ("resnet50", {"settings": {"learning_rate": 1.0}}, "too few"),
        ("resnet50", {"global_batch_size": 64}, "too few"),
        ("resnet50", {"settings": {"epochs": 90}}, "too few"),
        ("resnet50", {"platform": "DGX1", "settings": {"epochs": 90}}, "too few"),
        ("bert", {"settings": {"pretrained": False}}, "pretrained is false"),
        ("maskrcnn", {"settings": {"min_size": 600}}, "min_size is 600"),
        ("llama31_8b", {"model": "llama-1b"}, "model is llama-1b"),
        (LORA, {"settings": {"lora_alpha": 16}}, "lora_alpha is 16"),
        (LORA, {"global_batch_size": 128}, "too few"),
    ],
)
def test_other_work_gets_no_verdict(name, options, reason):
    course, words = watch_of(name, **options)
    assert course is None
    assert reason in words


def test_a_longer_schedule_is_compared_only_with_long_ones():
    curves = watch_of("resnet50", settings={"epochs": 50}).course.match.curves
    assert min(curve.recipe["epochs"] for curve in curves) >= 50 / 1.25


def test_what_a_run_finds_later_decides_too():
    plan = plan_of("bert", seed=1, max_steps=1000)
    assert watch(plan).given([*plan.departures, RESUMED]).course
    for code in (DepartureCode.UNOFFICIAL_DATA, DepartureCode.UNOFFICIAL_WEIGHTS):
        found = watch(plan).given([*plan.departures, Departure(code, "it is mine")])
        assert found == (None, "not compared with published runs, as it is mine")


@pytest.mark.parametrize("score", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["resnet50", "llama31_8b"])
def test_a_score_that_is_not_finite_is_worse(name, score):
    course = watch_of(name).course
    (standing,) = course.judge(4_000_000, 0, dict.fromkeys(course.targets, score))
    assert (standing.verdict, standing.score) == ("worse", None)


def test_no_verdict_before_the_published_runs_and_a_strict_one_after_them():
    course = watch_of("llama31_8b", global_batch_size=16).course
    assert course.judge(1000, 0, {"loss": 9.0}) == []
    (late,) = course.judge(400_000, 0, {"loss": 3.35})
    assert (late.basis, late.verdict) == ("ended", "worse")


def test_plan_says_whether_the_run_will_be_watched(cli):
    plan = ("plan", "resnet50", "--platform", "DGXH100")
    assert "published runs at a global batch of" in cli(*plan).out
    assert cli(*plan, "--json").json["watched"] is True
    assert "not compared with published runs, as model is" in cli(*plan, "--model=resnet18").out
    assert cli(*plan, "--quick", "--json").json["watched"] is False
    assert "compared with" not in cli("plan", "spark", "--platform", "DGXH100").out
