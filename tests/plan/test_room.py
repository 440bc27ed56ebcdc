"""The room that a plan's checkpoints and weights take on the disk."""

import pytest
import torch

from trainmark import api
from trainmark.launch.ranks import Ranks
from trainmark.plan.estimates import known_footprint
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload


def test_plan_gives_the_disk_that_its_trials_take(cli):
    # BERT-large has 336 million weights, of 4 bytes and with two moments each.
    planned = cli("plan", "bert", "--platform=DGXH100", "--runs=3", "--json").json
    assert planned["disk_gb"] == pytest.approx(0.336 * (2 * 12 + 2 * 4), abs=0.1)


@pytest.mark.long
@pytest.mark.parametrize("name", ["resnet50", "classifier", "spark", "maskrcnn", "bert", "squad"])
def test_the_manifests_sizes_are_those_of_the_real_model(name):
    plan = api.make_plan(name, Options(platform="CPU", global_batch_size=2, kernels="plain"))
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), 0, purpose="measure")
    trainer = Trainer(workload)
    trainer.warm_up()
    stated = known_footprint(plan.benchmark, plan.recipe, plan.precision)
    assert stated == pytest.approx(trainer.footprint(), rel=0.01)
