import json
from importlib import resources

import pytest

from support import checker_objections, log_events
from trainmark.config.options import Options
from trainmark.config.resolve import resolve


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


def test_a_p100_scales_its_rate_and_trains_on_as_many_samples():
    recipe = plan(platform="P100").recipe
    assert recipe.learning_rate == pytest.approx(3.5e-4 * (8 / 256) ** 0.5)
    assert recipe.training_steps * 8 == 13700 * 256


@pytest.mark.parametrize(("batch", "samples"), [(256, 150_016), (2048, 151_552), (3072, 175_104)])
def test_the_evaluation_interval_is_the_rules(batch, samples):
    chosen = plan(global_batch_size=batch)
    schedule = chosen.schedule(10**8)
    numbers = [chosen.recipe.epoch_number(step, schedule) for step in schedule.evaluation_steps]
    assert numbers[:2] == [samples, 2 * samples]


def test_decay_counts_from_step_zero():
    recipe = plan(global_batch_size=8192).recipe
    rates = [recipe.learning_rate_at(t, None) / recipe.learning_rate for t in (0, 210, 211, 600)]
    assert rates == pytest.approx([76 / 287, 286 / 287, 1 - 211 / 600, 0])


@pytest.mark.system
@pytest.mark.minutes(3)
def test_the_closed_checker_objects_only_to_the_accuracy(cli, tmp_path, samples, write):
    for name in ("part_0", "eval"):
        write(tmp_path / "set" / name, samples(4), "padded")
    result = cli(
        "run", "bert", "--data=set", "--max-steps=2", "--global-batch-size=2", "--json"
    ).json
    assert result["model"] == "bert-large-uncased"
    assert "the run does not start from MLPerf's checkpoint" in result["not_submittable_because"]
    assert log_events(result["run_folder"], "eval_accuracy")[0]["metadata"]["epoch_num"] == 4
    (objection,) = checker_objections(result["run_folder"], tmp_path, closed=True)
    assert "eval_accuracy" in objection
