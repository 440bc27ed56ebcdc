"""transformers' model, with its loss, its mixed precision and its activation checkpointing.

Each layer computes on copies of its weights in the run's precision, as it does under FSDP. Autocast
would leave the experts of a mixture in 32 bits, and so time other work on one GPU than on several.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainmark.benchmarks.causal_lm.architecture import layers_of
from trainmark.benchmarks.causal_lm.recipe import MOST_LOGITS


class _Slot(NamedTuple):
    """Where a weight is kept, and the shape in which the model's code expects it."""

    module: nn.Module
    name: str
    shape: torch.Size


def _slots(modules: Iterable[nn.Module]) -> list[_Slot]:
    return [
        _Slot(module, name, weight.shape)
        for module in modules
        for name, weight in module.named_parameters(recurse=False)
    ]


@contextmanager
def _computing_in(dtype: torch.dtype, slots: list[_Slot]) -> Iterator[None]:
    """Give the modules their weights in `dtype` and in their own shapes, for one forward pass."""
    stored = [getattr(slot.module, slot.name) for slot in slots]
    cast = {id(weight): weight.to(dtype) for weight in dict.fromkeys(stored)}
    for (module, name, shape), weight in zip(slots, stored, strict=True):
        # `setattr` takes only a leaf for a parameter.
        copy = cast[id(weight)]
        module._parameters[name] = copy if copy.shape == shape else copy.view(shape)
    try:
        yield
    finally:
        for (module, name, _), weight in zip(slots, stored, strict=True):
            module._parameters[name] = weight


class _LayerForward:
    """Takes the place of a layer's `forward`, within the hooks that gather its weights."""

    def __init__(self, layer: nn.Module, dtype: torch.dtype, is_checkpointed: bool) -> None:
        self.inner: Callable[..., Any] = layer.forward
        self._slots, self._dtype = _slots(layer.modules()), dtype
        self._is_checkpointed = is_checkpointed

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        def run(*arguments: Any) -> Any:
            with _computing_in(self._dtype, self._slots):
                return self.inner(*arguments, **keywords)

        if self._is_checkpointed and torch.is_grad_enabled():
            return checkpoint(run, *arguments, use_reentrant=False)
        return run(*arguments)


class LanguageModel(nn.Module):
    """A causal language model that returns its loss. It starts out on the meta device."""

    def __init__(self, model: Any, dtype: torch.dtype, checkpointed_layers: int) -> None:
        super().__init__()
        self.model, self._dtype = model, dtype
        layers = layers_of(model)
        in_layers = set(layers.modules())
        self._slots = _slots(module for module in model.modules() if module not in in_layers)
        self._forwards = [
            _LayerForward(layer, dtype, number < checkpointed_layers)
            for number, layer in enumerate(layers)
        ]
        for layer, forward in zip(layers, self._forwards, strict=True):
            layer.forward = forward
        self._store_by_rows()

    def _store_by_rows(self) -> None:
        """Store stacked experts as one matrix, and scalars as vectors, since FSDP shards by rows.

        Eight experts on 64 GPUs would otherwise be padded to 64.
        """
        reshaped: dict[nn.Parameter, nn.Parameter] = {}
        for module, name, shape in _slots(self.modules()):
            if len(shape) not in (1, 2):
                weight = getattr(module, name)
                rows = weight.flatten(0, -2) if shape else weight.reshape(1)
                stored = reshaped.setdefault(weight, nn.Parameter(rows, weight.requires_grad))
                setattr(module, name, stored)

    def compile_layers(self) -> None:
        for forward in self._forwards:
            forward.inner = torch.compile(forward.inner, dynamic=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the mean loss of predicting each next token."""
        with torch.autocast(tokens.device.type, enabled=False):
            with _computing_in(self._dtype, self._slots):
                inputs = tokens[:, :-1].contiguous()
                logits = self.model(input_ids=inputs, use_cache=False)["logits"]
            return _mean_loss(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Take the cross-entropy a few rows at a time, since all logits in 32 bits take gigabytes."""
    rows = max(1, MOST_LOGITS // logits.shape[1])
    if len(logits) <= rows:
        return _summed_loss(logits, labels) / len(labels)
    sums = [
        checkpoint(_summed_loss, *piece, use_reentrant=False, preserve_rng_state=False)
        for piece in zip(logits.split(rows), labels.split(rows), strict=True)
    ]
    return torch.stack(sums).sum() / len(labels)


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="sum")
