"""Builds timm's classifiers with random weights, and looks up what a plan must know of one."""

import functools
from contextlib import suppress
from typing import Any

import timm
import torch
from torch import nn

from trainmark import InputError
from trainmark.benchmarks.classifier.recipe import TIMM, ClassifierRecipe, Facts
from trainmark.errors import suggest
from trainmark.plan.own_model import FoundModel
from trainmark.train.tracing import Tracer

#: A batch norm needs more than one image.
_TRACED_BATCH = 2


def build_timm(model: str, classes: int, image_size: int) -> nn.Module:
    """Build the network that `timm/NAME` names, for square images of this side."""
    name = model.removeprefix(TIMM)
    has_fixed_size = _settings_of(name).fixed_input_size
    options: dict[str, Any] = {"img_size": image_size} if has_fixed_size else {}
    network: nn.Module = timm.create_model(name, pretrained=False, num_classes=classes, **options)
    network.register_forward_hook(_only_logits)
    return network


def _only_logits(network: nn.Module, inputs: Any, output: Any) -> Any:
    """Average the logits of a network with several heads, so that each of them is trained."""
    return torch.stack(tuple(output)).mean(dim=0) if isinstance(output, tuple | list) else output


def _settings_of(name: str) -> Any:
    """Return timm's `PretrainedCfg` of an architecture, or of one of its tags."""
    architecture, _, tag = name.partition(".")
    if architecture not in timm.list_models():
        raise InputError(
            f"--model {TIMM}{name} is not in timm {timm.__version__}. "
            + suggest(architecture, timm.list_models())
        )
    tagged = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged:
        raise InputError(
            f"--model {TIMM}{name}: timm has no tag {tag} for {architecture}. Leave it out"
            + (f", or choose another. {suggest(name, tagged)}" if tagged else ".")
        )
    return timm.models.get_pretrained_cfg(name)


def look_up(recipe: ClassifierRecipe, given: dict[str, Any], is_quick: bool) -> FoundModel:
    """Return the network's facts at the size that the user has set, or else at its own."""
    usual = _settings_of(recipe.model.removeprefix(TIMM))
    if is_quick and "image_size" not in given:
        # Most networks take the quick recipe's small images. The others get their own size.
        with suppress(InputError):
            small = {"image_size": recipe.image_size, "eval_resize": recipe.eval_resize}
            return look_up(recipe, small | given, is_quick)
    size = given.get("image_size", usual.input_size[-1])
    resize = max(size, int(size / usual.crop_pct)) if isinstance(size, int) else size
    sizes = {"image_size": size, "eval_resize": given.get("eval_resize", resize)}
    recipe = recipe.replace("--set", **given | sizes)
    try:
        facts = _count(recipe.model, recipe.num_classes, recipe.image_size)
    except Exception as error:  # each network has its own way to refuse a size
        problem = " ".join(str(error).split())[:300].rstrip(".")
        fix = "Choose another model."
        if "image_size" in given:
            fix = f"Leave out image_size, to use its own of {usual.input_size[-1]}."
        raise InputError(
            f"--model {recipe.model} cannot be trained on images of {size} pixels: "
            f"{problem or type(error).__name__}. {fix}"
        ) from None
    return FoundModel(model=recipe.model, settings=sizes, facts=facts.model_dump())


@functools.lru_cache(maxsize=8)
def _count(model: str, classes: int, image_size: int) -> Facts:
    try:
        with torch.device("meta"):
            network = build_timm(model, classes, image_size)
    except (NotImplementedError, RuntimeError):
        # Some networks calculate their widths with tensors, which must have values.
        network = build_timm(model, classes, image_size)
    network = network.to("meta", torch.bfloat16).train()
    shape = _TRACED_BATCH, 3, image_size, image_size
    images = torch.empty(shape, device="meta", dtype=torch.bfloat16)
    tracer = Tracer(network)
    with tracer.tracing():
        logits = network(images)
    if logits.shape != (_TRACED_BATCH, classes):
        raise ValueError("it gives no logit for each class")
    counts = tracer.counts
    return Facts(
        parameters=sum(weight.numel() for weight in network.parameters()),
        flops=round((counts.flops + counts.attention_flops) / _TRACED_BATCH),
        memory_bytes=round(counts.memory_bytes / _TRACED_BATCH),
        launches=counts.launches,
        saved_bytes=counts.saved_bytes // _TRACED_BATCH,
    )
