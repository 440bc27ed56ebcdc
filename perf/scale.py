"""Start-up time and peak memory with indexes of the real data sets' sizes, and a tenth of them.

Then the same for the commands that read every image, at two sizes a factor of ten apart.

Usage: python perf/scale.py
"""

import io
import json
import multiprocessing
import os
import struct
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from trainmark.cli.command import table

LINKS_PER_FILE = 60_000
IMAGES_PER_SHARD = 1251


def picture() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (64, 48)).save(file, "JPEG")
    return file.getvalue()


def link_many(source: Path, targets: Iterator[Path]) -> None:
    """Hard links take no space, but a file can have only so many."""
    for number, target in enumerate(targets):
        if number % LINKS_PER_FILE == 0:
            copy = source.with_name(f".copy{time.monotonic_ns()}")
            copy.write_bytes(source.read_bytes())
        os.link(copy, target)


def write_imagenet(root: Path, count: int) -> None:
    (root / ".image").write_bytes(picture())
    for split, size in (("train", count), ("val", count // 25)):
        folders = [root / split / f"n{number:08d}" for number in range(1000)]
        for folder in folders:
            folder.mkdir(parents=True)
        link_many(root / ".image", (folders[n % 1000] / f"n0000000_{n}.JPEG" for n in range(size)))


def link_shards(root: Path, count: int, name: str) -> None:
    for split, size in (("train", count), ("validation", count // 25)):
        shards = max(1, round(size / IMAGES_PER_SHARD))
        link_many(root / ".shard", (root / name.format(split, n, shards) for n in range(shards)))


def write_tfrecords(root: Path, count: int) -> None:
    from trainmark.data.tfrecord import _example_class

    image, label = {"bytes_list": {"value": [picture()]}}, {"int64_list": {"value": [0]}}
    features = [{"key": "image", "value": image}, {"key": "label", "value": label}]
    record = _example_class()(features={"feature": features}).SerializeToString()
    framed = struct.pack("<Q4x", len(record)) + record + bytes(4)
    (root / ".shard").write_bytes(framed * IMAGES_PER_SHARD)
    link_shards(root, count, "{}-{:05d}-of-{:05d}")


def write_recordio(root: Path, count: int) -> None:
    from trainmark.data.images.formats.recordio import write_records

    for split, size in (("train", count), ("val", count // 25)):
        write_records([(picture(), 0)] * size, root / f"{split}.rec", root / f"{split}.idx")


def write_webdataset(root: Path, count: int) -> None:
    with tarfile.open(root / ".shard", "w") as archive:
        for number in range(IMAGES_PER_SHARD):
            for suffix, contents in (("cls", b"0"), ("jpg", picture())):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
    link_shards(root, count, "{}-{:04d}.tar")


def write_parquet(root: Path, count: int) -> None:
    import pyarrow.parquet

    rows = [{"image": {"bytes": picture()}, "label": 0}] * IMAGES_PER_SHARD
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), root / ".shard", 100)
    link_shards(root, count, "{}-{:05d}-of-{:05d}.parquet")


def write_coco(root: Path, count: int) -> None:
    Image.new("RGB", (640, 480)).save(root / ".image", "JPEG")
    angles = np.linspace(0, 6.2, 28)
    polygon = (200 + 90 * np.stack([np.cos(angles), np.sin(angles)], 1)).round(2).ravel().tolist()
    shared = json.dumps({"bbox": [110.5, 110.5, 180.0, 180.0], "segmentation": [polygon]})[1:]
    (root / "annotations").mkdir()
    for split, size in (("train2017", count), ("val2017", count // 23)):
        images = [
            {"id": n, "file_name": f"{n:012d}.jpg", "height": 480, "width": 640}
            for n in range(int(size / 7.3))
        ]
        (root / split).mkdir()
        link_many(root / ".image", (root / split / image["file_name"] for image in images))
        head = json.dumps({"images": images, "categories": [{"id": n} for n in range(80)]})[:-1]
        body = ",".join(
            f'{{"id":{n},"image_id":{n % len(images)},"category_id":{n % 80},{shared}'
            for n in range(size)
        )
        (root / "annotations" / f"instances_{split}.json").write_text(
            f'{head},"annotations":[{body}]}}'
        )


def write_shards(root: Path, count: int) -> None:
    from trainmark.benchmarks.bert.loader import synthetic_lengths, synthetic_sample
    from trainmark.benchmarks.bert.shards import write_shard

    random = np.random.default_rng(0)
    samples = [synthetic_sample(n, 2048, 76, random) for n in synthetic_lengths(1000, 512, random)]
    write_shard(root / ".shard", samples * 36, 2048)
    write_shard(root / "eval.hdf5", samples * 10, 2048)
    link_many(root / ".shard", (root / f"part_{n:05d}.hdf5" for n in range(count)))


def measure(benchmark: str, root: Path) -> tuple[float, float]:
    """Seconds to the first batch, and the peak memory that indexing and reading add."""
    import torch

    from trainmark.hardware.device import claim_device
    from trainmark.launch.ranks import Ranks
    from trainmark.measure.meter import peak_memory_bytes, reset_peak_memory
    from trainmark.plan.launcher import Placement
    from trainmark.plan.options import Options
    from trainmark.plan.resolve import resolve
    from trainmark.train.workload import make_workload

    settings = {"resnet50": {"num_classes": 1000}, "llama31_8b": {"max_length": 8192}}
    overrides = settings.get(benchmark, {})
    options = Options(platform="CPU", quick=True, data=root, workers=0, settings=overrides)
    plan, cpu = resolve(benchmark, options), torch.device("cpu")
    workload = make_workload(plan, Ranks(Placement(), *claim_device(plan, Placement())), 0)
    workload.build_model()
    reset_peak_memory(cpu)
    before, started = peak_memory_bytes(cpu), time.perf_counter()
    workload.open_data()
    next(workload.train_batches(0))
    return time.perf_counter() - started, (peak_memory_bytes(cpu) - before) / 2**30


def measure_command(action: str, root: Path) -> tuple[float, float]:
    """Seconds and added peak memory of `data check` or `data prepare`."""
    import torch

    from trainmark.benchmarks.resnet50.check import check_data
    from trainmark.benchmarks.resnet50.prepare import prepare_data
    from trainmark.measure.meter import peak_memory_bytes, reset_peak_memory
    from trainmark.plan.options import Options
    from trainmark.plan.resolve import resolve

    plan, cpu = resolve("resnet50", Options(platform="CPU", data=root)), torch.device("cpu")
    reset_peak_memory(cpu)
    before, started = peak_memory_bytes(cpu), time.perf_counter()
    if action == "check":
        assert not check_data(plan)["problems"]
    else:
        with tempfile.TemporaryDirectory() as out:
            prepare_data(plan, Path(out))
    return time.perf_counter() - started, (peak_memory_bytes(cpu) - before) / 2**30


def write_c4(root: Path, count: int) -> None:
    """Documents of C4's mean length. The tokens are a hole in the file, and all read as 0."""
    for name, size in (("train", count), ("validation", 91_205)):
        lengths = np.random.default_rng(0).integers(1, 920, size, dtype="<i4")
        ends = 4 * np.cumsum(lengths, dtype="<i8")
        with (root / f"{name}.idx").open("wb") as file:
            file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, size, size + 1))
            for part in (lengths, ends - 4 * lengths, np.arange(size + 1, dtype="<i8")):
                part.tofile(file)
        with (root / f"{name}.bin").open("wb") as file:
            file.truncate(ends[-1])


def at_two_sizes(
    measurement: Callable[[str, Path], tuple[float, float]],
    subject: str,
    write: Callable[[Path, int], None],
    full: int,
) -> list[str]:
    cells = []
    for count in (full, full // 10):
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            write(Path(folder), count)
            seconds, memory = fresh.submit(measurement, subject, Path(folder)).result()
        cells += [f"{seconds:.1f} s", f"{memory:.2f} GiB"]
    return cells


def main() -> None:
    image_forms = {
        "images in files": write_imagenet,
        "images in TFRecord": write_tfrecords,
        "images in RecordIO": write_recordio,
        "images in WebDataset": write_webdataset,
    }
    rows = [("first batch", "time", "peak memory", "at a tenth", "")]
    for benchmark, unit, write, full in (
        *(("resnet50", unit, write, 1_281_167) for unit, write in image_forms.items()),
        ("maskrcnn", "instances", write_coco, 860_000),
        ("bert", "shards", write_shards, 4320),
        ("llama31_8b", "documents", write_c4, 45_608_611),
    ):
        rows.append((f"{full:,} {unit}", *at_two_sizes(measure, benchmark, write, full)))
    for action, unit, write in (
        *(("check", unit, write) for unit, write in image_forms.items()),
        ("prepare", "images in Parquet", write_parquet),
    ):
        cells = at_two_sizes(measure_command, action, write, 125_100)
        rows.append((f"{action} 125,100 {unit}", *cells))
    print(table(rows))


if __name__ == "__main__":
    main()
