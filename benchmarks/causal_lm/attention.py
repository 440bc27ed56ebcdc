"""Keeps grouped-query attention on a fused kernel where there is no FlashAttention."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward


def choose_attention(device: torch.device, dtype: torch.dtype) -> None:
    """Set what transformers' `sdpa` attention does in this process.

    In 32 bits, or on a GPU before the A100, the memory-efficient kernel wants as many key heads as
    query heads. Given fewer, torch would hold the scores of all pairs of tokens.
    """
    lacks_flash = device.type == "cuda" and (
        dtype.itemsize > 2 or torch.cuda.get_device_capability(device) < (8, 0)
    )
    AttentionInterface.register(
        "sdpa", with_repeated_keys if lacks_flash else sdpa_attention_forward
    )


def with_repeated_keys(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any
) -> Any:
    repeats = query.shape[1] // key.shape[1]
    ungrouped: Any = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    key, value = repeat_kv(key, repeats), repeat_kv(value, repeats)
    return sdpa_attention_forward(ungrouped, query, key, value, *arguments, **keywords)
