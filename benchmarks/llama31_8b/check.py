"""`data check`: reads every token."""

from pathlib import Path
from typing import Any, cast

from trainmark.benchmarks.llama31_8b.corpus import open_corpus
from trainmark.benchmarks.llama31_8b.recipe import LlamaRecipe
from trainmark.data.checksums import PublishedFile, of_published_size
from trainmark.data.text.windows import Windows
from trainmark.errors import InputError
from trainmark.plan.plan import Plan


def check_data(plan: Plan) -> dict[str, Any]:
    recipe = cast(LlamaRecipe, plan.recipe)
    corpus, problems = open_corpus(plan), []
    counts = {}
    for name, documents in (("train", corpus.train), ("eval", corpus.validation)):
        counts[f"{name}_documents"] = len(documents.lengths)
        counts[f"{name}_tokens"] = documents.token_count
        try:
            windows = Windows(documents, recipe.max_length, recipe.vocab_size, seed=0)
            counts[f"{name}_samples"] = len(windows)
            windows.check_every_token()
        except InputError as error:
            problems.append(str(error))
    return {
        **counts,
        "unofficial_because": corpus.unofficial_because,
        "problems": [*dict.fromkeys(problems)],
    }


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    corpus = open_corpus(plan)
    sources = dict.fromkeys([corpus.train.source, corpus.validation.source])
    tokens = [source for source in sources if isinstance(source, Path)]
    return of_published_size(plan, [*tokens, *(path.with_suffix(".idx") for path in tokens)])
