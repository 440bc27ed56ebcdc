"""Against transformers' own Llama, and the figures that MLPerf's sources give."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainmark.benchmarks.llama31_8b import loss, parallelize, weights
from trainmark.benchmarks.llama31_8b.model import AttentionProjections, Llama, llama31_config
from trainmark.kernels.choice import KernelDispatcher
from trainmark.kernels.fp8 import convert_to_fp8
from trainmark.kernels.linear import Linear
from trainmark.kernels.operator import KernelContext, dispatching
from trainmark.kernels.self_check import error_of
from trainmark.plan.benchmarks import find_benchmark

FULL, QUICK = (find_benchmark("llama31_8b").recipe(quick) for quick in (False, True))
CPU = torch.device("cpu")


def on_meta_device(recipe, dtype=torch.float32):
    return Llama(llama31_config(recipe), recipe.max_length, CPU, dtype)


def llama(recipe=QUICK, seed=1, dtype=torch.float32, fp8=False, stages=parallelize.EAGER):
    model = on_meta_device(recipe, dtype).to_empty(device=CPU)
    if fp8:
        convert_to_fp8(model.model.layers)
    parallelize.apply_stages(model, stages, recipe.recomputed_layers or 0)
    weights.initialise(model, seed)
    return model


def tokens_for(recipe, count=3):
    shape = count, recipe.max_length + 1
    return torch.randint(recipe.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("recomputed", [0, 2])
def test_logits_and_gradients_equal_those_of_transformers(monkeypatch, tmp_path, recomputed):
    monkeypatch.setattr(loss, "MOST_LOGITS", 1)
    recipe = QUICK.replace(max_length=200, recomputed_layers=recomputed)
    ours, tokens = llama(recipe), tokens_for(recipe)
    with torch.no_grad():  # so that attention and the norms' weights matter
        for weight in ours.parameters():
            weight.mul_(4 if weight.ndim > 1 else 1 + torch.rand_like(weight))
    weights.save(ours, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    logits = theirs(tokens[:, :-1]).logits.flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
    (3 * expected).backward()
    (3 * (mean := ours(tokens))).backward()

    close = {"rtol": 1e-4, "atol": 2e-5}
    torch.testing.assert_close(ours.lm_head(ours.features(tokens[:, :-1])), logits, **close)
    torch.testing.assert_close(gradients(ours), gradients(theirs), **close)
    assert mean.item() == pytest.approx(expected.item())
    with torch.no_grad():
        assert ours(tokens).mean().item() == pytest.approx(expected.item())
    # Optimizer state in a checkpoint is matched to the parameters by this order.
    assert list(gradients(ours)) == list(gradients(theirs))


def test_the_full_size_is_the_references():
    model = on_meta_device(FULL)
    counted = sum(weight.numel() for weight in model.parameters())
    assert counted == FULL.size.weights(FULL.vocab_size) == 8_030_261_248
    assert FULL.count_sample_flops() == pytest.approx(421.59e12, rel=2e-4)


def test_the_rotation_has_llama_31s_scaling():
    def frequency(pair):
        unscaled = 500_000 ** (-pair / 64)
        kept = min(1, max(0, (8192 * unscaled / (2 * math.pi) - 1) / (4 - 1)))
        return unscaled * (kept + (1 - kept) / 8)

    sin = on_meta_device(FULL).sin
    expected = [math.sin(100 * frequency(pair)) for pair in range(64)]
    assert sin[100, 0].tolist() == pytest.approx(expected, rel=1e-4, abs=1e-5 / 64)


def test_outputs_start_smaller_and_no_two_weights_are_alike():
    model = llama()
    for name, weight in model.named_parameters():
        if "norm" in name:
            assert (weight == 1).all()
        else:
            expected = 0.02 / (math.sqrt(2 * 3) if "o_proj" in name or "down" in name else 1)
            assert weight.std().item() == pytest.approx(expected, rel=0.03), name
    layers = model.lm_head, llama(seed=2).lm_head, model.model.embed_tokens
    rows = [row for layer in layers for row in layer.weight[:, 0].tolist()]
    assert len(set(rows)) == len(rows)


def test_the_loss_never_holds_all_logits(monkeypatch):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **keywords or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(loss, "MOST_LOGITS", 256 * 1000)
    rows, weight = (torch.randn(count, 8, requires_grad=True) for count in (1024, 1000))
    with Largest() as largest:
        loss.mean_loss(rows, weight, torch.zeros(1024).long()).backward()
    assert largest.elements == 256 * 1000


@pytest.mark.parametrize(
    ("dtype", "fp8", "cosine"),
    [(torch.bfloat16, False, 0.999), (torch.float16, False, 0.999), (torch.bfloat16, True, 0.98)],
)
def test_narrow_precisions_point_the_same_way(dtype, fp8, cosine):
    recipe, flat = QUICK.replace(max_length=16), []
    for model in (llama(recipe), llama(recipe, dtype=dtype, fp8=fp8)):
        (1024 * model(tokens_for(recipe, 2))).backward()
        flat.append(torch.cat([gradient.flatten() for gradient in gradients(model).values()]))
    assert cosine < torch.cosine_similarity(*flat, dim=0) < (0.9995 if fp8 else 1.001)
    assert flat[1].norm() / flat[0].norm() == pytest.approx(1, abs=0.02)


def test_fp8_is_for_training_only():
    tokens = tokens_for(QUICK, 1)
    in_bf16, in_fp8 = (llama(dtype=torch.bfloat16, fp8=fp8).eval() for fp8 in (False, True))
    with torch.no_grad():
        assert torch.equal(in_fp8(tokens), in_bf16(tokens))


def test_a_checkpointed_block_is_recomputed_with_the_same_kernels(monkeypatch):
    monkeypatch.setattr("trainmark.kernels.linear._LEAST_WEIGHTS", 1)
    eager, fused = llama(), llama(QUICK.replace(recomputed_layers=3))
    eager(tokens_for(QUICK)).backward()
    kernels = KernelDispatcher(KernelContext(CPU, "fp32", torch.float32), "tuned")
    with kernels.active():
        mean = fused(tokens_for(QUICK))
    mean.backward()
    assert "linear" in kernels.selection
    torch.testing.assert_close(gradients(fused), gradients(eager))


@pytest.mark.parametrize("name", ["q", "k", "v", "o", "gate", "up", "down"])
def test_a_hook_on_any_linear_layer_acts_as_a_change_of_its_weights_would(name):
    hooked, changed, tokens = llama(), llama(), tokens_for(QUICK, 1)
    path = f"model.layers.1.{'self_attn' if len(name) == 1 else 'mlp'}.{name}_proj"
    unchanged = changed.features(tokens[:, :-1])
    hooked.get_submodule(path).register_forward_hook(lambda layer, inputs, output: 8 * output)
    changed.get_submodule(path).weight.data *= 8
    expected = changed.features(tokens[:, :-1])
    torch.testing.assert_close(hooked.features(tokens[:, :-1]), expected)
    assert not torch.allclose(unchanged, expected, atol=1e-3)


class Lora(nn.Module):
    def __init__(self, weight, dropout):
        super().__init__()
        outputs, inputs = weight.shape
        self.base, self.dropout = Linear(inputs, outputs, bias=False), nn.Dropout(dropout)
        self.base.weight = nn.Parameter(weight, requires_grad=False)
        self.a, self.b = Linear(inputs, 4, bias=False), Linear(4, outputs, bias=False)

    def forward(self, values):
        return self.base(values) + self.b(self.a(self.dropout(values)))


class FusedProjections(AttentionProjections):
    """One adapter serves queries, keys and values, and another the output."""

    def __init__(self, separate, dropout):
        nn.Module.__init__(self)
        parts = [separate.q_proj.weight, separate.k_proj.weight, separate.v_proj.weight]
        self.widths = [len(part) for part in parts]
        self.qkv_proj = Lora(torch.cat(parts), dropout)
        self.o_proj = Lora(separate.o_proj.weight.data, dropout)

    def project(self, hidden):
        return self.qkv_proj(hidden).split(self.widths, dim=1)


def adapted(model, dropout=0.0):
    torch.manual_seed(0)
    for block in model.requires_grad_(False).blocks:
        block.self_attn = FusedProjections(block.self_attn, dropout)
    return model


def trained_gradients(model):
    model(tokens_for(QUICK)).backward()
    return {name: gradient for name, gradient in gradients(model).items() if gradient is not None}


def test_adapters_on_frozen_weights_get_the_gradients_that_merged_weights_imply():
    model, merged = adapted(llama()), llama()
    pairs = []
    for block, twin in zip(model.blocks, merged.blocks, strict=True):
        qkv = [twin.self_attn.q_proj, twin.self_attn.k_proj, twin.self_attn.v_proj]
        pairs += [
            (block.self_attn.qkv_proj, qkv),
            (block.self_attn.o_proj, [twin.self_attn.o_proj]),
        ]
    for adapter, layers in pairs:
        changes = (adapter.b.weight @ adapter.a.weight).split([len(x.weight) for x in layers])
        for layer, change in zip(layers, changes, strict=True):
            layer.weight.data += change

    assert len(trained_gradients(model)) == 2 * len(pairs)
    trained_gradients(merged)
    for adapter, layers in pairs:
        whole = torch.cat([layer.weight.grad for layer in layers])
        torch.testing.assert_close(adapter.a.weight.grad, adapter.b.weight.T @ whole)
        torch.testing.assert_close(adapter.b.weight.grad, whole @ adapter.a.weight.T)


def test_a_checkpointed_block_repeats_an_adapters_dropout():
    kept = trained_gradients(adapted(llama(), dropout=0.5))
    checkpointed = adapted(llama(QUICK.replace(recomputed_layers=3)), dropout=0.5)
    torch.testing.assert_close(trained_gradients(checkpointed), kept, rtol=0, atol=0)


@pytest.mark.system
def test_the_compiled_stages_equal_the_eager_ones_with_an_adapter_in_one_block():
    checkpointed = QUICK.replace(recomputed_layers=1)
    eager, compiled = llama(), llama(checkpointed, stages=parallelize.always_compiled())
    for model in (eager, compiled):
        torch.manual_seed(0)
        projections = model.blocks[2].self_attn
        projections.o_proj = Lora(projections.o_proj.weight.data, dropout=0.0)
    torch.testing.assert_close(trained_gradients(compiled), trained_gradients(eager))


@pytest.mark.system
def test_the_check_before_a_run_accepts_the_compiled_stages_in_16_bits():
    recipe, errors = QUICK.replace(max_length=32), {}
    model = llama(recipe, dtype=torch.bfloat16, stages=parallelize.COMPILED_IF_FASTER)
    context = KernelContext(CPU, "bf16", torch.bfloat16)

    def compare(operator, arguments):
        if operator.name.startswith("compiled") and operator.name not in errors:
            with dispatching(None):
                errors[operator.name] = error_of(operator, context, arguments)
        return operator.eager(*arguments)

    with dispatching(compare):
        model(tokens_for(recipe))
    assert len(errors) == 3
    assert max(errors.values()) < 0.5, errors
