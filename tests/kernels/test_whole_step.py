"""The check of a whole step finds faults in real models, and passes other rounding."""

import pytest
import torch
from torch import nn

from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.tuning import whole_step
from trainmark.train.tuning.whole_step import Implementation, WholeStep
from trainmark.train.workload import make_workload


@pytest.fixture
def error_after(monkeypatch):
    """Return a function that takes a reference, calls `change(model)`, and judges the step."""
    monkeypatch.setattr(whole_step, "best_seconds", lambda works, device: [1])
    monkeypatch.setattr(WholeStep, "release_memory", lambda self: None)

    def judge(benchmark, change, **options):
        plan = resolve(benchmark, Options(platform="CPU", quick=True, kernels="plain", **options))
        trainer = Trainer(make_workload(plan, Ranks(Placement(), torch.device("cpu")), seed=1))
        step = WholeStep(trainer.workload, trainer.model, trainer.kernels.context)
        implementation = Implementation(trainer.model, {})
        assert step.examine("eager", lambda: implementation).is_right
        change(trainer.model)
        check = step.examine("changed", lambda: implementation)
        assert not check.failure
        return check.error

    return judge


def scaling_gradients(factor, part=""):
    def change(model):
        for name, weight in model.named_parameters():
            if part in name:
                weight.register_hook(lambda gradient: gradient * factor)

    return change


def without_gelu(model):
    for block in model.bert.encoder.layer:
        block.intermediate.intermediate_act_fn = nn.Identity()


def ignoring_norm_weights(model):
    for norm in model.modules():
        if isinstance(norm, nn.LayerNorm):
            norm.forward = lambda values: nn.functional.layer_norm(values, values.shape[-1:])


@pytest.mark.parametrize(
    "fault",
    [
        scaling_gradients(-1),
        scaling_gradients(0, "intermediate"),
        scaling_gradients(2),
        scaling_gradients(torch.nan, "pooler"),
        without_gelu,
        ignoring_norm_weights,
    ],
    ids=["negated", "one part zeroed", "doubled", "NaN", "no GELU", "norms ignored"],
)
def test_a_fault_in_bert_is_found_through_its_dropout(error_after, fault):
    assert error_after("bert", fault, settings={"dropout": 0.1}) > 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_other_masks_of_dropout_are_right(error_after, precision):
    def with_torchs_dropout(model):
        for module in list(model.modules()):
            if isinstance(getattr(module, "dropout", None), nn.Dropout):
                module.dropout = nn.Dropout(0.1)

    options = {"settings": {"dropout": 0.1}, "precision": precision, "batch_size": 8}
    assert error_after("bert", with_torchs_dropout, scaling="rescale", **options) < 0.5


def test_resnet50_is_right_in_another_layout_but_not_without_gradients(error_after):
    """Untrained, it magnifies the rounding of other convolution kernels."""
    options = {"batch_size": 8, "scaling": "rescale"}

    def channels_first(model):
        model.to(memory_format=torch.contiguous_format)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())

    assert error_after("resnet50", channels_first, **options) < 0.5
    assert error_after("resnet50", scaling_gradients(0, "layer2"), **options) > 1
