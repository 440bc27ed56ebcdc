"""Against transformers' own Llama, and the figures that MLPerf's sources give."""

import math

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from trainmark.benchmarks.llama31_8b import layers, loss, weights
from trainmark.benchmarks.llama31_8b.model import Execution, Llama
from trainmark.kernels.choice import KernelDispatcher
from trainmark.kernels.operator import KernelContext, dispatching
from trainmark.kernels.self_check import error_of
from trainmark.plan.benchmarks import find_benchmark

FULL, QUICK = (find_benchmark("llama31_8b").recipe(quick) for quick in (False, True))
CPU = torch.device("cpu")


def llama(recipe=QUICK, seed=1, dtype=torch.float32, **execution):
    model = Llama(recipe, Execution(CPU, dtype, **execution)).to_empty(device=CPU)
    weights.initialise(model, seed)
    return model


def tokens_for(recipe, count=3):
    shape = count, recipe.max_length + 1
    return torch.randint(recipe.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def gradients(model):
    return {name: own.grad for name, own in model.named_parameters()}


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
    with torch.no_grad():
        assert [mean.item(), ours(tokens).mean().item()] == pytest.approx([expected.item()] * 2)


def test_the_full_size_is_the_references():
    model = Llama(FULL, Execution(CPU, torch.float32))
    counted = sum(own.numel() for own in model.parameters())
    assert counted == FULL.size.weights(FULL.vocab_size) == 8_030_261_248
    assert FULL.count_sample_flops() == pytest.approx(421.59e12, rel=2e-4)


def test_the_rotation_has_llama_31s_scaling():
    def frequency(pair):
        plain = 500_000 ** (-pair / 64)
        kept = min(1, max(0, (8192 * plain / (2 * math.pi) - 1) / (4 - 1)))
        return plain * (kept + (1 - kept) / 8)

    _, sin = Llama(FULL, Execution(CPU, torch.float32))._rotation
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
    rows = [row for own in (model, llama(seed=2)) for row in own.lm_head.weight[:, 0].tolist()]
    rows += model.model.embed_tokens.weight[:, 0].tolist()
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
        loss.mean_loss(rows, weight, torch.zeros(1024).long(), layers.softmax_loss).backward()
    assert largest.elements == 256 * 1000


@pytest.mark.parametrize(
    ("dtype", "fp8", "cosine"),
    [(torch.bfloat16, False, 0.999), (torch.float16, False, 0.999), (torch.bfloat16, True, 0.98)],
)
def test_narrow_precisions_point_the_same_way(dtype, fp8, cosine):
    recipe, flat = QUICK.replace(max_length=16), []
    for model in (llama(recipe), llama(recipe, dtype=dtype, fp8=fp8)):
        (1024 * model(tokens_for(recipe, 2))).backward()
        flat.append(torch.cat([own.flatten() for own in gradients(model).values()]))
    assert cosine < torch.cosine_similarity(*flat, dim=0) < (0.9995 if fp8 else 1.001)
    assert flat[1].norm() / flat[0].norm() == pytest.approx(1, abs=0.02)


def test_a_recomputed_layer_takes_the_same_tuned_forms(monkeypatch):
    monkeypatch.setattr("trainmark.kernels.linear._LEAST_WEIGHTS", 1)
    plain, tuned = llama(), llama(QUICK.replace(recomputed_layers=3))
    plain(tokens_for(QUICK)).backward()
    kernels = KernelDispatcher(KernelContext(CPU, "fp32", torch.float32), "tuned")
    with kernels.active():
        mean = tuned(tokens_for(QUICK))
    mean.backward()
    assert "linear" in kernels.selection
    torch.testing.assert_close(gradients(tuned), gradients(plain))


@pytest.mark.system
def test_the_compiled_forms_equal_the_plain_ones():
    models = llama(), llama(QUICK.replace(recomputed_layers=1), forms=layers.compiled_forms())
    for model in models:
        model(tokens_for(QUICK)).backward()
    torch.testing.assert_close(*map(gradients, models))


@pytest.mark.system
def test_the_check_before_a_run_accepts_the_compiled_forms_in_16_bits():
    recipe, errors = QUICK.replace(max_length=32), {}
    model = llama(recipe, dtype=torch.bfloat16, forms=layers.CHECKED)

    def compare(operator, arguments):
        if operator.name.startswith("compiled") and operator.name not in errors:
            with dispatching(None):
                errors[operator.name] = error_of(
                    operator, KernelContext(CPU, "bf16", torch.bfloat16), arguments
                )
        return operator.eager(*arguments)

    with dispatching(compare):
        model(tokens_for(recipe))
    assert (len(errors), max(errors.values()) < 0.5) == (3, True), errors
