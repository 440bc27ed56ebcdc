"""Every benchmark and precision on a GPU, against the CPU. Needs no download, and no DALI."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map

import trainmark
from support import losses
from trainmark.benchmarks.bert.packing import Batch as PackedBatch
from trainmark.config.hardware import detect_platform
from trainmark.config.launcher import Placement
from trainmark.config.options import Options
from trainmark.config.resolve import dali_is_installed, resolve
from trainmark.engine.device import claim_device, set_precision
from trainmark.engine.ranks import Ranks
from trainmark.engine.trainer import Trainer
from trainmark.engine.workload import make_workload

pytestmark = pytest.mark.gpu
BENCHMARKS = ["resnet50", "bert", "squad", "maskrcnn", "spark"]
TOLERANCES = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 1e-1}


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    assert torch.cuda.is_available(), "these tests need a GPU"


def workload_on(benchmark, **options):
    plan = resolve(benchmark, Options(quick=True, devices=1, **options))
    return make_workload(plan, Ranks(Placement(), *claim_device(plan, Placement())), seed=1)


def to_gpu(batch):
    if isinstance(batch, PackedBatch):
        return PackedBatch(to_gpu(batch.tensors), batch.groups)
    return tree_map(lambda part: part.cuda() if torch.is_tensor(part) else part, batch)


def first_batch(workload):
    workload.open_data()
    return next(workload.train_batches(0))


@pytest.mark.parametrize(("benchmark", "precision"), [*itertools.product(BENCHMARKS, TOLERANCES)])
def test_the_loss_equals_the_cpus(benchmark, precision, monkeypatch):
    try:
        detect_platform().check_supports(precision, compile=False)
    except trainmark.InputError as lacking:
        pytest.skip(str(lacking))
    # The two devices must draw the same masks and anchors.
    draw = torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, device=None: draw(*size).to(device))
    settings = {"drop_path": 0} if benchmark == "spark" else {}
    on_cpu = Trainer(workload_on(benchmark, platform="CPU", loader="torch", settings=settings))
    on_gpu = Trainer(workload_on(benchmark, precision=precision, loader="torch", settings=settings))
    on_gpu.model.load_state_dict(on_cpu.model.state_dict())
    batch, found = first_batch(on_cpu.workload), []
    for trainer, own in ((on_cpu, batch), (on_gpu, to_gpu(batch))):
        set_precision(trainer.workload.plan.precision)
        torch.manual_seed(0)
        found.append(trainer.accumulate(own, is_last=True).item())
    assert found[1] == pytest.approx(found[0], rel=TOLERANCES[precision])
    if precision == "fp32":
        gradients = (
            torch.cat([own.grad.flatten().cpu() for own in trainer.model.parameters()])
            for trainer in (on_cpu, on_gpu)
        )
        assert torch.cosine_similarity(*gradients, dim=0) > 0.98


@pytest.mark.skipif(not dali_is_installed(), reason="DALI is not installed")
@pytest.mark.parametrize("benchmark", ["resnet50", "maskrcnn"])
def test_gpu_decoding_equals_pils(benchmark):
    workloads = [
        workload_on(benchmark, loader=name, precision="fp32") for name in ("dali", "torch")
    ]
    for workload in workloads:
        workload.build_model()
    dali, pil = (first_batch(workload).images for workload in workloads)
    assert (dali - pil).abs().mean() < 0.03 * pil.std()


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_the_quick_run_reaches_its_target(benchmark, tmp_path):
    devices = min(2, torch.cuda.device_count()) if benchmark == "bert" else 1
    (result,) = trainmark.run(benchmark, quick=True, devices=devices, out=tmp_path, seed=1)
    assert result.status == "success"
    assert sum(result.phases_s.values()) == pytest.approx(result.wall_s, rel=0.01)
    assert result.energy_j > 0


@pytest.mark.parametrize("benchmark", ["resnet50", "bert", "squad", "spark"])
def test_a_step_never_waits_for_the_gpu(benchmark):
    trainer = Trainer(workload_on(benchmark, precision="fp16"))
    trainer.warm_up()
    batch = trainer.workload.synthetic_batch(8, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.accumulate(batch, is_last=True)
        trainer.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_cuda_graphs_train_as_eager_steps_do(tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton supports Ampere and later")
    shared = {
        "quick": True,
        "model": "resnet18",
        "devices": 1,
        "out": tmp_path,
        "seed": 1,
        "max_steps": 6,
    }
    (eager,) = trainmark.run("resnet50", **shared)
    (graphed,) = trainmark.run(
        "resnet50", compile=True, settings={"engine.cuda_graphs": True}, **shared
    )
    assert losses(graphed.run_folder) == pytest.approx(losses(eager.run_folder), rel=0.05)
