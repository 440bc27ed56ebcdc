"""Each sharded form gives the images and labels of the class folders that it was made from."""

import gzip
import json
import struct
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from support import write_tfrecord
from trainmark import InputError
from trainmark.data.images.dataset import open_dataset
from trainmark.data.images.formats.recordio import RecordIo, write_records

CLASSES = {"n01440764": 0, "n01443537": 1, "n15075141": 999}
MAGIC = struct.pack("<I", 0xCED7230A)


def contents(root):
    data = open_dataset(root, 1000)
    return [[split.read(index) for index in range(len(split))] for split in (data.train, data.val)]


@pytest.fixture
def truth(tmp_path, picture):
    for seed in range(12):
        split, name = ("train", "val")[seed % 2], list(CLASSES)[seed % 3]
        picture(tmp_path / "folders" / split / name / f"{seed}.JPEG", seed)
    (tmp_path / "set").mkdir()
    return dict(zip(("train", "validation"), contents(tmp_path / "folders"), strict=True))


def tensorflow_datasets(root, split, samples):
    (root / "imagenet2012/5.1.0").mkdir(parents=True, exist_ok=True)
    examples = [{"image": image, "label": [label]} for image, label in samples]
    name = f"imagenet2012-{split}.tfrecord-00000-of-00001"
    write_tfrecord(root / "imagenet2012/5.1.0" / name, examples)


def recordio(root, split, samples):
    write_records(samples, root / f"{split}.rec", root / f"{split}.idx")


def recordio_without_index(root, split, samples):
    write_records(samples, root / f"{split}.rec", root / "other")


def tars(root, split, samples, suffix="tar", labelled=lambda label: {"cls": label}):
    for number, part in enumerate((samples[:4], samples[4:])):
        with webdataset.TarWriter(str(root / f"imagenet1k-{split}-{number:04d}.{suffix}")) as tar:
            for key, (image, label) in enumerate(part):
                tar.write({"__key__": f"{'long/' * 30}{key}", "jpg": image, **labelled(label)})


def tars_with_json(root, split, samples):
    tars(root, split, samples, labelled=lambda label: {"json": {"label": label}})


def compressed_tars(root, split, samples):
    tars(root, split, samples, "tar.gz")


def table_of(samples, labels=None):
    images = [{"bytes": image, "path": None} for image, _ in samples]
    return pyarrow.table({"image": images, "label": labels or [label for _, label in samples]})


def parquet(root, split, samples):
    (root / "data").mkdir(exist_ok=True)
    for number, part in enumerate((samples[:4], samples[4:])):
        path = root / "data" / f"{split}-{number:05d}-of-00002.parquet"
        pyarrow.parquet.write_table(table_of(part), path, row_group_size=3)


def arrow_with_its_own_numbers(root, split, samples):
    table = table_of(samples, [list(CLASSES.values()).index(label) for _, label in samples])
    described = {"info": {"features": {"label": {"names": list(CLASSES), "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(described)})
    (root / split).mkdir()
    with pyarrow.ipc.new_stream(root / split / "data-00000-of-00001.arrow", table.schema) as file:
        file.write_table(table)


def write(form, truth, root):
    for split, samples in truth.items():
        form(root, split, samples)
    return root


@pytest.mark.parametrize(
    "form", [tensorflow_datasets, recordio, recordio_without_index, tars, tars_with_json]
)
def test_forms_with_an_index_are_read_directly(cli, truth, tmp_path, form):
    assert contents(write(form, truth, tmp_path / "set")) == list(truth.values())
    assert cli("data", "check", "resnet50", "--data=set", "--json").json["problems"] == []


@pytest.mark.parametrize("form", [parquet, arrow_with_its_own_numbers, compressed_tars])
def test_the_others_are_converted(cli, truth, tmp_path, form):
    write(form, truth, tmp_path / "set")
    ran = cli("data", "check", "resnet50", "--data=set")
    ran.refused("trainmark data prepare resnet50 --data")
    assert ran.err.count("\n") == 1
    used = cli("data", "prepare", "resnet50", "--data=set", "--out=made", "--json").json["inputs"]
    assert sorted(group["use"] for group in used) == ["training", "validation"]
    assert all((tmp_path / "set" / name).is_file() for group in used for name in group["names"])
    assert contents(tmp_path / "made") == list(truth.values())


def test_a_failed_conversion_leaves_nothing(cli, truth, tmp_path):
    last = write(parquet, truth, tmp_path / "set") / "data/validation-00001-of-00002.parquet"
    last.write_bytes(last.read_bytes()[:-20])
    cli("data", "prepare", "resnet50", "--data=set", "--out=made").refused(last.name)
    assert not list((tmp_path / "made").iterdir())


def test_training_on_shards_gives_the_losses_of_folders(cli, truth, tmp_path):
    write(tars, truth, tmp_path / "set")
    options = ["--quick", "--model=squeezenet1_1", "--set=num_classes=1000", "--seed=1", "--json"]
    options += ["--global-batch-size=2", "--max-steps=2", "--loader=torch", "--workers=0"]
    ours, theirs = (
        cli("run", "resnet50", f"--data={name}", *options).json for name in ("set", "folders")
    )
    assert ours["metrics"] == theirs["metrics"]
    assert np.isfinite(ours["metrics"]["loss"])


def test_many_tars_are_indexed_in_processes(truth, tmp_path):
    for split, samples in truth.items():
        (tmp_path / "set" / split).mkdir()
        for number, (image, label) in enumerate(samples * 3):
            with webdataset.TarWriter(str(tmp_path / "set" / split / f"{number:05d}.tar")) as tar:
                tar.write({"__key__": "a", "jpeg": image, "cls": label})
    assert contents(tmp_path / "set") == [samples * 3 for samples in truth.values()]


def test_dali_reads_our_recordio_even_where_an_image_holds_the_magic_number(tmp_path):
    dali = pytest.importorskip("nvidia.dali")
    samples = [(b"plain", 7), (b"abcd" + MAGIC + MAGIC + b"xyz", 999), (b"a" + MAGIC, 0)]
    recordio(tmp_path, "train", samples)

    @dali.pipeline_def(batch_size=3, num_threads=1, device_id=None)
    def graph():
        files = {"path": f"{tmp_path}/train.rec", "index_path": f"{tmp_path}/train.idx"}
        return tuple(dali.fn.readers.mxnet(**files))

    images, labels = graph().run()
    assert [(images.at(n).tobytes(), labels.at(n).item()) for n in range(3)] == samples
    assert [sample[:2] for sample in RecordIo().samples(tmp_path / "train.rec")] == samples


@given(st.lists(st.lists(st.sampled_from([MAGIC, b"a", b"bcde"]), max_size=6), min_size=1))
def test_any_record_survives_recordio(tmp_path_factory, pieces):
    root = tmp_path_factory.mktemp("records")
    samples = [(b"".join(parts), label) for label, parts in enumerate(pieces)]
    recordio_without_index(root, "val", samples)
    assert [sample[:2] for sample in RecordIo().samples(root / "val.rec")] == samples


def cut(path, end):
    path.write_bytes(path.read_bytes()[:end])


def without_the_last_sample(path):
    with tarfile.open(path) as archive:
        end = archive.getmembers()[-2].offset
    cut(path, end)


@pytest.mark.parametrize(
    ("form", "name", "damage"),
    [
        (recordio, "train.rec", lambda path: cut(path, -9)),
        (recordio, "train.idx", lambda path: cut(path, path.read_text().index("4\t"))),
        (recordio, "train.idx", lambda path: path.write_text("one\ntwo\n")),
        (recordio_without_index, "train.rec", lambda path: cut(path, -9)),
        (tars, "imagenet1k-train-0000.tar", lambda path: cut(path, 4000)),
        (tars, "imagenet1k-train-0000.tar", without_the_last_sample),
        (tars, "imagenet1k-train-0000.tar", lambda p: p.write_bytes(gzip.compress(p.read_bytes()))),
    ],
)
def test_a_cut_or_foreign_file_is_named_when_it_is_opened(truth, tmp_path, form, name, damage):
    damage(write(form, truth, tmp_path / "set") / name)
    with pytest.raises(InputError, match=name):
        open_dataset(tmp_path / "set", 1000)


@pytest.mark.parametrize(
    ("example", "said"),
    [
        ({"pixels": b"a"}, "features pixels"),
        ({"image": b"a"}, "without a class number"),
        ({"image": b"a", "label": [1000]}, "num_classes"),
        ({"image/encoded": b"a", "image/class/label": [0]}, "counts from 1"),
    ],
)
def test_a_fault_of_every_record_is_told_once(cli, tmp_path, example, said):
    for split in ("train", "validation"):
        write_tfrecord(tmp_path / f"{split}-00000-of-00001", [example] * 5)
    ran = cli("data", "check", "resnet50", "--data=.")
    ran.refused(said)
    assert ran.err.count("\n") == 1


def test_a_folder_of_lfs_pointers_is_one_problem(cli, folders):
    for path in folders.glob("val/*/*"):
        path.write_text("version https://git-lfs.github.com/spec/v1\n")
    (problem,) = cli("data", "check", "resnet50", "--data", folders, "--json").json["problems"]
    assert "not an image" in problem


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("ILSVRC2012_img_val.tar", "data prepare resnet50"),
        ("train/n01440764.tar", "archive of one class"),
        ("train.lmdb", "LMDB"),
        ("imagenet2012-train.array_record-00000-of-01024", "ArrayRecord"),
        ("train_images_0.tar.gz", "Unpack it"),
        ("shard-000.tar", "must say train or val"),
    ],
)
def test_a_form_that_is_not_read_is_named(cli, tmp_path, name, said):
    for folder in ("train", "val") if "/" in name else (".",):
        (tmp_path / "set" / folder).mkdir(parents=True)
    (tmp_path / "set" / name).touch()
    cli("data", "check", "resnet50", "--data=set").refused(said)
