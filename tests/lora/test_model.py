"""Against transformers with peft, and the figures that MLPerf's sources give."""

import itertools

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional

from trainmark.benchmarks.llama2_70b_lora import adapters, layers, stages
from trainmark.benchmarks.llama2_70b_lora.data import Corpus
from trainmark.benchmarks.llama2_70b_lora.model import AdaptedLlama
from trainmark.benchmarks.llama2_70b_lora.rows import UNSCORED, Rows
from trainmark.benchmarks.llama31_8b import loss
from trainmark.kernels import linear
from trainmark.kernels.fp8 import FORWARD_TYPE
from trainmark.kernels.operator import KernelContext, dispatching
from trainmark.kernels.self_check import error_of
from trainmark.launch.ranks import Ranks
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

FULL = find_benchmark("llama2_70b_lora").recipe(quick=False)
CPU, LENGTH = torch.device("cpu"), 200
#: Written out, so that nothing of the model under test decides the reference.
SMALL_LLAMA_2 = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "pad_token_id": None,
    "eos_token_id": 2,
    # Large enough for attention to matter.
    "initializer_range": 0.08,
    "attn_implementation": "eager",
}
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def workload_of(weights=None, precision="fp32", **settings):
    options = Options(
        platform="CPU", quick=True, weights=weights, settings={"max_length": LENGTH, **settings}
    )
    plan = resolve("llama2_70b_lora", options).replace(precision=precision)
    return make_workload(plan, Ranks(Placement(), CPU), seed=1)


def with_random_norms(model):
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.rand_like(weight)
    return model


def trained_a_little(model):
    """B starts at 0, which would leave the adapters without effect and A without a gradient."""
    random = torch.Generator().manual_seed(0)
    for name, weight in model.adapters.items():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05, generator=random)
    return model


def rows(count=3):
    return np.random.default_rng(0).integers(256, size=(count, LENGTH))


def peft_name(name):
    return f"base_model.model.{name.removesuffix('.weight')}.default.weight"


def gradients(model):
    return {name: weight.grad for name, weight in model.adapters.items()}


@pytest.fixture
def stock_llama(tmp_path):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL_LLAMA_2)
    model = with_random_norms(transformers.LlamaForCausalLM(config))
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    return model


@pytest.mark.parametrize("recomputed", [0, 2])
def test_logits_loss_and_gradients_equal_those_of_llama_with_peft(
    stock_llama, tmp_path, monkeypatch, recomputed
):
    """peft's three adapters on q, k and v are the fused one if they share their A."""
    monkeypatch.setattr(loss, "MOST_LOGITS", 1)
    workload = workload_of(tmp_path, lora_dropout=0, recomputed_layers=recomputed)
    ours = trained_a_little(workload.build_model())
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    theirs = peft.get_peft_model(
        stock_llama, peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets)
    )
    their_parts = {}
    for name, weight in ours.adapters.items():
        names = [name.replace("qkv", part) for part in "qkv"] if "qkv" in name else [name]
        owners = [theirs.get_submodule(peft_name(each).removesuffix(".weight")) for each in names]
        if "lora_A" in name:
            their_parts[name] = [torch.nn.Parameter(weight.detach().clone())]
        else:
            parts = weight.detach().split([owner.out_features for owner in owners])
            their_parts[name] = [torch.nn.Parameter(part.clone()) for part in parts]
        for owner, part in zip(owners, itertools.cycle(their_parts[name])):
            owner.weight = part

    tokens = torch.from_numpy(rows())
    expected = theirs(tokens, labels=tokens)
    (3 * expected.loss).backward()
    (3 * (mean := ours(workload._batch(rows(), rows())))).backward()

    logits = ours.lm_head(ours.features(tokens)).view_as(expected.logits)
    torch.testing.assert_close(logits, expected.logits, **CLOSE)
    assert mean.item() == pytest.approx(expected.loss.item())
    their_gradients = {
        name: torch.cat([part.grad for part in parts]) for name, parts in their_parts.items()
    }
    assert all(gradient.abs().max() > 1e-3 for gradient in their_gradients.values())
    torch.testing.assert_close(gradients(ours), their_gradients, **CLOSE)


def fused_reference(folder):
    """transformers' Phi-3 is a Llama with fused q, k and v. Save it in MLPerf's fused form."""
    torch.manual_seed(0)
    model = with_random_norms(
        transformers.Phi3ForCausalLM(transformers.Phi3Config(**SMALL_LLAMA_2))
    )
    tensors = model.state_dict()
    for name in [name for name in tensors if "gate_up" in name]:
        for part, values in zip(("gate", "up"), tensors.pop(name).chunk(2), strict=True):
            tensors[name.replace("gate_up", part)] = values.clone()
    save_file(tensors, folder / "model.safetensors")
    config = peft.LoraConfig(
        r=16, lora_alpha=32, lora_dropout=0.1, target_modules=["qkv_proj", "o_proj"]
    )
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("recomputed", [0, 3])
def test_steps_with_dropout_equal_those_of_the_references_stack(tmp_path, monkeypatch, recomputed):
    """The reference is a fused model, peft, torch's AdamW and transformers' schedule."""
    monkeypatch.setattr(
        layers, "cpu_mask", lambda like, p: torch.empty_like(like).bernoulli_(1 - p)
    )
    theirs = fused_reference(tmp_path).train()
    settings = {"learning_rate": 4e-4, "training_steps": 6, "warmup_share": 0.2}
    workload = workload_of(tmp_path, recomputed_layers=recomputed, global_batch_size=3, **settings)
    trainer, schedule = Trainer(workload), workload.plan.schedule(100)
    trained = {name: theirs.get_parameter(peft_name(name)) for name in trainer.model.adapters}
    assert len(trained) == len([w for w in theirs.parameters() if w.requires_grad])
    for name, weight in trained.items():
        weight.data.copy_(trainer.model.adapters[name])
    optimizer = torch.optim.AdamW(trained.values(), 4e-4, (0.9, 0.999), 1e-8, weight_decay=1e-4)
    cosine = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 6)

    tokens = torch.from_numpy(rows())
    for step in range(5):
        torch.manual_seed(step)
        expected = theirs(tokens, labels=tokens).loss
        expected.backward()
        assert torch.nn.utils.clip_grad_norm_(trained.values(), 0.3) > 0.3
        optimizer.step()
        optimizer.zero_grad()
        cosine.step()
        torch.manual_seed(step)
        workload.adjust_optimizer(trainer.optimizer, step, schedule)
        found = trainer.accumulate(workload._batch(rows(), rows()), is_last=True)
        trainer.update()
        assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(trainer.model.adapters, trained, rtol=0, atol=2e-5)


@pytest.mark.parametrize("eval_batch_size", [1, 4])
def test_the_metric_is_the_mean_of_each_rows_own_mean(stock_llama, tmp_path, eval_batch_size):
    tokens = rows(7)
    labels = tokens.copy()
    # The first label of a row is never a target, so the last two rows have none.
    for row, scored in enumerate([slice(2), slice(50, 53), slice(9, None), slice(-1, None)]):
        labels[row] = UNSCORED
        labels[row, scored] = tokens[row, scored]
    labels[5], labels[6, 1:] = UNSCORED, UNSCORED
    with torch.no_grad():
        each = [
            stock_llama(row[None], labels=label[None]).loss.item()
            for row, label in zip(*map(torch.from_numpy, (tokens[:5], labels[:5])), strict=True)
        ]
        by_token = stock_llama(torch.from_numpy(tokens), labels=torch.from_numpy(labels)).loss

    workload = workload_of(tmp_path, eval_batch_size=eval_batch_size)
    trainer = Trainer(workload)
    workload._corpus = Corpus(Rows(tokens, tokens), Rows(tokens, labels), "", ())
    evaluation = trainer.evaluate()
    assert evaluation.samples == 7
    assert evaluation.metrics["loss"] == pytest.approx(np.mean(each), rel=1e-6)
    assert np.mean(each) != pytest.approx(by_token.item(), rel=1e-3)


@pytest.mark.parametrize(("precision", "frozen_gb"), [("bf16", 138.0), ("fp8", 69.5)])
def test_the_full_size_is_the_references(precision, frozen_gb):
    model = AdaptedLlama(FULL, CPU, precision)
    trained = sum(weight.numel() for weight in model.adapters.values())
    frozen = {name: w for name, w in model.named_parameters() if not w.requires_grad}
    spec = FULL.describe_sharding()
    assert trained == spec.trained_parameters == 44_564_480
    assert {weight.dtype for weight in model.adapters.values()} == {torch.float32}
    assert model.state_dict().keys() == model.adapters.keys()
    counted = sum(weight.numel() for name, weight in frozen.items() if "scales" not in name)
    assert counted == spec.frozen_parameters == 68_976_648_192
    assert sum(w.nbytes for w in frozen.values()) / 1e9 == pytest.approx(frozen_gb, abs=0.1)
    # NVIDIA counts 2,598 TFLOP, with more for attention.
    assert FULL.count_sample_flops() == pytest.approx(2598e12, rel=0.04)
    # The fastest and the slowest of RoPE's frequencies, at a base of 10,000 and unscaled.
    assert model.sin[1, 0, 0].item() == pytest.approx(np.sin(1))
    assert model.sin[8191, 0, -1].item() == pytest.approx(np.sin(8191 / 10_000 ** (63 / 64)))


def test_the_adapters_start_as_pefts_do():
    model = workload_of().build_model()
    for name, weight in model.adapters.items():
        if "lora_B" in name:
            assert not weight.any()
        else:
            assert weight.abs().max().item() == pytest.approx(128**-0.5, rel=0.01)
            assert weight.std().item() == pytest.approx(128**-0.5 / 3**0.5, rel=0.05)
    first = next(iter(model.adapters.values())).clone()
    adapters.initialise(model, seed=2)
    assert not torch.equal(first, next(iter(model.adapters.values())))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.03), ("fp8", 0.25)])
def test_fewer_bits_give_nearly_the_same_loss_and_gradients(precision, tolerance):
    """The base is the quick one, whose weights are trained and so have unlike scales."""
    outcomes = []
    for workload in (workload_of(lora_dropout=0), workload_of(None, precision, lora_dropout=0)):
        model = trained_a_little(workload.build_model())
        workload.open_data()
        batch = next(workload.train_batches(0))
        (training := model(batch)).backward()
        with torch.no_grad():
            scored = model.eval()(batch).mean()
        gradient = torch.cat([each.flatten() for each in gradients(model).values()])
        outcomes.append((training.item(), scored.item(), gradient))
    (*exact_losses, exact), (*rounded_losses, rounded) = outcomes
    assert rounded_losses == pytest.approx(exact_losses, rel=0.01)
    assert 0 < (rounded - exact).norm() / exact.norm() < tolerance


def test_fp8_keeps_its_precision_in_rows_and_tokens_of_any_size():
    random = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-4, 3, 64)[:, None]
    weight, values = (torch.randn(64, 32, generator=random) * sizes for _ in range(2))
    layer = layers.FrozenLinear(32, 64, FORWARD_TYPE)
    layer.set_rows(slice(None), weight)
    found = layer(values.bfloat16()).float()
    error = (found - functional.linear(values, weight)) / (sizes * sizes.T)
    assert error.abs().max() < 0.2 * 32**0.5


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_the_self_check_passes_a_right_stage_with_dropout_and_fails_a_wrong_adapter(
    monkeypatch, precision
):
    workload = workload_of(None, precision)
    model, calls = workload.build_model(), {}
    stages.apply_stages(model, stages.COMPILED_IF_FASTER, 0)

    def record(operator, arguments):
        calls[operator.name] = operator, arguments
        return operator.eager(*arguments)

    with dispatching(record):
        model(workload.synthetic_batch(1, 0))
    context = KernelContext(CPU, precision, torch.bfloat16)

    def error_with(stage, name):
        operator, arguments = calls[f"compiled_{name}"]
        monkeypatch.setitem(vars(operator), "_fused", lambda context, *rest: stage(*rest))
        return error_of(operator, context, arguments)

    def forgetting_the_adapters_output(*arguments):
        for module in arguments[:2]:
            for layer in module.modules():
                if isinstance(layer, layers.AdaptedLinear):
                    layer.lora_B.weight.data.zero_()
        return stages.EAGER.before_attention(*arguments)

    for name, stage in stages.EAGER._asdict().items():
        traced = torch.compile(stage, backend="aot_eager", fullgraph=True)
        assert error_with(traced, name) < 1, name
    assert error_with(forgetting_the_adapters_output, "before_attention") > 1


@pytest.mark.parametrize("recomputed", [0, 2])
def test_matmuls_through_onednn_give_the_eager_gradients(monkeypatch, recomputed):
    monkeypatch.setattr(linear, "_LEAST_WEIGHTS", 0)
    workload = workload_of(recomputed_layers=recomputed)
    model, found, fused_calls = trained_a_little(workload.build_model()), [], []

    def fused(operator, arguments):
        if operator.name != "linear":
            return operator.eager(*arguments)
        fused_calls.append(arguments)
        return operator.fused(KernelContext(CPU, "fp32", torch.float32), *arguments)

    for dispatch in (None, fused):
        model.zero_grad()
        torch.manual_seed(0)
        with dispatching(dispatch):
            model(workload.synthetic_batch(2, 0)).backward()
        found.append(gradients(model))
    assert fused_calls
    torch.testing.assert_close(*found, **CLOSE)


@pytest.mark.system
def test_compiled_stages_give_the_eager_gradients_with_dropout_and_checkpointing():
    """Inductor really compiles here, so its recomputation and its fusions are in the test."""
    workload = workload_of(max_length=32)
    model, found = trained_a_little(workload.build_model()), []
    torch.compiler.reset()
    for chosen, checkpointed in ((stages.EAGER, 0), (stages.always_compiled(), 2)):
        stages.apply_stages(model, chosen, checkpointed)
        model.zero_grad()
        torch.manual_seed(0)
        model(workload.synthetic_batch(2, 0)).backward()
        found.append(gradients(model))
    torch.testing.assert_close(*found, **CLOSE)
