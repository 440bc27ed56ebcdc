"""SGD's weight decay is the reference's, and a stored run keeps the decay that it began with."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from support import final_weights, log_events, settings
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.workload import make_workload

DECAY, LEARNING_RATE = 0.05, 0.1


@pytest.mark.parametrize("is_penalised", [True, False])
def test_sgd_follows_the_gradient_of_the_references_l2_loss(is_penalised):
    chosen = {"optimizer": "sgd", "weight_decay": DECAY, "learning_rate": LEARNING_RATE}
    if not is_penalised:
        chosen["l2_penalty"] = False
    plan = resolve("resnet50", Options(platform="CPU", settings=chosen))
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), 1)

    def train(make_optimizer, penalty):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 5)
        model = nn.Sequential(*layers).double()
        optimizer = make_optimizer(model)
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(6, 3, 3, 3, dtype=torch.float64)).square().mean()
            (loss + penalty(model)).backward()
            optimizer.step()
        return model.state_dict()

    def l2_loss(model):
        matrices = model[0].weight.square().sum() + model[3].weight.square().sum()
        return DECAY * (matrices + model[3].bias.square().sum() if is_penalised else matrices / 2)

    torch.testing.assert_close(
        train(workload.build_optimizer, lambda model: 0),
        train(
            lambda model: torch.optim.SGD(model.parameters(), LEARNING_RATE, momentum=0.9), l2_loss
        ),
    )
    assert plan.recipe.log_values(plan.schedule(10**6), 32)["sgd_opt_weight_decay"] == DECAY


def test_sgd_stays_closed_and_lars_has_no_penalty():
    options = Options(platform="DGX1", clear_caches=True)
    sgd = resolve("resnet50", options.replace(settings={"optimizer": "sgd"}))
    assert sgd.recipe.l2_penalty is True
    assert not sgd.not_submittable_because
    assert resolve("resnet50", options).recipe.l2_penalty is None


def test_a_run_stored_without_the_penalty_resumes_without_it(cli):
    run = ["run", "resnet50", "--quick", "--model=shufflenet_v2_x0_5", "--global-batch-size=4"]
    run += ["--seed=1", "--loader=torch", "--workers=0", "--kernels=plain", "--json"]
    run += settings(optimizer="sgd", weight_decay=DECAY, l2_penalty=False, targets={})
    run += ["--set=engine.evaluate=false"]
    whole = cli(*run, "--max-steps=2").json["run_folder"]
    begun = cli(*run, "--max-steps=1").json["run_folder"]
    path = Path(begun, "config.json")
    config = json.loads(path.read_text())
    del config["recipe"]["l2_penalty"], config["options"]["settings"]["l2_penalty"]
    path.write_text(json.dumps(config))
    assert cli("run", "resnet50", "--resume", begun, "--max-steps=2", "--json").json["resumed"]
    torch.testing.assert_close(final_weights(begun), final_weights(whole), rtol=0, atol=0)
    assert json.loads(path.read_text())["recipe"]["l2_penalty"] is None
    assert log_events(begun, "sgd_opt_weight_decay")[0]["value"] == DECAY
