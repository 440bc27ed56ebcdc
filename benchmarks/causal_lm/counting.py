"""Counts a model's parameters, FLOPs and activations, layer by layer, without allocating it."""

from functools import partial
from typing import Any

import torch
from torch import nn

from trainmark.benchmarks.causal_lm.architecture import layers_of, separable_layers, size_of
from trainmark.benchmarks.causal_lm.recipe import Facts, Part
from trainmark.train.tracing import Counts, Tracer


def count(model: Any, config_text: str, length: int) -> Facts:
    """Trace one sequence through a model on the meta device, which is spoiled by this."""
    layers, config = layers_of(model), model.config
    separable = separable_layers(model)
    sizes = [size_of(layer) if layer in separable else 0 for layer in layers]
    rest_size = size_of(model) - sum(sizes)
    model.to(torch.bfloat16)
    tracer, of_layers = Tracer(model, length), [Counts() for _ in layers]
    rest = tracer.counts
    for layer, counts in zip(layers, of_layers, strict=True):
        layer.register_forward_pre_hook(partial(_set, tracer, "counts", counts))
        layer.register_forward_hook(partial(_set, tracer, "counts", rest))
    _count_only_chosen_experts(model, tracer)
    tokens = torch.zeros(1, length, dtype=torch.long, device="meta")
    with tracer.tracing():
        logits = model(input_ids=tokens, use_cache=False)["logits"]
    parts = [
        _part(counts, size, attended_share(config, number, length))
        for number, (counts, size) in enumerate(zip(of_layers, sizes, strict=True))
    ]
    kinds = list(dict.fromkeys(parts))
    embedding = next(module for module in model.modules() if isinstance(module, nn.Embedding))
    return Facts(
        config=config_text,
        vocab_size=logits.shape[-1],
        hidden_bytes=2 * length * getattr(config, "hidden_size", embedding.embedding_dim),
        kinds_of_layer=tuple(kinds),
        layer_kinds=tuple(map(kinds.index, parts)),
        rest=_part(rest, rest_size, 0.5),
    )


def _set(tracer: Tracer, name: str, value: object, *_: object) -> None:
    setattr(tracer, name, value)


def _count_only_chosen_experts(model: Any, tracer: Tracer) -> None:
    """Leave out the wasted work of a model that sends each token through all its experts."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextExperts":
            share = model.config.num_experts_per_tok / module.num_experts
            module.register_forward_pre_hook(partial(_set, tracer, "useful_share", share))
            module.register_forward_hook(partial(_set, tracer, "useful_share", 1.0))


def _part(counts: Counts, parameters: int, attended: float) -> Part:
    return Part(
        parameters=parameters,
        flops=round(counts.flops + attended * counts.attention_flops),
        memory_bytes=round(counts.memory_bytes),
        launches=counts.launches,
        saved_bytes=counts.saved_bytes,
    )


def attended_share(config: Any, layer: int, length: int) -> float:
    """Return the share of all pairs of tokens that a layer's mask lets attend.

    It is a half for causal attention, as in Llama's formula, and less with a window or chunks.
    """
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    kind = kinds[layer] if kinds and layer < len(kinds) else None
    if kind == "chunked_attention" and (chunk := config.attention_chunk_size):
        whole_chunks, rest = divmod(length, chunk)
        return float(whole_chunks * chunk**2 + rest**2) / 2 / length**2
    window = None
    if kind == "local":
        window = config.window_size
    elif kind is None or "sliding" in kind:
        window = getattr(config, "sliding_window", None)
    # Sparse attention picks so many of the earlier tokens.
    window = min(window or getattr(config, "index_topk", None) or length, length)
    return float(window * (length - window / 2)) / length**2
