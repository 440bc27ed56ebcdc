"""Llama 2 with frozen weights and LoRA adapters, built from the modules of `llama31_8b`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainmark.benchmarks.llama2_70b_lora.layers import AdaptedLinear, FrozenLinear
from trainmark.benchmarks.llama2_70b_lora.recipe import LoraRecipe
from trainmark.benchmarks.llama31_8b import loss
from trainmark.benchmarks.llama31_8b.model import AttentionProjections, Llama, llama_config
from trainmark.hardware.device import COMPUTE_TYPES
from trainmark.kernels.fp8 import FORWARD_TYPE
from trainmark.plan.frozen import Precision


class Batch(NamedTuple):
    """This rank's stretch of some rows. Each tensor has an entry for each row and position."""

    tokens: Tensor
    #: The token that each position is to predict.
    labels: Tensor
    #: What each position's loss is multiplied by: 0 if it is not scored, and else such that the
    #: mean over a whole row is the mean of that row's scored positions.
    token_weights: Tensor


def llama2_config(recipe: LoraRecipe) -> Any:
    """Return transformers' `LlamaConfig`. RoPE is not scaled, though the rows outgrow Meta's."""
    return llama_config(recipe, max_position_embeddings=recipe.max_length, rope_theta=10_000.0)


class FusedProjections(AttentionProjections):
    """Attention's weights with two adapters. Queries, keys and values share one, and its mask."""

    def __init__(self, config: Any, recipe: LoraRecipe, dtype: torch.dtype) -> None:
        super().__init__(config)
        #: The rows of `qkv_proj` that give the queries, the keys and the values.
        self.widths = [layer.out_features for layer in (self.q_proj, self.k_proj, self.v_proj)]
        del self.q_proj, self.k_proj, self.v_proj, self.o_proj
        adapted = partial(
            AdaptedLinear,
            dtype=dtype,
            rank=recipe.lora_rank,
            alpha=recipe.lora_alpha,
            dropout=recipe.lora_dropout,
        )
        self.qkv_proj = adapted(config.hidden_size, sum(self.widths))
        self.add_module("o_proj", adapted(self.widths[0], config.hidden_size))

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        query, key, value = self.qkv_proj(hidden).split(self.widths, dim=1)
        # Attention keeps the values, and a view would keep all three.
        return query, key, value.contiguous()


class AdaptedLlama(Llama):
    """A Llama of which only the adapters are trained. Its state dict holds nothing else."""

    def __init__(self, recipe: LoraRecipe, device: torch.device, precision: Precision) -> None:
        dtype = COMPUTE_TYPES[precision]
        super().__init__(llama2_config(recipe), recipe.max_length, device, dtype)
        self.requires_grad_(False).to(dtype)
        matrix_dtype = FORWARD_TYPE if precision == "fp8" else dtype
        with torch.device("meta"):
            for block in self.blocks:
                block.self_attn = FusedProjections(self.config, recipe, matrix_dtype)
                for name, layer in list(block.mlp.named_children()):
                    outputs, inputs = layer.get_parameter("weight").shape
                    block.mlp.add_module(name, FrozenLinear(inputs, outputs, matrix_dtype))
        self.register_state_dict_post_hook(_leave_out_frozen)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_excuse_frozen)  # type: ignore[no-untyped-call]

    @property
    def adapters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def forward(self, batch: Batch) -> Tensor:  # type: ignore[override]
        """Return the mean of the rows' losses; under `no_grad`, each row's."""
        tokens, labels, token_weights = batch
        with torch.autocast(tokens.device.type, enabled=False):
            scored = self.features(tokens), self.lm_head.weight, labels.flatten()
            if torch.is_grad_enabled():
                return loss.mean_loss(*scored, self.softmax_loss, token_weights.flatten())
            return (loss.token_losses(*scored).view_as(tokens) * token_weights).mean(dim=1)


def is_adapter(name: str) -> bool:
    """Return whether a tensor of this name belongs to an adapter."""
    return ".lora_" in name


def _leave_out_frozen(model: nn.Module, state: dict[str, Tensor], *_: Any) -> None:
    for name in [name for name in state if not is_adapter(name)]:
        del state[name]


def _excuse_frozen(model: nn.Module, found: Any) -> None:
    found.missing_keys[:] = filter(is_adapter, found.missing_keys)
