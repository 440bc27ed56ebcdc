"""What can be checked of the GPU path without one."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainmark.benchmarks.bert import attention
from trainmark.data.text.packing import Batch
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

STATIC = ["resnet50", "bert", "squad", "spark"]


def workload_of(benchmark, device="cpu", **options):
    plan = resolve(benchmark, Options(platform="CPU", quick=True, **options))
    return make_workload(plan, Ranks(Placement(), torch.device(device)), seed=0)


class Watch(TorchDispatchMode):
    """Records the operations that are host syncs on a GPU, and tensors that lie elsewhere."""

    def __init__(self, device):
        super().__init__()
        self.device = device
        self.names, self.host_syncs, self.strays = [], [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        output = operation(*arguments, **keywords or {})
        self.names.append(operation.__name__)
        tensors = [leaf for leaf in tree_leaves([arguments, output]) if torch.is_tensor(leaf)]
        if operation.__name__.startswith(
            ("_local_scalar_dense", "nonzero", "masked_select", "nms")
        ):
            self.host_syncs.append(operation.__name__)
        if any(tensor.device.type != self.device and tensor.ndim for tensor in tensors):
            self.strays.append(operation.__name__)
        return output


def host_syncs_in_a_step(benchmark, precision, batch_size=2):
    trainer = Trainer(workload_of(benchmark, precision=precision))
    batch = trainer.workload.synthetic_batch(batch_size, 0)
    with Watch("cpu") as watch:
        trainer.accumulate(batch, is_last=True)
        trainer.update()
        trainer.loss_scale()
    return watch.host_syncs


@pytest.mark.parametrize(
    ("benchmark", "precision"), [(name, "fp32") for name in STATIC] + [("bert", "fp16")]
)
def test_a_step_has_no_host_sync(benchmark, precision):
    assert host_syncs_in_a_step(benchmark, precision) == []


@pytest.mark.parametrize("benchmark", STATIC)
def test_forward_and_backward_make_no_tensor_on_the_host(benchmark):
    source, workload = workload_of(benchmark), workload_of(benchmark, "meta")
    source.build_model()
    batch, model = source.synthetic_batch(3, 0), workload.build_model()
    if isinstance(batch, Batch):
        on_meta = {name: tensor.to("meta") for name, tensor in batch.tensors.items()}
        batch = Batch(on_meta, batch.groups)
    else:
        batch = type(batch)(*(part.to("meta") for part in batch))
    with Watch("meta") as watch:
        workload.loss(model, batch).backward()
    assert watch.strays == []


def empty_on_gpu(tensors):
    return {
        name: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
        for name, tensor in tensors.items()
    }


@pytest.mark.parametrize("benchmark", ["bert", "squad"])
def test_flash_attention_takes_the_packed_tokens_of_a_fake_gpu(benchmark, monkeypatch):
    monkeypatch.setattr(attention, "_has_flash", lambda device: True)
    workload = workload_of(benchmark)
    model, batch = workload.build_model(), workload.synthetic_batch(3, 0)
    shapes = [output.shape for output in tree_leaves(model(batch))]
    with FakeTensorMode(), torch.no_grad():
        weights = empty_on_gpu(dict(model.named_parameters()) | dict(model.named_buffers()))
        tensors = empty_on_gpu(batch.tensors)
        torch.set_autocast_enabled("cuda", True)
        try:
            with Watch("cuda") as watch:
                outputs = torch.func.functional_call(model, weights, Batch(tensors, batch.groups))
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert watch.names.count("_flash_attention_forward.default") == len(model.bert.encoder.layer)
    assert [output.shape for output in tree_leaves(outputs)] == shapes
    assert watch.strays == []
    assert watch.host_syncs == []


@pytest.mark.system
def test_resnet50_compiles_without_a_graph_break():
    workload = workload_of("resnet50")
    model = workload.build_model()
    found = torch._dynamo.explain(model)(workload.synthetic_batch(2, 0).images)
    assert found.graph_count == 1
    assert found.graph_break_count == 0


@pytest.mark.parametrize("benchmark", ["bert", "squad", "maskrcnn"])
def test_every_weight_gets_a_gradient_under_autocast(benchmark):
    trainer = Trainer(workload_of(benchmark, precision="bf16"))
    trainer.accumulate(trainer.workload.synthetic_batch(2, 0), is_last=True)
    weights = trainer.model.named_parameters()
    assert [name for name, weight in weights if weight.grad is None] == []
