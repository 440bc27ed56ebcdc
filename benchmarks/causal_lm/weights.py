"""Gives a model that may be sharded transformers' own initial weights.

Every rank draws each layer whole, from the same seed, and keeps its rows. So any layout starts from
the same weights, and no rank ever holds more than one whole layer and the embeddings.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainmark import local_rows, local_shard
from trainmark.benchmarks.causal_lm.architecture import separable_layers

_DEVIATION = 0.02
_ROUTERS = (".gate.weight", ".router.weight")
_ATTENTION_OUTPUTS = (".o_proj.weight", ".out_proj.weight", ".dense.weight")
_ATTENTION_SCALE = 0.01


@contextmanager
def keeping_ties(model: nn.Module) -> Iterator[None]:
    """Tie weights again that were one, since leaving the meta device makes one for each use."""
    names_by_weight = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names_by_weight[id(weight)].append(name)
    yield
    for first, *others in names_by_weight.values():
        for name in others:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


@torch.no_grad()
def initialise(model: nn.Module, twin: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Fill the weights and buffers of `model` by way of a `twin` on the meta device."""
    layers, filled = set(separable_layers(twin)), set()
    in_layers = {module for layer in layers for module in layer.modules()}
    has_experts = any(".experts." in name for name, _ in twin.named_parameters())
    with keeping_ties(twin):
        for module in twin.modules():
            if module not in in_layers:
                _allocate(module, device)

    def keep(part: nn.Module, prefix: str) -> None:
        for name, drawn in part.named_parameters(prefix):
            if name not in filled:
                _keep_rows(
                    model.get_parameter(name), _balanced(name, drawn) if has_experts else drawn
                )
                filled.add(name)
        for name, buffer in part.named_buffers(prefix, remove_duplicate=False):
            if not buffer.is_meta:
                # Tables of positions are added to the activations. Frequencies need all their bits.
                is_table = buffer.is_floating_point() and buffer.ndim > 1 and "freq" not in name
                owner, _, attribute = name.rpartition(".")
                kept = buffer.to(dtype) if is_table else buffer
                setattr(model.get_submodule(owner), attribute, kept)

    def visit(module: nn.Module, name: str, owner: Any) -> None:
        owner = module if isinstance(module, PreTrainedModel) else owner
        if module in layers:
            for inner in module.modules():
                _allocate(inner, device)
        for child_name, child in module.named_children():
            visit(child, f"{name}.{child_name}".lstrip("."), owner)
        owner._init_weights(module)
        if module in layers:
            keep(module, name)
            module.to_empty(device="meta")

    visit(twin, "", twin)
    keep(twin, "")


def _allocate(module: nn.Module, device: torch.device) -> None:
    """Allocate a module's own tensors, with plain values in case transformers passes one over."""
    module.to_empty(device=device, recurse=False)
    for weight in module.parameters(recurse=False):
        if isinstance(module, nn.Linear | nn.Embedding):
            weight.zero_()
        else:
            weight.normal_(std=_DEVIATION)
    for buffer in module.buffers(recurse=False):
        buffer.zero_()


def _balanced(name: str, weight: Tensor) -> Tensor:
    """Change a mixture's weight so that its tokens spread over the experts, as after training."""
    if name.endswith(_ROUTERS):
        # A router that starts as zeros sends all tokens to the same experts.
        return torch.where(weight.any(), weight, _DEVIATION * torch.randn_like(weight))
    if name.endswith(_ATTENTION_OUTPUTS):
        # Untrained attention averages the tokens, until in a deep layer they all look alike.
        return _ATTENTION_SCALE * weight
    return weight


def _keep_rows(weight: Tensor, drawn: Tensor) -> None:
    rows = local_rows(weight)
    local_shard(weight).copy_(drawn.reshape(weight.shape)[rows.start : rows.stop])
