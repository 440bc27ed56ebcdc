"""The quick recipe's base model and rows, which are both made from the packaged text.

As in the full recipe, the base was trained on shorter rows and on text without headings.
`scripts/train_quick_base.py` trains it on other chapters than those that it is adapted to.
"""

from pathlib import Path

import numpy as np

from trainmark.benchmarks.llama2_70b_lora.rows import UNSCORED, Rows
from trainmark.data.text.documents import Document, packaged_chapters

QUICK_BASE = Path(__file__).parent / "quick_base" / "model.safetensors"
_HEADING, _END = b" Then: ", b"\n"
#: Of so many of the training chapters, one is for the adapters and the others are for the base.
_ADAPTED_EVERY = 4
#: As many as MLPerf's. It is a prime, so that no number of ranks divides it.
_VALIDATION_ROWS = 173


def base_chapters() -> list[Document]:
    """Return the chapters on which the base model is trained."""
    chapters, _ = packaged_chapters()
    return [chapter for number, chapter in enumerate(chapters) if number % _ADAPTED_EVERY]


def quick_rows(length: int) -> tuple[Rows, Rows]:
    """Return the training rows, which score every token, and those that score only answers."""
    chapters, held_out = packaged_chapters()
    train = _packed(chapters[::_ADAPTED_EVERY], length).input_ids
    validation = (column[:_VALIDATION_ROWS] for column in _packed(held_out, length))
    return Rows(train, train), Rows(*validation)


def _packed(chapters: list[Document], length: int) -> Rows:
    """Make each pair of sentences a prompt and its answer, and cut all these into rows."""
    tokens, labels = bytearray(), []
    for sentences in chapters:
        for first, second in zip(sentences[::2], sentences[1::2], strict=False):
            prompt, answer = first.encode() + _HEADING, second.encode()
            tokens += prompt + answer + _END
            labels += [*[UNSCORED] * len(prompt), *answer, UNSCORED]
    whole = len(tokens) - len(tokens) % length
    return Rows(*(np.array(row[:whole], np.int32).reshape(-1, length) for row in (tokens, labels)))
