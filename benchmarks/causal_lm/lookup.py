"""Looks up the model that `--model` names: reads its config, and refuses what cannot be trained."""

import functools
import hashlib
import json
from typing import Any

import torch
from torch import nn

from trainmark import InputError
from trainmark.benchmarks.causal_lm import architecture
from trainmark.benchmarks.causal_lm.config import Source, read_config
from trainmark.benchmarks.causal_lm.counting import attended_share, count
from trainmark.benchmarks.causal_lm.recipe import CausalLmRecipe, Facts
from trainmark.files import with_home
from trainmark.plan.benchmarks import find_benchmark
from trainmark.plan.own_model import ARCHITECTURE, FoundModel

_USUAL_LENGTH = 4096
_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_LIMIT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def look_up(recipe: CausalLmRecipe, given: dict[str, Any], is_quick: bool) -> FoundModel:
    """Return the model's facts at the length that the user has set, or else at a usual one."""
    source = _built_in(recipe.model) or read_config(recipe.model)
    architecture.refuse_unknown_type(source.name, source.values)
    text = json.dumps(architecture.essential(source.values), sort_keys=True)
    asked = given.get("max_length", recipe.max_length if is_quick else None)
    if asked is not None:
        asked = recipe.replace("--set", max_length=asked).max_length
    try:
        length, facts = _examine(source.name, text, asked, "max_length" in given)
    except InputError:
        raise
    except NotImplementedError:
        raise InputError(
            f"--model {source.name} cannot be measured: transformers' code for it has shapes that "
            "depend on the data, so its FLOPs cannot be counted. Name another model."
        ) from None
    except Exception as error:  # a bad value may fail anywhere in transformers, in any way
        problem = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"--model {source.name} cannot be trained: {type(error).__name__}: {problem}. Correct "
            "its config, or name another model."
        ) from None
    name = _name_of(source.values["model_type"], facts)
    if given.get(ARCHITECTURE, name) != name:
        raise InputError(
            f"--model {source.name} is {name}, but {given[ARCHITECTURE]} is wanted. Its config "
            f"has changed. Restore that, or start anew without {ARCHITECTURE}."
        )
    facts = facts.replace(notes=(*facts.notes, *_notes_on_keys(source.values)))
    settings = {ARCHITECTURE: name, "max_length": length}
    return FoundModel(model=source.name, settings=settings, facts=facts.model_dump(mode="json"))


def _built_in(model: str) -> Source | None:
    """Return the config of one of benchmark.toml's models, which need no hub."""
    for recipe in map(find_benchmark("causal_lm").recipe, (False, True)):
        assert isinstance(recipe, CausalLmRecipe)
        if model == recipe.model and not with_home(model).exists():
            return Source(model, json.loads(recipe.facts.config))
    return None


@functools.lru_cache(maxsize=8)
def _examine(name: str, text: str, length: int | None, is_asked_for: bool) -> tuple[int, Facts]:
    config = architecture.whole_config(text)
    if why := architecture.why_not_causal(config):
        raise InputError(
            f"--model {name} is no causal language model: {why}. Name a model that only predicts "
            "the next token, such as Qwen/Qwen3-8B."
        )
    model, notes = architecture.build_on_meta(text), []
    limits = (getattr(model.config, key, None) for key in _LIMIT_KEYS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    length = length or _USUAL_LENGTH
    if limit and length > limit:
        if not is_asked_for:
            length = limit
        elif _takes_any_length(model, limit):
            notes.append(f"max_length is {length:,}, though the model was made for {limit:,}.")
        else:
            raise InputError(
                f"max_length is {length:,}, but --model {name} has positions for only {limit:,} "
                f"tokens. Use --set max_length={limit}, or raise the limit in a copy of its config."
            )
    if architecture.language_config(config) is not config:
        notes.append("The model is multimodal. Only its language model is trained, on text.")
    notes += _notes_on_defaults(json.loads(text), model.config)
    notes += _notes_on_attention(model, length)
    return length, count(model, text, length).replace(notes=tuple(notes))


def _notes_on_defaults(values: dict[str, Any], config: Any) -> list[str]:
    """Name the main sizes that a config leaves out, as a misspelled key does."""
    given = values.get("text_config") or values
    defaults = [
        f"{key} {getattr(config, key)}"
        for key in _MAIN_SIZES
        if hasattr(config, key) and not {key, config.attribute_map.get(key)} & given.keys()
    ]
    # A bare model_type asks for all the defaults.
    if not defaults or given.keys() == {"model_type"}:
        return []
    return [f"The config leaves these to transformers' defaults: {', '.join(defaults)}."]


def _notes_on_attention(model: Any, length: int) -> list[str]:
    """Say where attention is slower than the kernels that a training framework would bring."""
    config, layers = model.config, range(len(architecture.layers_of(model)))
    if config._attn_implementation == "eager" and hasattr(config, "num_attention_heads"):
        return [
            "transformers has no fused attention for this model in PyTorch alone, so it takes "
            "more time and memory than it would with FlashAttention."
        ]
    if any(attended_share(config, layer, length) < 0.5 for layer in layers):
        return [
            "PyTorch's attention also computes the scores outside this model's window. MFU does "
            "not count them, so it is lower than it would be with FlashAttention."
        ]
    return []


def _takes_any_length(model: nn.Module, limit: int) -> bool:
    """Return whether positions are rotary embeddings that are calculated, and not looked up."""
    buffers: dict[str, torch.Tensor] = dict(model.named_buffers())
    has_table = any(buffer.ndim > 1 and limit in buffer.shape for buffer in buffers.values())
    return any(name.endswith("inv_freq") for name in buffers) and not has_table


def _name_of(model_type: str, facts: Facts) -> str:
    """Name a model by what it is, as in `llama-8.03B-5d41402a`."""
    layers = sum(facts.kinds_of_layer[kind].parameters for kind in facts.layer_kinds)
    parameters = layers + facts.rest.parameters
    size = f"{parameters / 1e9:.4g}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"
    return f"{model_type}-{size}-{hashlib.sha256(facts.config.encode()).hexdigest()[:8]}"


def _notes_on_keys(values: dict[str, Any]) -> list[str]:
    notes = []
    if values.get("quantization_config"):
        notes.append("The config's quantization is left out. All weights train in --precision.")
    if values.get("auto_map"):
        notes.append("The model's own code is never run. transformers' code for its type is used.")
    return notes
