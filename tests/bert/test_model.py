import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from trainmark.benchmarks.bert import attention
from trainmark.benchmarks.bert.architectures import ARCHITECTURES, Architecture
from trainmark.benchmarks.bert.loader import pack_samples, synthetic_lengths
from trainmark.benchmarks.bert.model import PretrainingModel
from trainmark.benchmarks.bert.train import Bert
from trainmark.benchmarks.bert.weights import build_stock
from trainmark.benchmarks.squad.model import AnsweringBert, span_loss
from trainmark.data.text.packing import balanced_share, pack, place
from trainmark.kernels.operator import KernelContext
from trainmark.kernels.self_check import error_of

SMALL = Architecture(2, 32, 4, 64, 2048)
CPU = torch.device("cpu")


def stock_pair(class_name):
    torch.manual_seed(0)
    stock = build_stock(class_name, SMALL, 0.0, "gelu_pytorch_tanh")
    for parameter in stock.parameters():
        parameter.data.normal_(std=0.3)
    return stock, copy.deepcopy(stock)


def padded_inputs(samples):
    def pad(rows):
        return pad_sequence([torch.tensor(row).long() for row in rows], batch_first=True)

    return {
        "input_ids": pad(sample.tokens for sample in samples),
        "token_type_ids": pad(sample.segments for sample in samples),
        "attention_mask": pad(np.ones(len(sample.tokens)) for sample in samples),
    }


def assert_same_loss_and_gradients(loss, model, expected_loss, stock):
    torch.testing.assert_close(loss, expected_loss)
    (loss + expected_loss).backward()
    gradients = ({name: p.grad for name, p in m.named_parameters()} for m in (model, stock))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("grouping", ["cpu", "cuda"])
def test_pretraining_equals_stock_transformers_on_padded_batches(samples, grouping):
    batch, (stock, twin) = samples(11), stock_pair("BertForPreTraining")
    inputs = padded_inputs(batch)
    labels = torch.full_like(inputs["input_ids"], -100)
    for row, sample in zip(labels, batch, strict=True):
        row[sample.masked_positions] = torch.tensor(sample.masked_labels)
    next_labels = torch.tensor([sample.next_label for sample in batch])
    expected = stock(**inputs, labels=labels, next_sentence_label=next_labels).loss
    model = PretrainingModel(twin)
    loss = Bert.loss(None, model, place(pack_samples(batch, grouping), CPU))
    assert_same_loss_and_gradients(loss, model, expected, stock)


def test_answering_equals_stock_transformers_over_real_tokens(samples):
    batch = sorted(samples(7), key=lambda sample: -len(sample.tokens))
    stock, twin = stock_pair("BertForQuestionAnswering")
    inputs, answers = padded_inputs(batch), torch.tensor([[n % 3, 4] for n in range(7)])
    padding = inputs["attention_mask"][..., None] == 0
    stock.qa_outputs.register_forward_hook(lambda _, __, out: out.masked_fill(padding, -1e9))
    expected = stock(**inputs, start_positions=answers[:, 0], end_positions=answers[:, 1]).loss
    tokens, segments, *_ = zip(*batch, strict=True)
    packed = place(pack(tokens, segments, "cpu", {"answers": answers.numpy().ravel()}), CPU)
    model = AnsweringBert(twin)
    assert_same_loss_and_gradients(span_loss(model(packed), packed), model, expected, stock)


def test_the_flash_call_matches_the_kernels_signature_in_both_directions(samples):
    batch = place(pack_samples(samples(4), "cuda"), torch.device("meta"))
    shape = (len(batch["tokens"]), 3, 4, 64)
    projected = torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True)
    context = attention.flash_attention(projected, batch, 0.1)
    context.sum().backward()
    assert context.shape == ((shape[0], 256))
    assert projected.grad.shape == shape


def test_attention_with_dropout_on_a_cpu_equals_the_formula(samples):
    """The run's own check reads the mask from the output, and holds the rest to the textbook."""
    batch = place(pack_samples(samples(6), "cuda"), CPU)
    assert any(group.is_padded for group in batch.groups)
    projected = torch.randn(len(batch["tokens"]), 3, 2, 8, requires_grad=True)
    operator = replace(attention.attention, fused_path=f"{__name__}:grouped")
    assert (
        error_of(operator, KernelContext(CPU, "fp32", torch.float32), (projected, batch, 0.1)) < 1
    )


def grouped(target, *arguments):
    return attention.grouped_attention(*arguments)


def test_cudnn_gets_dense_inputs_of_one_shape_whatever_the_count_of_tokens(samples):
    """torch's cache of cuDNN plans goes by shape, and its backward pass assumes dense memory."""
    calls = []

    class Library(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is not torch.ops.aten._cudnn_attention_forward:
                return function(*arguments, **keywords or {})
            assert all(tensor.is_contiguous() for tensor in arguments[:3])
            names = [formal.name for formal in function.default._schema.arguments]
            given = dict(zip(names, arguments, strict=False))
            assert given["dropout_p"] == 0.1
            assert given["compute_log_sumexp"] is True
            calls.append((given["query"].shape, given["max_q"], given["cum_seq_q"].dtype))
            return (given["value"],)

    for seed in range(3):
        batch = place(pack_samples(samples(4, seed), "cuda"), CPU)
        projected = torch.randn(len(batch["tokens"]), 3, 2, 8)
        with Library():
            context = attention.cudnn_attention(None, projected, batch, 0.1)
        assert torch.equal(context, projected[:, 2].flatten(1))
    assert set(calls) == {((4 * 512, 2, 8), 512, torch.int32)}


def test_bert_large_has_its_published_size():
    with torch.device("meta"):
        stock = build_stock("BertForPreTraining", ARCHITECTURES["bert-large-uncased"], 0.1, "gelu")
    assert sum(p.numel() for p in PretrainingModel(stock).parameters()) == 336_226_108


@given(st.integers(1, 8), st.integers(1, 12), st.integers(0, 99))
def test_ranks_get_equal_counts_and_tokens_within_one_sequence(world, batch, seed):
    lengths = np.random.default_rng(seed).integers(1, 513, world * batch)
    shares = [balanced_share(lengths, rank, world) for rank in range(world)]
    assert sorted(np.concatenate(shares)) == list(range(world * batch))
    assert {len(share) for share in shares} == {batch}
    assert np.ptp([lengths[share].sum() for share in shares]) <= np.ptp(lengths)


def test_synthetic_lengths_have_the_official_mean():
    lengths = synthetic_lengths(1000, 512, np.random.default_rng(0))
    assert np.mean(lengths) == pytest.approx(254, abs=2)
    assert max(lengths) == 512


@pytest.mark.system
def test_compiled_layers_are_not_recompiled_for_each_length(samples):
    torch._dynamo.reset()
    _, twin = stock_pair("BertForPreTraining")
    model = PretrainingModel(twin)
    batches = [place(pack_samples(samples(5, seed), "cpu"), CPU) for seed in range(4)]
    eager = [Bert.loss(None, model, batch) for batch in batches]
    model.compile_layers()
    Bert.loss(None, model, batches[0]).backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close([Bert.loss(None, model, batch) for batch in batches], eager)
