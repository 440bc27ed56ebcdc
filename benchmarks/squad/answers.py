"""Turns a question's logits into its best answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.squad.features import Windows
from trainmark.benchmarks.squad.recipe import SquadRecipe
from trainmark.files import write_json_verbatim


class Answer(NamedTuple):
    text: str
    #: Distinct texts with their start plus end logit, best first.
    n_best: list[tuple[str, float]]
    #: By how much abstaining beats the best span; absent in 1.1.
    null_odds: float | None


def best_answer(
    context: str,
    windows: Windows,
    logits: Sequence[tuple[int, NDArray[Any]]],
    recipe: SquadRecipe,
    may_abstain: bool,
) -> Answer:
    """Choose the answer to a question.

    `logits` holds each of the question's windows, with tokens x (start, end).
    """
    candidates = [
        span for index, of_window in logits for span in _spans(windows, index, of_window, recipe)
    ]
    ranked: dict[str, float] = {}
    for value, first, end in sorted(candidates, reverse=True):
        ranked.setdefault(context[first:end].strip(), value)
        if len(ranked) == recipe.n_best:
            break
    n_best = list(ranked.items())
    text, value = n_best[0] if n_best else ("", -float("inf"))
    if not may_abstain:
        return Answer(text, n_best, None)
    # One window that is sure of an answer is enough, so the lowest null score counts.
    null_odds = min(float(of_window[0].sum()) for _, of_window in logits) - value
    return Answer("" if null_odds > recipe.null_threshold else text, n_best, null_odds)


def _spans(
    windows: Windows, index: int, logits: NDArray[Any], recipe: SquadRecipe
) -> list[tuple[float, int, int]]:
    spans, may_begin = windows.spans[windows.of(index)], windows.may_begin[windows.of(index)]
    firsts, lasts = np.flatnonzero(may_begin), np.flatnonzero(spans[:, 0] >= 0)
    firsts = firsts[np.argsort(-logits[firsts, 0])[: recipe.n_best]]
    lasts = lasts[np.argsort(-logits[lasts, 1])[: recipe.n_best]]
    lengths = lasts - firsts[:, None] + 1
    rows, columns = np.nonzero((lengths > 0) & (lengths <= recipe.max_answer_length))
    firsts, lasts = firsts[rows], lasts[columns]
    values = logits[firsts, 0] + logits[lasts, 1]
    return list(
        zip(values.tolist(), spans[firsts, 0].tolist(), spans[lasts, 1].tolist(), strict=True)
    )


def write_answers(answers: Mapping[str, Answer], folder: Path) -> None:
    write_json_verbatim(
        folder / "predictions.json", {key: answer.text for key, answer in answers.items()}
    )
    n_best = {
        key: [{"text": text, "logit": logit} for text, logit in answer.n_best]
        for key, answer in answers.items()
    }
    write_json_verbatim(folder / "nbest_predictions.json", n_best)
    odds = {key: answer.null_odds for key, answer in answers.items()}
    if None not in odds.values():
        write_json_verbatim(folder / "null_odds.json", odds)
