"""`data check`: reads every sequence, and names what is wrong or repeated."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from trainmark.benchmarks.bert.architectures import architecture_of
from trainmark.benchmarks.bert.data import find_corpus
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.reference_instances import OFFICIAL_EVAL_DIGEST, digest_of
from trainmark.benchmarks.bert.shards import Shard, find_fault, open_shard
from trainmark.benchmarks.bert.vocabulary import local_vocabulary
from trainmark.data.checksums import PublishedFile
from trainmark.errors import InputError
from trainmark.plan.detection import usable_cores
from trainmark.plan.plan import Plan
from trainmark.processes import worker_pool

_BLOCK_ROWS = 4096
_NAMED_PER_SHARD = 10


class _ShardCheck(NamedTuple):
    samples: int
    digest: str
    problems: list[str]


def check_data(plan: Plan) -> dict[str, Any]:
    recipe = cast(BertRecipe, plan.recipe)
    if plan.data is None:
        raise InputError("`data check bert` needs --data, a folder of shards.")
    corpus, vocabulary = find_corpus(plan.data), local_vocabulary(recipe, plan.starting_weights)
    vocab_size = len(vocabulary.tokens) if vocabulary else architecture_of(recipe.model).vocab_size
    corpus.check_vocabulary(vocab_size, vocabulary)
    sources = [*corpus.train, *corpus.eval]
    workers = min(len(sources), plan.options.workers or usable_cores())
    with worker_pool(workers, plan.benchmark.make_importable) as pool:
        reports = list(pool.map(partial(_check, vocab_size, recipe.max_length), sources))

    problems = [problem for report in reports for problem in report.problems]
    first_with: dict[str, Path | Shard] = {}
    for source, report in zip(sources, reports, strict=True):
        if report.samples and first_with.setdefault(report.digest, source) != source:
            problems.append(f"{source} holds the same sequences as {first_with[report.digest]}.")
    train = sum(report.samples for report in reports[: len(corpus.train)])
    held_out = sum(report.samples for report in reports) - train
    return {
        "train_shards": len(corpus.train),
        "train_samples": train,
        "eval_samples": held_out,
        "unofficial_because": corpus.unofficial_because(train, held_out),
        "problems": problems,
    }


def published_files(plan: Plan, looks_official: bool) -> list[PublishedFile]:
    """Return the evaluation set, which alone has a published checksum: that of its sequences."""
    if not (looks_official and plan.data):
        return []
    held_out = find_corpus(plan.data).eval
    assert isinstance(held_out[0], Path)
    return [PublishedFile(held_out[0], f"md5:{OFFICIAL_EVAL_DIGEST}", partial(_checksum, held_out))]


def _checksum(sources: Sequence[Path | Shard]) -> str:
    shards = map(open_shard, sources)
    samples = (sample for shard in shards for sample in shard.read(range(len(shard))))
    return f"md5:{digest_of(samples)}"


def _check(vocab_size: int, max_length: int, source: Path | Shard) -> _ShardCheck:
    digest, faults = hashlib.sha256(), []
    try:
        shard = open_shard(source)
        for first in range(0, len(shard), _BLOCK_ROWS):
            rows = range(first, min(first + _BLOCK_ROWS, len(shard)))
            for row, sample in zip(rows, shard.read(rows), strict=True):
                digest.update(sample.tokens.astype("<i4").tobytes())
                if fault := find_fault(sample, vocab_size, max_length):
                    faults.append(f"{source}, record {row}, {fault}.")
    except InputError as error:
        return _ShardCheck(0, "", [str(error)])
    if len(faults) > _NAMED_PER_SHARD:
        more = len(faults) - _NAMED_PER_SHARD
        faults[_NAMED_PER_SHARD:] = [f"{source} has {more:,} more bad records."]
    return _ShardCheck(len(shard), digest.hexdigest(), faults)
