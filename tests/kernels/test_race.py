"""The race of whole steps, on a model whose implementations each advance a simulated clock."""

import gc
import itertools
import shutil
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support import TOY
from trainmark import Workload
from trainmark.kernels import requirements, timing
from trainmark.kernels.choice import stored_selection
from trainmark.kernels.operator import Operator
from trainmark.kernels.self_check import OUT_OF_TIME
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.parallelism import Replicated
from trainmark.train.trainer import Trainer
from trainmark.train.tuning import requested_graphs, tuner, whole_step
from trainmark.train.workload import Tunable

#: What the device and the host take for each kind of stem and blocks. A step lasts
#: as long as the slower of the two, and a CUDA graph takes the host out of it.
USUAL = {"eager": (10, 1), "compiled": (8, 1), "fused": (5, 1)}
machine = SimpleNamespace()


def spend(part, code, values):
    if code in machine.crashing:
        raise torch.OutOfMemoryError("out of memory")
    device_s, host_s = machine.costs.get(f"{code} {part}", USUAL[code])
    machine.now += device_s if machine.is_replaying else max(device_s, host_s)
    machine.is_host_bound |= host_s > device_s
    machine.ran.append(f"{code} {part}" + " replayed" * machine.is_replaying)
    return values * (2 if code in machine.wrong else 1)


def operator_for(part):
    def eager(values):
        return spend(part, "eager", values)

    return Operator(part, eager, f"{__name__}:fused_{part}", lambda context: "")


def fused_stem(context, values):
    return spend("stem", "fused", values)


def fused_blocks(context, values):
    return spend("blocks", "fused", values)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout(machine.dropout)
        self.stem, self.blocks = operator_for("stem"), operator_for("blocks")

    def forward(self, values):
        return self.dropout(self.blocks(self.stem(self.linear(values))))


def compiling(part):
    def compiled(values):
        torch.rand(1)  # as compiled code has draws of its own
        return spend(part, "compiled", values)

    def compile_part(network):
        machine.compilations += 1
        setattr(network, part, compiled)

    return compile_part


class Replay(nn.Module):
    def __init__(self, model, step, autocast):
        super().__init__()
        self.model = model

    def forward(self, values):
        machine.is_replaying = True
        output, machine.is_replaying = self.model(values), False
        return output


class Raced(Workload):
    auto_tuning = Tunable(operators=True, compile=True, cuda_graphs=True)
    open_data = train_batches = evaluate = None

    def build_model(self):
        return Network()

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 0.1)

    def synthetic_batch(self, batch_size, number):
        return torch.randn(batch_size, 4, generator=torch.Generator().manual_seed(number))

    def loss(self, model, batch):
        return model(batch).square().mean()

    def compilable_parts(self, model):
        return {part: compiling(part) for part in ("stem", "blocks")}


def is_host_bound(step, device):
    machine.is_host_bound = False
    step()
    return machine.is_host_bound


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Return a function that gives the trainer, and what then runs in a training step."""
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    monkeypatch.setattr(tuner, "_RACED_ON", ("cpu",))
    monkeypatch.setattr(requested_graphs, "_GRAPHED_ON", ("cpu",))
    monkeypatch.setattr(requirements, "compiler", lambda context: "")
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    monkeypatch.setattr(whole_step, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(whole_step, "graphed", Replay)
    monkeypatch.setattr(whole_step, "is_host_bound", is_host_bound)

    manifest = shutil.copytree(TOY, tmp_path / "toy") / "benchmark.toml"
    manifest.write_text(f"static_shapes = true\n{manifest.read_text()}")

    def run(costs=(), wrong=(), crashing=(), dropout=0.0, options=(), ranks=1, **search):
        vars(machine).update(costs=dict(costs), wrong=wrong, crashing=crashing, dropout=dropout)
        vars(machine).update(now=0, ran=[], compilations=0, is_replaying=False, is_host_bound=False)
        plan = resolve(manifest.parent, Options(platform="CPU", **dict(options)))
        workload = Raced(plan, Ranks(Placement(), torch.device("cpu"), 1), seed=0)
        workload.ranks.world_size = ranks
        trainer = Trainer(workload, tuner.TuningOptions(**search))
        machine.ran = []
        trainer.accumulate(workload.synthetic_batch(4, 0), is_last=True)
        return trainer, machine.ran

    return run


def tuned(trainer):
    return [entry["name"] for entry in trainer.kernels.describe() if entry["chosen"] == "tuned"]


SLOW_HOST = {"fused stem": (2, 12), "fused blocks": (2, 12)}
CASES = {
    "fused code beats compiled": ({}, ["fused stem", "fused blocks"], ["stem", "blocks"]),
    "compiled code displaces fused code that only beats eager": (
        {"compiled stem": (4, 1), "compiled blocks": (4, 1)},
        ["compiled stem", "compiled blocks"],
        ["compile"],
    ),
    "a winning stem does not block compiling the rest": (
        {"fused blocks": (11, 1)},
        ["fused stem", "compiled blocks"],
        ["stem", "compile"],
    ),
    "fused blocks follow a compiled stem": (
        {"compiled stem": (3, 1)},
        ["compiled stem", "fused blocks"],
        ["blocks", "compile"],
    ),
    "fused code that loses alone wins in CUDA graphs": (
        SLOW_HOST,
        ["fused stem replayed", "fused blocks replayed"],
        ["stem", "blocks", "cuda_graphs"],
    ),
    "compiled code wins in CUDA graphs": (
        {"compiled stem": (2, 12), "compiled blocks": (2, 12)},
        ["compiled stem replayed", "compiled blocks replayed"],
        ["compile", "cuda_graphs"],
    ),
    "eager code stays where nothing is clearly faster": (
        {
            f"{code} {part}": (9.9, 1)
            for code in ("fused", "compiled")
            for part in ("stem", "blocks")
        },
        ["eager stem", "eager blocks"],
        [],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_fastest_step_trains_and_is_reported_and_resumed(race, case):
    costs, running, names = CASES[case]
    trainer, ran = race(costs)
    assert ran == running
    assert tuned(trainer) == names
    assert not any(choice.is_fault for choice in trainer.kernels.choices.values())

    earlier = stored_selection(trainer.kernels.describe())
    resumed, ran = race({"eager stem": (1, 1), "eager blocks": (1, 1)}, earlier=earlier, budget_s=0)
    assert ran == running
    assert tuned(resumed) == names


@pytest.mark.parametrize("trouble", ["wrong", "crashing"])
@pytest.mark.parametrize("earlier", [None, {"compile": ()}])
def test_compiled_code_that_is_wrong_or_fails_loses_however_fast(race, trouble, earlier):
    costs = {"compiled stem": (1, 1), "compiled blocks": (1, 1)}
    trainer, ran = race(costs, earlier=earlier, **{trouble: ["compiled"]})
    assert ran == (["eager stem", "eager blocks"] if earlier else ["fused stem", "fused blocks"])
    assert trainer.kernels.choices["compile"].is_fault
    verdicts = {entry["verdict"] for entry in trainer.kernels.describe_checks()["implementations"]}
    assert {"wrong": "wrong", "crashing": "failed"}[trouble] in verdicts


def test_the_checks_batch_is_freed_without_a_garbage_collection(race, monkeypatch):
    batches, make = [], Raced.synthetic_batch

    def watched(*arguments):
        batch = make(*arguments)
        batches.append(weakref.ref(batch))
        return batch

    monkeypatch.setattr(Raced, "synthetic_batch", watched)
    gc.disable()
    try:
        race(SLOW_HOST)
        assert batches[0]() is None
    finally:
        gc.enable()


def test_a_wrong_operator_enters_no_race(race):
    trainer, ran = race(SLOW_HOST, wrong=["fused"])
    assert ran == ["compiled stem", "compiled blocks"]
    assert [name for name in trainer.kernels.step_checks if "fused" in name] == []


def test_other_draws_of_dropout_are_not_mistaken_for_wrong_values(race):
    trainer, _ = race({"compiled stem": (1, 1), "compiled blocks": (1, 1)}, dropout=0.5)
    assert tuned(trainer) == ["compile"]


def test_nothing_is_tried_once_the_budget_is_spent(race, monkeypatch):
    trainer, ran = race(budget_s=-1)
    assert ran == ["eager stem", "eager blocks"]
    assert machine.compilations == 0
    choices = trainer.kernels.choices
    assert {choices[name].why for name in ("stem", "blocks", "compile")} == {OUT_OF_TIME}

    def monotonic():
        has_run_fused_step = ("fused stem", "fused blocks") in itertools.pairwise(machine.ran)
        return 30 * 60 * has_run_fused_step

    monkeypatch.setattr(time, "monotonic", monotonic)
    trainer, ran = race({"compiled stem": (1, 1), "compiled blocks": (1, 1)})
    assert ran == ["fused stem", "fused blocks"]
    assert machine.compilations == 0
    assert trainer.kernels.choices["compile"].why == OUT_OF_TIME


@pytest.mark.parametrize(("dynamic", "winner"), [(False, "fused"), (True, "compiled")])
def test_past_the_budget_code_that_must_compile_again_is_given_up(
    race, monkeypatch, dynamic, winner
):
    met = []

    def unusual_batches(self):
        for size in range(2, 9):
            met.append(size)
            yield self.synthetic_batch(size, 0)

    def compile_model(network):
        traced = torch.compile(lambda values: values + 0, backend="eager", dynamic=dynamic)
        network.stem = network.blocks = lambda values: spend("blocks", "compiled", traced(values))

    torch._dynamo.reset()
    monkeypatch.setattr(Raced, "extra_warm_up_batches", unusual_batches)
    monkeypatch.setattr(Raced, "compilable_parts", lambda *_: {"model": compile_model})
    monkeypatch.setattr(time, "monotonic", lambda: 3 * 60 * len(met))
    trainer, ran = race({"compiled blocks": (1, 1)})
    assert ran[-1] == f"{winner} blocks"
    assert (trainer.kernels.choices["compile"].why == OUT_OF_TIME) == (not dynamic)


@pytest.mark.parametrize(("all_reduce_s", "winner"), [(1, "compiled"), (3, "fused")])
def test_code_in_one_piece_pays_for_the_all_reduce_that_it_cannot_hide(
    race, monkeypatch, all_reduce_s, winner
):
    def all_reduce(gradients):
        machine.now += all_reduce_s

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(Ranks, "gather", lambda self, value: [value, value])
    monkeypatch.setattr(Replicated, "wrap", lambda self, module: module)
    _, ran = race({"compiled stem": (4, 1), "compiled blocks": (4, 1)}, ranks=2)
    assert ran == [f"{winner} stem", f"{winner} blocks"]


def test_no_compile_and_accumulation_rule_candidates_out(race):
    options = {"compile": False, "batch_size": 6}
    trainer, ran = race(SLOW_HOST, options=options)
    assert ran == ["eager stem", "eager blocks"]
    assert machine.compilations == 0
    assert "accumulated gradients" in trainer.kernels.choices["cuda_graphs"].why


GRAPHS_ASKED_FOR = {"settings": {"engine.cuda_graphs": True}}


@pytest.mark.parametrize(("kernels", "implementation"), [("auto", "fused"), ("plain", "eager")])
def test_cuda_graphs_that_were_asked_for_replay_whatever_was_chosen(race, kernels, implementation):
    trainer, ran = race(options={**GRAPHS_ASKED_FOR, "kernels": kernels})
    assert ran == [f"{implementation} stem replayed", f"{implementation} blocks replayed"]
    assert "cuda_graphs" in tuned(trainer)
    torch.manual_seed(0)
    torch.testing.assert_close(trainer.model.state_dict(), Network().state_dict())


def test_cuda_graphs_that_were_asked_for_are_left_out_if_they_compute_wrongly(race, monkeypatch):
    monkeypatch.setattr(Replay, "forward", lambda replay, values: 2 * replay.model(values))
    trainer, ran = race(options=GRAPHS_ASKED_FOR)
    assert ran == ["fused stem", "fused blocks"]
    assert "times the allowed one" in trainer.kernels.choices["cuda_graphs"].why
