"""The first steps of each benchmark give the losses that were recorded from earlier code."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import torch

from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

RECORDED = json.loads(Path(__file__).with_name("losses.json").read_text())


def first_losses(benchmark, batch_size, learning_rate, settings):
    options = Options(
        platform="CPU",
        quick=True,
        loader="torch",
        workers=0,
        global_batch_size=batch_size,
        settings=settings,
    )
    workload = make_workload(
        resolve(benchmark, options), Ranks(Placement(), torch.device("cpu")), 1
    )
    trainer, losses = Trainer(workload), []
    for group in trainer.optimizer.param_groups:
        group["lr"] = learning_rate
    workload.open_data()
    with closing(workload.train_batches(0)) as batches:
        batch = next(batches)
    # One batch throughout, so that each loss shows the update before it.
    for step in range(3):
        torch.manual_seed(step)
        losses.append(trainer.accumulate(batch, is_last=True).item())
        trainer.update()
    return losses


def torchs_mask(like, rate):
    return torch.empty_like(like).bernoulli_(1 - rate)


@pytest.mark.parametrize("name", RECORDED)
def test_the_first_losses_are_the_recorded_ones(name, monkeypatch):
    # They were recorded with torch's own dropout, so BERT gets its masks.
    for module in ("trainmark.kernels.dropout", "trainmark.benchmarks.bert.attention"):
        monkeypatch.setattr(f"{module}.cpu_mask", torchs_mask)
    recorded = RECORDED[name]
    losses = first_losses(name, **recorded["run"])
    assert losses[0] == pytest.approx(recorded["losses"][0], rel=2e-5)
    # Processors round differently, and each update magnifies that.
    assert losses == pytest.approx(recorded["losses"], rel=recorded["tolerance"])
