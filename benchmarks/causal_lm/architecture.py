"""Turns the values of a `config.json` into transformers' own model, and finds its layers."""

import json
import os
import sys
from collections import Counter
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.utils import import_utils

from trainmark import InputError
from trainmark.errors import suggest

# Where the package `kernels` is installed, transformers fetches code from the hub and runs it. For
# some models it does so on import, whatever its variable says, so the package is hidden as well.
os.environ["USE_HUB_KERNELS"] = "NO"
sys.modules["kernels"] = None  # type: ignore[assignment]
getattr(import_utils.is_kernels_available, "cache_clear", lambda: None)()

#: These keys say how a model was stored, loaded or served, and not what it computes. Those about
#: implementations and `auto_map` could also name code on the hub.
_IGNORED_KEYS = frozenset(
    {
        *("architectures", "auto_map", "custom_pipelines", "transformers_version"),
        *("attn_implementation", "experts_implementation", "quantization_config"),
        *("dtype", "torch_dtype", "use_cache", "gradient_checkpointing", "return_dict"),
        *("output_attentions", "output_hidden_states", "output_router_logits"),
        *("id2label", "label2id", "task_specific_params", "transformers.js_config"),
        "name_or_path",
    }
)
#: transformers lists these as causal, but without further input each token sees all others.
_BIDIRECTIONAL = ("bert-generation", "cpmant", "xlnet")
_MOST_LAYERS = 1024
#: The 16-bit values in 16 bytes.
_ALIGNMENT = 8


def essential(values: Any) -> Any:
    """Return a config's values without those that have no bearing on training."""
    if not isinstance(values, dict):
        return values
    return {
        key: essential(value)
        for key, value in values.items()
        if key not in _IGNORED_KEYS and not key.startswith("_") and not _is_address(value)
    }


def _is_address(value: Any) -> bool:
    """Addresses are masked where a plan is stored, which would spoil the config's JSON."""
    return isinstance(value, str) and "://" in value


def refuse_unknown_type(name: str, values: dict[str, Any]) -> None:
    model_type = values["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        return
    version = f"transformers {transformers.__version__}"
    if "auto_map" in values:
        raise InputError(
            f"--model {name} is of the type {model_type}, which {version} lacks. It brings code "
            "of its own, which trainmark never runs. Upgrade transformers, or name a model that "
            "is built into it."
        )
    known = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    raise InputError(
        f"--model {name} is of the type {model_type}, which {version} lacks. Upgrade "
        f"transformers, or correct model_type. {suggest(model_type.lower(), known)}"
    )


def whole_config(text: str) -> Any:
    """Return transformers' config for this JSON."""
    # transformers writes an infinite value as a table, since JSON has none.
    values = json.loads(
        text, object_hook=lambda table: float(table["__float__"]) if "__float__" in table else table
    )
    return transformers.AutoConfig.for_model(**values)


def language_config(config: Any) -> Any:
    """Return the config of the language model, which in a multimodal model is one part."""
    return getattr(config, "text_config", None) or config


def why_not_causal(config: Any) -> str:
    """Say why a config is not that of a causal language model, or return "" if it is."""
    text = language_config(config)
    is_encoder = text.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if getattr(config, "is_encoder_decoder", False):
        return "it has an encoder and a decoder"
    if text.model_type in _BIDIRECTIONAL or (is_encoder and not getattr(text, "is_decoder", False)):
        return "it is an encoder, in which each token sees all others"
    sees_ahead = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    if sees_ahead or getattr(text, "is_causal", None) is False:
        return "its config lets each token see all others"
    if not (
        _has_own_head(text) or (text is not config and type(text) in transformers.MODEL_MAPPING)
    ):
        return f"transformers has no causal language model of the type {text.model_type}"
    return ""


def _has_own_head(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class _WithHead(transformers.PreTrainedModel):  # type: ignore[misc]
    """The language model of a multimodal model, for which transformers has no class with a head."""

    _supports_sdpa = True

    def __init__(self, body: Any, is_tied: bool) -> None:
        super().__init__(transformers.PreTrainedConfig())
        self.config, self.model = body.config, body
        embedding = body.get_input_embeddings()
        self.lm_head = nn.Linear(embedding.embedding_dim, embedding.num_embeddings, bias=False)
        if is_tied:
            self.lm_head.weight = embedding.weight

    def forward(self, input_ids: torch.Tensor, use_cache: bool) -> dict[str, torch.Tensor]:
        hidden = self.model(input_ids=input_ids, use_cache=use_cache).last_hidden_state
        return {"logits": self.lm_head(hidden)}


def build_on_meta(config_text: str, layers: int | None = None) -> Any:
    """Build the language model in 32 bits without allocating it, cut to its first `layers`."""
    whole = whole_config(config_text)
    config = language_config(whole)
    if getattr(config, "num_hidden_layers", 0) > _MOST_LAYERS:
        raise ValueError(f"it has more than {_MOST_LAYERS:,} layers")
    with torch.device("meta"):
        if _has_own_head(config):
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        else:
            body = transformers.AutoModel.from_config(config, trust_remote_code=False)
            is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (whole, config))
            model = _WithHead(body, is_tied)
    if layers is not None:
        del layers_of(model)[layers:]
    return model.train()


def loop_over_unaligned_experts(model: Any) -> None:
    """Run the experts one after another if their widths rule out torch's grouped matmul."""
    stacked = (
        one for name, one in model.named_parameters() if ".experts." in name and one.ndim == 3
    )
    if any(width % _ALIGNMENT for weight in stacked for width in weight.shape[1:]):
        model.config._experts_implementation = "eager"


def layers_of(model: nn.Module) -> nn.ModuleList:
    """Return the list of decoder layers: the outermost list whose first entry is largest."""
    lists = {
        name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }
    outermost = [
        module
        for name, module in lists.items()
        if len(module) and not any(name.startswith(f"{other}.") for other in lists)
    ]
    if not outermost:
        raise ValueError("it has no list of layers")
    # Lists of embeddings or of projections hold no further modules.
    return max(outermost, key=lambda layers: (bool([*layers[0].children()]), size_of(layers[0])))


def size_of(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def separable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that FSDP can gather alone, since they share no weight with the rest."""
    layers = list(layers_of(model))
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return [layer for layer in layers if all(uses[id(one)] == 1 for one in layer.parameters())]
