"""`data fetch`: turns MLPerf's text and TensorFlow checkpoint into shards and weights."""

import os
import re
import shutil
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

from trainmark.benchmarks.bert.convert import convert_checkpoint
from trainmark.benchmarks.bert.data import FORMAT_VERSION, MANIFEST, OFFICIAL_EVAL_SAMPLES
from trainmark.benchmarks.bert.recipe import BertRecipe
from trainmark.benchmarks.bert.reference_instances import (
    OFFICIAL_EVAL_DIGEST,
    ReferenceMaker,
    digest_of,
    pick_evenly,
)
from trainmark.benchmarks.bert.shards import open_shard, write_shard
from trainmark.data.text.wordpiece import Vocabulary, read_vocabulary
from trainmark.files import make_folder, write_json
from trainmark.plan.detection import usable_cores
from trainmark.plan.plan import Plan
from trainmark.processes import worker_pool
from trainmark.progress_bar import showing_progress

_TEXT_NAME = re.compile(r"part-\d+-of-\d+|eval\.txt")
_BYTES_PER_WORKER = 2 << 30
_WEIGHTS_FILES = ("model.safetensors", "config.json", "vocab.txt", "tokenizer_config.json")
#: TensorFlow finds a checkpoint's data by a name that MLCommons' copy does not have.
_CHECKPOINT_NAMES = {
    "model.ckpt-28252-003.data-00000-of-00001": "model.ckpt-28252.data-00000-of-00001",
    "model.ckpt-28252.index": "model.ckpt-28252.index",
    "bert_config.json": "bert_config.json",
    "vocab.txt": "vocab.txt",
}


def arrange_data(plan: Plan, files: dict[str, Path], scratch: Path, out: Path) -> dict[str, Any]:
    if not all((out / "weights" / name).exists() for name in _WEIGHTS_FILES):
        _convert_weights(files, scratch / "checkpoint", out / "weights")
    vocabulary = read_vocabulary(files["vocab.txt"])
    texts = _unpack(files["results_text.tar.gz"], scratch / "text")
    shards = {text: out / "train" / f"{text.name.replace('-', '_')}.hdf5" for text in texts}
    evaluation = out / "eval" / "part_eval_10k.hdf5"
    shards[scratch / "text" / "eval.txt"] = evaluation
    _write_shards(plan, vocabulary, shards)

    held_out = open_shard(evaluation)
    is_official = digest_of(held_out.read(range(len(held_out)))) == OFFICIAL_EVAL_DIGEST
    train = [shard for shard in shards.values() if shard != evaluation]
    counts = {
        "train_shards": len(train),
        "train_samples": sum(len(open_shard(shard)) for shard in train),
        "eval_samples": len(held_out),
    }
    reason = "" if is_official else "the evaluation set does not have MLPerf's published checksum"
    manifest = {"format_version": FORMAT_VERSION, "vocabulary": vocabulary.identity}
    manifest |= {"official": is_official, "unofficial_because": reason, "complete": counts}
    write_json(out / MANIFEST, manifest)
    return {**counts, "unofficial_because": reason}


def _convert_weights(files: dict[str, Path], links: Path, weights: Path) -> None:
    make_folder(links)
    make_folder(weights)
    for published, usual in _CHECKPOINT_NAMES.items():
        (links / usual).unlink(missing_ok=True)
        (links / usual).symlink_to(files[published].resolve())
    with showing_progress("Converting the checkpoint"):
        convert_checkpoint(links, weights)


def _unpack(archive: Path, folder: Path) -> list[Path]:
    make_folder(folder)
    texts = []
    with (
        showing_progress(f"Unpacking {archive.name}") as report,
        archive.open("rb") as file,
        tarfile.open(fileobj=file, mode="r|gz") as members,
    ):
        for member in members:
            name = member.name.rpartition("/")[2]
            if _TEXT_NAME.fullmatch(name) and (text := members.extractfile(member)):
                with (folder / name).open("wb") as copy:
                    shutil.copyfileobj(text, copy)
                texts.append(folder / name)
                report(file.tell(), archive.stat().st_size)
    return texts


def _write_shards(plan: Plan, vocabulary: Vocabulary, shards: dict[Path, Path]) -> None:
    left = {text: shard for text, shard in shards.items() if not shard.exists()}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    workers = plan.options.workers or max(1, min(usable_cores(), memory // _BYTES_PER_WORKER))
    write = partial(_write_shard, plan.recipe.model_dump(), vocabulary)
    with (
        showing_progress("Making the shards") as report,
        worker_pool(workers, plan.benchmark.make_importable) as pool,
    ):
        for done, _ in enumerate(pool.map(write, left, left.values()), start=1):
            report(done, len(left))


def _write_shard(recipe: dict[str, Any], vocabulary: Vocabulary, text: Path, shard: Path) -> None:
    samples = ReferenceMaker(vocabulary, BertRecipe.parse(recipe, "The recipe")).make(text)
    if text.name == "eval.txt":
        samples = pick_evenly(samples, OFFICIAL_EVAL_SAMPLES)
    shard.parent.mkdir(exist_ok=True)
    write_shard(shard, samples, len(vocabulary.tokens))
