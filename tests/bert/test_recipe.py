import json
from dataclasses import replace
from importlib import resources

import pytest

from support import checker_objections, log_events, metric_lines
from trainmark.benchmarks.bert.architectures import ARCHITECTURES
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve


def plan(**options):
    return resolve("bert", Options(**{"platform": "DGXA100", **options}))


def test_rescaling_follows_the_official_convergence_points():
    points = resources.files("mlperf_logging") / "rcp_checker/training_3.1.0/rcps_bert.json"
    for point in json.loads(points.read_text()).values():
        recipe = plan(global_batch_size=point["BS"]).recipe
        logged, official = recipe.log_values(None, 1), point["Hyperparams"]
        shared = official.keys() & logged.keys()
        assert len(shared) == 7
        assert {key: logged[key] for key in shared} == {key: official[key] for key in shared}


def test_a_small_batch_scales_its_rate_and_trains_on_as_many_samples():
    recipe = plan(platform="P100", global_batch_size=8).recipe
    assert recipe.learning_rate == pytest.approx(3.5e-4 * (8 / 256) ** 0.5)
    assert recipe.training_steps * 8 == 13700 * 256


@pytest.mark.parametrize(("batch", "interval"), [(256, 150_000), (2048, 150_000), (3072, 175_000)])
def test_each_evaluation_comes_within_a_batch_of_the_rules_point(batch, interval):
    steps = plan(global_batch_size=batch).recipe.schedule(10**8).evaluation_steps
    lateness = [step * batch - interval * number for number, step in enumerate(steps, start=1)]
    assert len(steps) > 18
    assert 0 <= min(lateness) <= max(lateness) < batch


def test_decay_counts_from_step_zero():
    recipe = plan(global_batch_size=8192).recipe
    rates = [recipe.learning_rate_at(t, None) / recipe.learning_rate for t in (0, 210, 211, 600)]
    assert rates == pytest.approx([76 / 287, 286 / 287, 1 - 211 / 600, 0])


def test_the_closed_checker_objects_only_to_the_accuracy(
    cli, tmp_path, samples, write, monkeypatch
):
    # The log names each layer's tensors, but not their sizes.
    large = ARCHITECTURES["bert-large-uncased"]
    narrow = replace(large, hidden_size=128, num_attention_heads=2, intermediate_size=256)
    monkeypatch.setitem(ARCHITECTURES, "bert-large-uncased", narrow)
    for name in ("part_0", "eval"):
        write(tmp_path / "set" / name, samples(4), "padded")
    short = ["--max-steps=2", "--global-batch-size=2", "--kernels=plain"]
    result = cli("run", "bert", "--data=set", *short, "--json").json
    assert metric_lines(result["run_folder"])[-1]["epoch"] == 1
    assert result["model"] == "bert-large-uncased"
    assert "not start from MLPerf's checkpoint" in str(result["not_submittable_because"])
    assert log_events(result["run_folder"], "eval_accuracy")[0]["metadata"]["epoch_num"] == 4
    (objection,) = checker_objections(result["run_folder"], tmp_path, closed=True)
    assert "eval_accuracy" in objection
