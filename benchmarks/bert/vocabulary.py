"""Finds the WordPiece vocabulary that belongs to a BERT's weights."""

from importlib import resources
from pathlib import Path

from trainmark.benchmarks.bert.architectures import QUICK, architecture_of, hub_name
from trainmark.benchmarks.bert.recipe import EncoderRecipe
from trainmark.data.text.wordpiece import Vocabulary, read_vocabulary
from trainmark.data.weights.sidecar_files import sidecar_file, sidecar_settings
from trainmark.errors import InputError


def local_vocabulary(recipe: EncoderRecipe, weights: str | Path | None) -> Vocabulary | None:
    """Return the vocabulary of the weights, the `vocabulary` key or the quick model.

    These must agree.
    """
    of_weights = _of_weights(weights) if weights else None
    vocabulary = read_vocabulary(Path(recipe.vocabulary)) if recipe.vocabulary else of_weights
    if of_weights and vocabulary and vocabulary.tokens != of_weights.tokens:
        raise InputError(
            f"{recipe.vocabulary} is not the vocabulary of {weights}. Leave out --set vocabulary."
        )
    vocabulary = of_weights or vocabulary
    if vocabulary is None and recipe.model == QUICK and not weights:
        packaged = resources.files("trainmark.benchmarks.bert") / "quick" / "vocab.txt"
        vocabulary = read_vocabulary(Path(str(packaged)))
    return vocabulary and _with_casing_checked(vocabulary, recipe)


def find_vocabulary(recipe: EncoderRecipe, weights: str | Path | None) -> Vocabulary:
    """Return the local vocabulary, or else that of `--model` on the hub."""
    vocabulary = local_vocabulary(recipe, weights)
    if vocabulary is None and recipe.model != QUICK:
        architecture_of(recipe.model)
        vocabulary = _of_weights(hub_name(recipe.model))
    if vocabulary is None:
        raise InputError(
            f"No vocab.txt was found for {weights or recipe.model}. Add --set vocabulary=FILE."
        )
    return _with_casing_checked(vocabulary, recipe)


def _of_weights(source: str | Path) -> Vocabulary | None:
    path = sidecar_file(source, "vocab.txt", "tokenizer.json")
    if path is None:
        return None
    stated = sidecar_settings(source, "tokenizer_config.json").get("do_lower_case")
    return read_vocabulary(path, stated)


def _with_casing_checked(vocabulary: Vocabulary, recipe: EncoderRecipe) -> Vocabulary:
    if recipe.lowercase not in (None, vocabulary.lowercase):
        casing = "uncased" if vocabulary.lowercase else "cased"
        raise InputError(
            f"The vocabulary is {casing}, which contradicts lowercase={recipe.lowercase}. "
            "Leave that key out, or use a model of the other casing."
        )
    return vocabulary
