import json
import math
import shutil
from importlib import resources

import pytest
import yaml
from mlperf_logging.compliance_checker.mlp_compliance import is_integer

from support import ROOT, checker_objections, execute, losses, shared_data
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

RULES = resources.files("mlperf_logging")


def recipe(**options):
    return resolve("maskrcnn", Options(**{"platform": "DGXH100", **options})).recipe


@pytest.mark.parametrize(
    ("options", "batch", "learning_rate"),
    [
        ({"platform": "P100"}, 8, 0.01),
        ({"platform": "P100", "global_batch_size": 4}, 4, 0.005),
        ({"platform": "P100", "global_batch_size": 2}, 2, 0.0025),
        ({"platform": "P100", "settings": {"SOLVER.IMS_PER_BATCH": 2}}, 2, 0.0025),
        ({"platform": "DGX1", "devices": 1, "batch_size": 2, "scaling": "rescale"}, 2, 0.0025),
    ],
)
def test_a_small_batch_gets_the_linear_learning_rate_and_the_samples_of_batch_8(
    options, batch, learning_rate
):
    plan = resolve("maskrcnn", Options(clear_caches=True, **options))
    small = plan.recipe
    assert small.global_batch_size == batch
    assert small.learning_rate == learning_rate
    steps = small.warmup_steps, *small.decay_steps, small.training_steps
    assert [step * batch / 8 for step in steps] == [500, 144_000, 192_000, 312_000]
    assert small.candidates_for(plan.batch_size) == 2000
    assert not plan.not_submittable_because


def test_every_batch_gets_a_learning_rate_that_the_official_rule_accepts():
    rules = yaml.safe_load(
        (RULES / "compliance_checker/training_3.1.0/closed_maskrcnn.yaml").read_text()
    )
    (rule,) = (r["KEY"]["CHECK"] for r in rules if r["KEY"]["NAME"] == "opt_base_learning_rate")
    base = recipe()
    for batch in range(1, 257):
        scaled = base.rescaled(batch)
        state = {"v": {"value": scaled.learning_rate}, "s": {"global_batch_size": batch}}
        assert eval(rule.strip(), {"is_integer": is_integer, **state})
        assert 0.66 < scaled.learning_rate / (0.02 * batch / 16) < 1.46
        assert 8 < scaled.decay_steps[0] * batch / 117_266 < 12.5
        assert scaled.rule_violations(1) == scaled.warnings() == []


def test_rescaling_meets_the_official_convergence_points():
    points = json.loads((RULES / "rcp_checker/training_3.1.0/rcps_maskrcnn.json").read_text())
    for point in points.values():
        scaled, official = recipe().rescaled(point["BS"]), point["Hyperparams"]
        assert scaled.learning_rate == official["opt_base_learning_rate"]
        assert list(scaled.decay_steps) == official["opt_learning_decay_steps"]
        assert scaled.warmup_steps == official["opt_learning_rate_warmup_steps"]
        assert scaled.training_steps * point["BS"] / 117_266 > max(point["Epochs to converge"])


def test_warm_up_is_subtractive_and_biases_get_twice_the_base():
    steps = (0, 600, 625, 11999, 12000, 16000)
    expected = [0, 0.12 - 25 * 1.92e-4, 0.12, 0.12, 0.012, 0.0012]
    assert [recipe().learning_rate_at(step, None) for step in steps] == pytest.approx(expected)
    assert recipe().group_learning_rate(600, 2) == pytest.approx(0.24 - 25 * 1.92e-4)


KEYS = (
    'SOLVER.BASE_LR 0.005 SOLVER.MAX_ITER 2 SOLVER.STEPS "(480000, 640000)" SOLVER.IMS_PER_BATCH 4 '
    "SOLVER.WARMUP_ITERS 9 SOLVER.WARMUP_FACTOR 0.0001 TEST.IMS_PER_BATCH 32 "
    "MODEL.RPN.FPN_POST_NMS_TOP_N_TRAIN 200"
)


@pytest.mark.parametrize("assignment", [f"'{KEYS}'", f"({KEYS})"], ids=["string", "array"])
@pytest.mark.system
def test_extra_config_takes_the_keys_that_operators_use(tmp_path, assignment):
    script = f"EXTRA_CONFIG={assignment}; source {ROOT}/benchmarks/maskrcnn/run_and_time.sh --quick"
    ran = execute(["bash", "-c", script], cwd=tmp_path, DGXSYSTEM="CPU", CLEAR_CACHES=0)
    assert ran.code == 3, ran.err
    used = json.loads((tmp_path / "results/run_0/config.json").read_text())["recipe"]
    names = "learning_rate training_steps decay_steps global_batch_size warmup_steps warmup_factor"
    assert [used[name] for name in names.split()] == [0.005, 2, [480000, 640000], 4, 9, 0.0001]
    assert used["global_eval_batch_size"] == 32
    assert used["candidates"] == 200


def test_an_absurd_learning_rate_draws_a_warning_and_exits_4(cli):
    ran = cli("run", "maskrcnn", "--quick", "--set=SOLVER.BASE_LR=1000")
    assert ran.code == 4
    warning_at = ran.err.index("far above the 0.02 that a global batch of 8 bears")
    assert warning_at < ran.err.index("step 1/")
    assert "(base 1000) and global batch 8" in ran.err


@pytest.mark.long
def test_full_size_steps_with_the_p100_recipe_are_finite_and_logged_by_the_rules(cli, tmp_path):
    assert recipe(platform="CPU") == recipe(platform="P100")
    shutil.copytree(shared_data("coco-small"), tmp_path / "set", copy_function=shutil.copyfile)
    path = tmp_path / "set/annotations/instances_val2017.json"
    val = json.loads(path.read_text())
    val["annotations"] = val["annotations"][:1]
    val["images"] = [
        image for image in val["images"] if image["id"] == val["annotations"][0]["image_id"]
    ]
    path.write_text(json.dumps(val))
    result = cli("run", "maskrcnn", "--data=set", "--max-steps=2", "--json").json
    assert [math.isfinite(loss) for loss in losses(result["run_folder"])] == [True, True]
    (objection,) = checker_objections(result["run_folder"], tmp_path, closed=True)
    assert "eval_accuracy" in objection
