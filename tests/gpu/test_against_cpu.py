"""Every benchmark and precision on a GPU, against the CPU. Needs no download, and no DALI."""

import itertools
import sys

import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.models.resnet import Bottleneck

import trainmark
from support import ROOT, execute, losses
from trainmark.data.text.packing import Batch as PackedBatch
from trainmark.hardware import toolchain
from trainmark.hardware.device import claim_device, set_precision
from trainmark.launch.ranks import Ranks
from trainmark.plan.detection import detect_platform
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import dali_is_installed, resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

pytestmark = pytest.mark.gpu
LLAMAS = ["llama31_8b", "llama2_70b_lora"]
BENCHMARKS = ["resnet50", "bert", "squad", "maskrcnn", *LLAMAS, "spark"]
TOLERANCES = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 1e-1, "fp8": 1e-1}
LEAST_COSINES = {"fp32": 0.98, "tf32": 0.95, "fp16": 0.95, "bf16": 0.8, "fp8": 0.8}
VARIANTS = [
    *itertools.product(BENCHMARKS, ["fp32", "tf32", "fp16", "bf16"], ["plain"]),
    *itertools.product(BENCHMARKS[:6], ["fp16", "bf16"], ["tuned"]),
    *itertools.product(["bert", "squad", *LLAMAS], ["fp8"], ["plain", "tuned"]),
    ("maskrcnn", "fp32", "tuned"),
]
STEADY_SETTINGS = {"spark": {"drop_path": 0}, "llama2_70b_lora": {"lora_dropout": 0}}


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


def skip_unless_supported(precision, kernels="plain"):
    try:
        detect_platform().check_supports(precision, compile=False)
    except trainmark.InputError as lacking:
        pytest.skip(str(lacking))
    if kernels == "tuned" and not toolchain.runs_triton(torch.device("cuda")):
        pytest.skip("this GPU has no fused kernels")


@pytest.mark.parametrize(("benchmark", "precision", "kernels"), VARIANTS)
def test_the_loss_and_gradient_equal_the_cpus(benchmark, precision, kernels, monkeypatch):
    skip_unless_supported(precision, kernels)
    # The two devices must draw the same masks and anchors.
    draw = torch.rand
    monkeypatch.setattr(torch, "rand", lambda *size, device=None, **_: draw(*size).to(device))
    shared = {"loader": "torch", "workers": 0, "settings": STEADY_SETTINGS.get(benchmark, {})}
    on_cpu = Trainer(workload_on(benchmark, platform="CPU", kernels="plain", **shared))
    on_gpu = Trainer(workload_on(benchmark, precision=precision, kernels=kernels, **shared))
    # An untrained ResNet-50 is chaotic: rounding alone would turn its gradient.
    for block in on_cpu.model.modules():
        if isinstance(block, Bottleneck) and benchmark == "resnet50":
            block.bn3.weight.data.fill_(0.05)
    on_gpu.model.load_state_dict(on_cpu.model.state_dict())
    on_gpu.scaler = torch.amp.GradScaler(init_scale=256, enabled=precision == "fp16")
    batch, found = first_batch(on_cpu.workload), []
    for trainer, on_device in ((on_cpu, batch), (on_gpu, to_gpu(batch))):
        set_precision(trainer.workload.plan.precision)
        torch.manual_seed(0)
        found.append(trainer.accumulate(on_device, is_last=True).item())
    assert found[1] == pytest.approx(found[0], rel=TOLERANCES[precision])
    gradients = (
        torch.cat([w.grad.flatten().cpu().double() for w in model.parameters() if w.requires_grad])
        for model in (on_cpu.model, on_gpu.model)
    )
    assert torch.cosine_similarity(*gradients, dim=0) > LEAST_COSINES[precision]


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


@pytest.mark.minutes(1)
@pytest.mark.parametrize(
    ("benchmark", "options"),
    [
        ("resnet50", {}),
        ("spark", {}),
        ("resnet50", {"kernels": "tuned"}),
        ("bert", {"kernels": "tuned"}),
        ("squad", {"kernels": "tuned"}),
        ("maskrcnn", {"kernels": "tuned"}),
        ("bert", {"kernels": "tuned", "precision": "fp8"}),
        ("llama31_8b", {}),
        ("llama31_8b", {"precision": "fp8", "settings": {"engine.always_distribute": True}}),
        ("llama2_70b_lora", {}),
        ("llama2_70b_lora", {"precision": "fp8", "settings": {"engine.always_distribute": True}}),
    ],
    ids=str,
)
def test_the_quick_run_reaches_its_target(benchmark, options, tmp_path):
    skip_unless_supported(options.get("precision", "fp32"))
    devices = min(2, torch.cuda.device_count()) if benchmark in ("bert", *LLAMAS) else 1
    shared = {"quick": True, "devices": devices, "workers": 2, "out": tmp_path, "seed": 1}
    (result,) = trainmark.run(benchmark, **shared, **options)
    print(result.steps, result.wall_s, result.metrics, result.kernels)
    assert result.status == "success"
    for kernel in result.kernels:
        assert not kernel["why"].startswith(("it failed", "its err")), kernel
    assert sum(result.phases_s.values()) == pytest.approx(result.wall_s, rel=0.01)
    assert result.energy_j > 0


def test_a_run_through_nccl_resumes_with_its_kernels(tmp_path):
    shared = {"quick": True, "devices": 1, "workers": 1, "out": tmp_path, "seed": 1}
    settings = {"engine.always_distribute": True}
    (first,) = trainmark.run(
        "resnet50", max_steps=8, checkpoint_every=8, settings=settings, **shared
    )
    (second,) = trainmark.run("resnet50", resume=first.run_folder, max_steps=40)
    chosen = [[kernel["chosen"] for kernel in result.kernels] for result in (first, second)]
    assert second.steps == 40
    assert chosen[1] == chosen[0]
    assert min(losses(second.run_folder)[-5:]) < losses(second.run_folder)[0]


def test_shared_batch_norm_equals_the_ordinary_one():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ran = execute([*launcher, ROOT / "tests/spark/two_ranks.py", "cuda"])
    assert ran.code == 0, ran.err


@pytest.mark.parametrize("kernels", ["plain", "tuned"])
@pytest.mark.parametrize("benchmark", ["resnet50", "bert", "squad", "spark", *LLAMAS])
def test_a_step_has_no_host_sync(benchmark, kernels):
    trainer = Trainer(workload_on(benchmark, precision="fp16", kernels=kernels))
    trainer.warm_up()
    batch = trainer.workload.synthetic_batch(8, 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.accumulate(batch, is_last=True)
        trainer.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.minutes(2)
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
        "workers": 1,
    }
    (eager,) = trainmark.run("resnet50", kernels="plain", **shared)
    (by_default,) = trainmark.run("resnet50", **shared)
    (graphed,) = trainmark.run(
        "resnet50", compile=True, settings={"engine.cuda_graphs": True}, **shared
    )
    chosen = {kernel["name"]: kernel["chosen"] for kernel in graphed.kernels}
    assert chosen["cuda_graphs"] == "tuned"
    for result in (graphed, by_default):
        assert losses(result.run_folder) == pytest.approx(losses(eager.run_folder), rel=0.05)
