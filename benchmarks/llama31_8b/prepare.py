"""`data prepare`: tokenizes text into a training and a validation set."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from trainmark.benchmarks.llama31_8b.recipe import LlamaRecipe
from trainmark.benchmarks.llama31_8b.tokenizer import read_tokenizer
from trainmark.data.text.documents import QUICK_TEXT, read_texts
from trainmark.data.text.megatron import writing_indexed
from trainmark.data.text.sources import find_texts
from trainmark.files import MEBIBYTE
from trainmark.plan.plan import Plan

# About what gives the evaluation's sequences; but at most a tenth of the documents is held out.
_EVAL_BYTES, _LEAST_STRIDE = 64 * MEBIBYTE, 10
_BATCH_CHARACTERS = 4 * MEBIBYTE


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    """Like MLPerf's own data, it has no token between documents."""
    recipe = cast(LlamaRecipe, plan.recipe)
    tokenizer = read_tokenizer(recipe.tokenizer)
    vocab_size = max(tokenizer.get_vocab().values()) + 1
    files = find_texts(plan.data or QUICK_TEXT)
    stride = max(_LEAST_STRIDE, sum(file.stat().st_size for file in files.train) // _EVAL_BYTES)
    with (
        writing_indexed(out / "train_text_document.idx", vocab_size) as train,
        writing_indexed(out / "validation_text_document.idx", vocab_size) as validation,
    ):
        for ids in _tokenized(files.validation, tokenizer):
            validation.add(ids)
        for number, ids in enumerate(_tokenized(files.train, tokenizer)):
            is_held_out = not files.validation and number % stride == 0
            (validation if is_held_out else train).add(ids)
        if not (train.lengths and validation.lengths):
            raise files.too_few_documents()
    advice = f"Train on it with --set vocab_size={vocab_size}."
    return {
        "inputs": files.listing(),
        "train_documents": len(train.lengths),
        "train_tokens": sum(train.lengths),
        "eval_documents": len(validation.lengths),
        "eval_tokens": sum(validation.lengths),
        "vocab_size": vocab_size,
        "warnings": [advice] if vocab_size > recipe.vocab_size else [],
    }


def _tokenized(files: list[Path], tokenizer: Any) -> Iterator[list[int]]:
    """Yield the ids of each document that has any."""
    for texts in _batched(text for file in files for text in read_texts(file)):
        encoded = tokenizer.encode_batch(texts, add_special_tokens=False)
        yield from filter(None, (document.ids for document in encoded))


def _batched(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch
