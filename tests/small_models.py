"""Small configs of transformers' families, and their plans and models."""

import torch

from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.workload import make_workload

DENSE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {**DENSE, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SMALL = {
    "llama": DENSE,
    "mistral": {**DENSE, "sliding_window": 8},
    "qwen3": {**DENSE, "head_dim": 16, "tie_word_embeddings": True},
    "gemma3_text": {
        **DENSE,
        "head_dim": 16,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt2": {"vocab_size": 320, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 48},
    "gptj": {"vocab_size": 320, "n_embd": 64, "n_layer": 2, "n_head": 4, "rotary_dim": 8},
    "mixtral": {**EXPERTS, "num_local_experts": 3},
    "qwen2_moe": {**EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 48},
    "llama4_text": {
        **EXPERTS,
        "head_dim": 16,
        "intermediate_size_mlp": 96,
        "num_local_experts": 4,
        "attention_chunk_size": 12,
    },
}
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
#: Every key of Mixtral 8x7B is transformers' default.
MIXTRAL_8X7B = '{"model_type": "mixtral"}'


def plan_of(model, platform="CPU", precision=None, **settings):
    options = Options(model=str(model), platform=platform, precision=precision, settings=settings)
    return resolve("causal_lm", options)


def built(plan):
    """Return the workload and its model, on the CPU."""
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), 0)
    return workload, workload.build_model()
