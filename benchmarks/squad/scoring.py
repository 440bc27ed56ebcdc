"""Computes exact match and F1, as the SQuAD papers define them."""

import re
import string
from collections import Counter
from collections.abc import Mapping

from trainmark.benchmarks.squad.questions import QuestionSet

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def score(questions: QuestionSet, predictions: Mapping[str, str]) -> dict[str, float]:
    """Return exact match and F1, out of 100. A question without a prediction scores 0."""
    exact = f1 = 0.0
    is_v2 = questions.has_unanswerable
    for question in questions.questions:
        if question.id in predictions:
            guess, truths = _words(predictions[question.id]), [*map(_words, question.answers)]
            if is_v2:
                truths = [truth for truth in truths if truth] or [[]]
            exact += guess in truths
            f1 += 1 if is_v2 and guess in truths else max(_f1(guess, truth) for truth in truths)
    return {"exact_match": 100 * exact / len(questions), "f1": 100 * f1 / len(questions)}


def _words(answer: str) -> list[str]:
    return _ARTICLES.sub(" ", answer.lower().translate(_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    shared = (Counter(guess) & Counter(truth)).total()
    return 2 * shared / (len(guess) + len(truth)) if shared else 0.0
