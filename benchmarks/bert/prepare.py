"""`data prepare`: turns text into shards, in parallel and restartably."""

import hashlib
import random
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from trainmark.benchmarks.bert.convert import convert_checkpoint
from trainmark.benchmarks.bert.data import FORMAT_VERSION, MANIFEST
from trainmark.benchmarks.bert.instances import InstanceMaker
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.shards import open_shard, write_shard
from trainmark.benchmarks.bert.vocabulary import find_vocabulary
from trainmark.data.text.documents import QUICK_TEXT, Document, read_documents
from trainmark.data.text.sources import TextFiles, find_texts
from trainmark.data.text.wordpiece import Vocabulary
from trainmark.errors import InputError
from trainmark.files import MEBIBYTE, read_json, write_json
from trainmark.plan.detection import usable_cores
from trainmark.plan.plan import Plan
from trainmark.processes import worker_pool

_SHARD_CHARACTERS = 2 * MEBIBYTE
_EVAL_SAMPLES = 10_000
# About what gives the evaluation's sequences; but at most a tenth of the articles is held out.
_EVAL_BYTES, _LEAST_STRIDE = 16 * MEBIBYTE, 10
_REFERENCE_SEED = 12345


@dataclass(frozen=True)
class _Job:
    path: Path
    documents: list[Document]
    duplicates: int


def prepare_data(plan: Plan, out: Path) -> dict[str, Any]:
    recipe, weights = cast(BertRecipe, plan.recipe), plan.options.weights
    if plan.data is None and weights and not plan.options.quick:
        return convert_checkpoint(Path(weights).absolute(), out)
    vocabulary = find_vocabulary(recipe, weights)
    files = find_texts(plan.data or QUICK_TEXT)
    seed = _REFERENCE_SEED if plan.options.seed is None else plan.options.seed
    sizes = [(file.name, file.stat().st_size) for file in files.train]
    sizes += [(f"validation/{file.name}", file.stat().st_size) for file in files.validation]
    manifest = {
        "format_version": FORMAT_VERSION,
        "official": False,
        "inputs": hashlib.sha256(repr(sizes).encode()).hexdigest()[:16],
        "vocabulary": vocabulary.identity,
        "seed": seed,
        **{key: getattr(recipe, key) for key in ("max_length", "max_predictions", "duplicates")},
    }
    if done := _begin(out, manifest):
        return {"inputs": files.listing(), **done}

    stride = max(_LEAST_STRIDE, sum(size for _, size in sizes) // _EVAL_BYTES)
    jobs = _jobs(files, stride, out, recipe.duplicates)
    workers = plan.options.workers or usable_cores()
    with worker_pool(workers, plan.benchmark.make_importable) as pool:
        _work_off(pool, jobs, workers, vocabulary, recipe, seed)
    train_shards = sorted((out / "train").glob("*.hdf5"))
    if not train_shards or not any((out / ".held_out").glob("*.hdf5")):
        raise files.too_few_documents()
    counts = {
        "train_shards": len(train_shards),
        "train_samples": sum(len(open_shard(path)) for path in train_shards),
        "eval_samples": _draw_evaluation(out, vocabulary, seed),
    }
    vocabulary.save(out)
    write_json(out / MANIFEST, {**manifest, "complete": counts})
    shutil.rmtree(out / ".held_out")
    return {"inputs": files.listing(), **counts}


def _begin(out: Path, manifest: dict[str, Any]) -> dict[str, Any] | None:
    """Start, or go on with the same work. Return the counts if it is already done."""
    if (out / MANIFEST).exists():
        earlier = read_json(out / MANIFEST)
        if changed := [key for key, value in manifest.items() if earlier.get(key) != value]:
            raise InputError(
                f"{out} was prepared with other {', '.join(changed)}. Choose another --out."
            )
        done: dict[str, Any] | None = earlier.get("complete")
        if done:
            return done
    write_json(out / MANIFEST, manifest)
    for folder in ("train", "eval", ".held_out"):
        (out / folder).mkdir(exist_ok=True)
    return None


def _documents(files: TextFiles, stride: int) -> Iterator[tuple[str, Document]]:
    """Yield each document with the folder that it goes to.

    Without validation files, every `stride`-th document is held out, whole.
    """
    for file in files.validation:
        yield from ((".held_out", document) for document in read_documents(file))
    documents = (document for file in files.train for document in read_documents(file))
    for index, document in enumerate(documents):
        is_held_out = not files.validation and index % stride == 0
        yield ".held_out" if is_held_out else "train", document


def _jobs(files: TextFiles, stride: int, out: Path, duplicates: int) -> Iterator[_Job]:
    pending: dict[str, list[Document]] = {"train": [], ".held_out": []}
    sizes, numbers = dict.fromkeys(pending, 0), dict.fromkeys(pending, 0)

    def job(split: str) -> _Job:
        path = out / split / f"part_{numbers[split]:05d}.hdf5"
        documents, pending[split], sizes[split] = pending[split], [], 0
        numbers[split] += 1
        return _Job(path, documents, duplicates if split == "train" else 1)

    for split, document in _documents(files, stride):
        pending[split].append(document)
        sizes[split] += sum(map(len, document))
        if sizes[split] >= _SHARD_CHARACTERS:
            yield job(split)
    yield from (job(split) for split in pending if pending[split])


def _work_off(
    pool: Executor,
    jobs: Iterator[_Job],
    workers: int,
    vocabulary: Vocabulary,
    recipe: BertRecipe,
    seed: int,
) -> None:
    running: deque[Future[None]] = deque()
    for job in jobs:
        if not job.path.exists():
            running.append(pool.submit(_write, job, vocabulary, recipe, seed))
        if len(running) > 2 * workers:
            running.popleft().result()
    for future in running:
        future.result()


def _write(job: _Job, vocabulary: Vocabulary, recipe: BertRecipe, seed: int) -> None:
    maker = InstanceMaker(vocabulary, recipe.max_length, recipe.max_predictions)
    label = f"{seed}/{job.path.parent.name}/{job.path.name}"
    if samples := maker.make(job.documents, job.duplicates, label):
        write_shard(job.path, samples, len(vocabulary.tokens))


def _draw_evaluation(out: Path, vocabulary: Vocabulary, seed: int) -> int:
    paths = sorted((out / ".held_out").glob("*.hdf5"))
    sizes = [len(open_shard(path)) for path in paths]
    chosen = sorted(random.Random(seed).sample(range(sum(sizes)), min(_EVAL_SAMPLES, sum(sizes))))
    samples, first = [], 0
    for path, size in zip(paths, sizes, strict=True):
        if rows := [index - first for index in chosen if first <= index < first + size]:
            samples += open_shard(path).read(rows)
        first += size
    write_shard(out / "eval" / "part_eval.hdf5", samples, len(vocabulary.tokens))
    return len(samples)
