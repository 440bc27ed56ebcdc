"""Llama as ordinary modules, whose parameters have transformers' names and order.

Any submodule of a block may be swapped or wrapped, as an adapter does. `parallelize.py` applies
compilation, activation checkpointing and context parallelism from outside. Hidden states are
matrices with a row for each token, in the type that the model computes in.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from trainmark import KernelContext, Operator, kernel_requirements
from trainmark.benchmarks.llama31_8b import loss
from trainmark.benchmarks.llama31_8b.family import LlamaFamilyRecipe
from trainmark.benchmarks.llama31_8b.recipe import LlamaRecipe
from trainmark.kernels.linear import Linear

#: Queries, keys and values, each by sequence, token, head and channel.
Heads = tuple[Tensor, Tensor, Tensor]


def llama_config(recipe: LlamaFamilyRecipe, **positions: Any) -> Any:
    """Return transformers' `LlamaConfig` at the recipe's size. `positions` are RoPE's keys."""
    size = recipe.size
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=recipe.vocab_size,
        hidden_size=size.width,
        intermediate_size=size.inner_width,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        rms_norm_eps=1e-5,
        tie_word_embeddings=False,
        **positions,
    )


def llama31_config(recipe: LlamaRecipe) -> Any:
    """Return transformers' `LlamaConfig` for Llama 3.1 at the recipe's size."""
    return llama_config(
        recipe,
        max_position_embeddings=131_072,
        rope_theta=500_000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    )


class RMSNorm(nn.RMSNorm):
    """An `nn.RMSNorm` that computes in the type of its input."""

    def forward(self, hidden: Tensor) -> Tensor:
        weight = self.weight.to(hidden.dtype)
        return functional.rms_norm(hidden, self.normalized_shape, weight, self.eps)


class MLP(nn.Module):
    """The SwiGLU feed-forward network."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner_width = config.hidden_size, config.intermediate_size
        self.gate_proj = Linear(width, inner_width, bias=False)
        self.up_proj = Linear(width, inner_width, bias=False)
        self.down_proj = Linear(inner_width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gates = functional.silu(self.gate_proj(hidden))
        output: Tensor = self.down_proj(gates * self.up_proj(hidden))
        return output


class AttentionProjections(nn.Module):
    """The weights of grouped-query attention. The block attends, and then calls `o_proj`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.q_proj = Linear(config.hidden_size, query_width, bias=False)
        self.k_proj = Linear(config.hidden_size, key_width, bias=False)
        self.v_proj = Linear(config.hidden_size, key_width, bias=False)
        self.o_proj = Linear(query_width, config.hidden_size, bias=False)

    def project(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """Return queries, keys and values as matrices. Override it to fuse the three."""
        return self.q_proj(hidden), self.k_proj(hidden), self.v_proj(hidden)

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Heads:
        """Return queries, keys and values by head, with the rotary embedding (RoPE) applied."""
        length, head_width = len(cos), 2 * cos.shape[-1]
        by_head = len(hidden) // length, length, -1, head_width
        query, key, value = [matrix.view(by_head) for matrix in self.project(hidden)]
        return _rotate(query, cos, sin), _rotate(key, cos, sin), value


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([half.to(heads.dtype) for half in rotated], dim=-1)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    is_flash = query.is_cuda and query.element_size() == 2 and _has_flash(query.device)
    if not is_flash:
        # The other memory-efficient kernels want as many key heads as query heads.
        repeats = query.shape[2] // key.shape[2]
        key, value = _repeat_heads(key, repeats), _repeat_heads(value, repeats)
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    attended = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=is_flash
    )
    return attended.transpose(1, 2)


def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _repeat_heads(heads: Tensor, repeats: int) -> Tensor:
    return heads[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)


def attend_through_cudnn(context: KernelContext, *heads: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _causal_attention(*heads)


causal_attention = Operator(
    "cudnn_attention",
    _causal_attention,
    f"{__name__}:attend_through_cudnn",
    kernel_requirements.cudnn_attention,
)


def before_attention(
    norm: nn.Module, projections: nn.Module, hidden: Tensor, cos: Tensor, sin: Tensor
) -> Heads:
    heads: Heads = projections(norm(hidden), cos, sin)
    return heads


def after_attention(
    o_proj: nn.Module, norm: nn.Module, mlp: nn.Module, hidden: Tensor, attended: Tensor
) -> Tensor:
    hidden = hidden + o_proj(attended.reshape(len(hidden), -1))
    output: Tensor = hidden + mlp(norm(hidden))
    return output


class Block(nn.Module):
    """One decoder layer, in three stages that `parallelize.py` may replace.

    Attention is a stage apart, because it is treated apart: it is never recomputed, its kernel is
    chosen by a race of its own, and its collectives must stay out of the code that is checked.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self_attn = AttentionProjections(config)
        self.mlp = MLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.before_attention: Callable[..., Heads] = before_attention
        self.attend: Callable[..., Tensor] = causal_attention
        self.after_attention: Callable[..., Tensor] = after_attention

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.before_attention(self.input_layernorm, self.self_attn, hidden, cos, sin)
        attended = self.attend(*heads)
        return self.after_attention(
            self.self_attn.o_proj, self.post_attention_layernorm, self.mlp, hidden, attended
        )


class Llama(nn.Module):
    """A causal language model that returns its loss.

    Its weights start out on the meta device, so that they can be sharded before they exist.
    """

    def __init__(self, config: Any, length: int, device: torch.device, dtype: torch.dtype) -> None:
        """`config` is a `LlamaConfig`, and `dtype` the type to compute in. Weights stay fp32."""
        super().__init__()
        self.config, self.dtype = config, dtype
        self.model: Any = nn.Module()
        with torch.device("meta"):
            self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
            self.model.layers = nn.ModuleList(
                Block(config) for _ in range(config.num_hidden_layers)
            )
            self.model.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
            #: The loss uses its weight and never calls it, so as not to hold all logits.
            self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self.softmax_loss: loss.SoftmaxLoss = loss.softmax_loss

        frequencies = LlamaRotaryEmbedding(config).inv_freq
        angles = torch.outer(torch.arange(length).float(), frequencies)[:, None]
        # These are no buffers, because moving the model off the meta device would empty them.
        self.cos, self.sin = angles.cos().to(device), angles.sin().to(device)

    @property
    def blocks(self) -> list[Block]:
        return list(self.model.layers)

    @property
    def parts(self) -> list[nn.Module]:
        """The modules that FSDP gathers one at a time, besides the output layer."""
        return [self.model.embed_tokens, *self.blocks]

    def features(self, tokens: Tensor) -> Tensor:
        """Return the last hidden state, which the output layer turns into logits."""
        hidden: Tensor = self.model.embed_tokens(tokens.flatten()).to(self.dtype)
        for block in self.blocks:
            hidden = block(hidden, self.cos, self.sin)
        normalised: Tensor = self.model.norm(hidden)
        return normalised

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the mean loss of predicting each next token; under `no_grad`, each sequence's."""
        with torch.autocast(tokens.device.type, enabled=False):
            hidden, labels = self.features(tokens[:, :-1]), tokens[:, 1:].flatten()
            weight = self.lm_head.weight.to(hidden.dtype)
            if torch.is_grad_enabled():
                return loss.mean_loss(hidden, weight, labels, self.softmax_loss)
            return loss.token_losses(hidden, weight, labels).view(len(tokens), -1).mean(dim=1)
