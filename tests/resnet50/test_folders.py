import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from support import write_tfrecord
from trainmark import InputError
from trainmark.data.images.dataset import open_dataset
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.label_sources import classes_of_flat_images

# Tench, goldfish and toilet tissue are ImageNet's labels 0, 1 and 999.
TENCH, GOLDFISH, TISSUE = "n01440764", "n01443537", "n15075141"
VAL_CLASSES, VAL_LABELS = [TISSUE, TENCH, GOLDFISH, TENCH], [999, 0, 1, 0]


def labels(images):
    return [images.read(index)[1] for index in range(len(images))]


@pytest.fixture
def flat(tmp_path, picture):
    for name in (TENCH, GOLDFISH, TISSUE):
        picture(tmp_path / "train" / name / f"{name}_1.JPEG")
    for number in range(1, 5):
        picture(tmp_path / "val" / f"ILSVRC2012_val_{number:08d}.JPEG")
    return tmp_path


def write_devkit(root, packed):
    data = root / "ILSVRC2012_devkit_t12" / "data"
    data.mkdir(parents=True)
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O")]
    savemat(
        data / "meta.mat", {"synsets": np.array([(1, TISSUE), (2, GOLDFISH), (3, TENCH)], fields)}
    )
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n3\n2\n3\n")
    if packed:
        shutil.make_archive(data.parent, "gztar", root, data.parent.name)
        shutil.rmtree(data.parent)


def test_litter_and_empty_folders_never_shift_a_label(folders, picture):
    before = open_dataset(folders, 10)
    for split in ("train", "val"):
        picture(folders / split / ".ipynb_checkpoints" / "a.jpg")
        picture(folders / split / "__MACOSX" / "ant" / "a.jpg")
        (folders / split / "aardvark").mkdir()
        (folders / split / "ant" / "._0.JPEG").write_bytes(b"junk")
        (folders / split / "ant" / "notes.txt").write_text("x")
    after = open_dataset(folders, 10)
    assert after.classes == ("ant", "bee", "cat")
    assert labels(after.train) == labels(before.train)
    assert labels(after.val) == labels(before.val)


def test_validation_classes_are_mapped_by_name_or_refused(folders):
    shutil.rmtree(folders / "val" / "ant")
    assert set(labels(open_dataset(folders, 10).val)) == {1, 2}
    (folders / "val" / "bee").rename(folders / "val" / "wasp")
    with pytest.raises(InputError, match="wasp"):
        open_dataset(folders, 10)


def test_numbered_folders_keep_their_numbers(tmp_path, picture):
    for name in ("2", "10"):
        picture(tmp_path / "val" / name / "a.jpg")
    assert labels(open_dataset(tmp_path, 1000, with_train=False).val) == [10, 2]


@pytest.mark.parametrize("packed", [False, True])
def test_devkit_ids_are_translated(flat, packed):
    write_devkit(flat, packed)
    assert labels(open_dataset(flat, 1000).val) == VAL_LABELS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_synset_list_survives_windows_and_a_missing_image(flat, encoding):
    listing = flat / "imagenet_2012_validation_synset_labels.txt"
    listing.write_text("\n".join(VAL_CLASSES) + "\n\n", encoding=encoding, newline="\r\n")
    (flat / "val" / "ILSVRC2012_val_00000002.JPEG").unlink()
    assert labels(open_dataset(flat, 1000).val) == [999, 1, 0]


def test_kaggles_solution_file(flat):
    rows = [f"ILSVRC2012_val_{n + 1:08d},{name} 1 2 3 4" for n, name in enumerate(VAL_CLASSES)]
    (flat / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows[::-1]]))
    assert labels(open_dataset(flat, 1000).val) == VAL_LABELS


@pytest.mark.parametrize(
    "text",
    [
        "sea lion\nant\n",
        "Label\nsea lion\nant\n",
        '"sea lion",,\n"ant",,\n,,\n',
        'image,class\n"photo 2.jpg",ant\n"photo 1.jpg","sea lion"\n',
        "sep=;\nphoto 2;ant\nphoto 1;sea lion\n",
        "val\\photo 2.jpg\tant\nval\\photo 1.jpg\tsea lion\n",
        "photo 2.jpg ant\nphoto 1.jpg  sea lion\n",
    ],
)
def test_names_in_a_label_list_may_hold_spaces(tmp_path, text):
    (tmp_path / "synset_labels.txt").write_text(text)
    found = classes_of_flat_images(["photo 1.jpg", "photo 2.jpg"], [tmp_path])
    assert found == ["sea lion", "ant"]


def test_an_image_with_two_classes_is_refused(tmp_path):
    (tmp_path / "synset_labels.txt").write_text("a.jpg,ant\na.jpg,bee\n")
    with pytest.raises(InputError, match="both ant and bee"):
        classes_of_flat_images(["a.jpg"], [tmp_path])


@pytest.mark.parametrize("lines", [None, VAL_CLASSES[:3], ["490", "361", "171", "822"]])
def test_flat_images_without_fitting_labels_are_refused(flat, lines):
    if lines:
        (flat / "synset_labels.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"label|unknown"):
        open_dataset(flat, 1000)


VAL_NAMES = [f"ILSVRC2012_val_{number:08d}" for number in range(1, 5)]


def write_table(path, header, line):
    path.parent.mkdir(exist_ok=True)
    rows = zip(VAL_NAMES, VAL_CLASSES, VAL_LABELS, range(4), strict=True)
    path.write_text("\n".join([header, *(line.format(*row) for row in rows)]))


@pytest.fixture
def kaggle(flat):
    inner = flat / "ILSVRC/Data/CLS-LOC"
    inner.mkdir(parents=True)
    for split in ("train", "val"):
        (flat / split).rename(inner / split)
    return flat


@pytest.mark.parametrize("source", ["csv", "xml"])
def test_kaggles_tree_from_any_of_its_folders(kaggle, source, monkeypatch):
    if source == "csv":
        write_table(kaggle / "LOC_val_solution.csv", "ImageId,PredictionString", "{},{} 1 2 3 4")
    else:
        annotations = kaggle / "ILSVRC/Annotations/CLS-LOC/val"
        annotations.mkdir(parents=True)
        for name, synset in zip(VAL_NAMES, VAL_CLASSES, strict=True):
            objects = f"<object><name>{synset}</name></object>" * 2
            (annotations / f"{name}.xml").write_text(f"<annotation>{objects}</annotation>")
    for inner in ("", "ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"):
        assert labels(open_dataset(kaggle / inner, 1000).val) == VAL_LABELS
    monkeypatch.chdir(kaggle / "ILSVRC/Data/CLS-LOC/val")
    assert labels(open_dataset(Path(), 1000, with_train=False).val) == VAL_LABELS


def test_the_class_may_stand_in_each_file_name(flat):
    for name, synset in zip(VAL_NAMES, VAL_CLASSES, strict=True):
        (flat / "val" / f"{name}.JPEG").rename(flat / "val" / f"{name}_{synset}.JPEG")
    for path in list(flat.glob("train/*/*")):
        path.rename(flat / "train" / path.name)
    data = open_dataset(flat, 1000)
    assert labels(data.train) == [0, 1, 999]
    assert labels(data.val) == VAL_LABELS


def test_tiny_imagenet(flat):
    (flat / "val").rename(flat / "images")
    write_table(flat / "val/val_annotations.txt", "", "{}.JPEG\t{}\t0\t32\t44\t62")
    (flat / "images").rename(flat / "val/images")
    assert labels(open_dataset(flat, 1000).val) == VAL_LABELS
    assert labels(open_dataset(flat / "val/images", 1000, with_train=False).val) == VAL_LABELS


@pytest.mark.parametrize("with_train", [True, False])
@pytest.mark.parametrize(
    ("name", "header", "line"),
    [
        ("meta/val.txt", "", "{0}.JPEG {2}"),
        ("val_map.txt", "", "val/{0}.JPEG\t{2}"),
        ("val.txt", "", "{1} {0}.JPEG"),
        ("LOC_val_solution.csv", "PredictionString,ImageId", "{1} 1 2 3 4,{0}"),
        ("val.csv", ",label,image", "{3},{2},{0}.JPEG"),
        ("labels.csv", "A title\nwidth;file;kind", "{3};{0}.JPEG;{1}"),
    ],
)
def test_label_tables_with_their_columns_in_any_order(flat, name, header, line, with_train):
    write_table(flat / name, header, line)
    assert labels(open_dataset(flat, 1000, with_train).val) == VAL_LABELS


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a.jpg 1\nb.jpg 2", "no 0"),
        ("a.jpg 0\nb.jpg 7", "neither"),
        ("a.jpg,0,1\nb.jpg,1,0", "which column"),
    ],
)
def test_label_numbers_are_never_guessed(tmp_path, text, said):
    (tmp_path / "synset_labels.txt").write_text(text)
    with pytest.raises(InputError, match=said):
        classes_of_flat_images(["a.jpg", "b.jpg"], [tmp_path], ["ant", "bee", "cat"])


def test_numbers_that_fit_a_subset_and_all_of_imagenet_differently_are_refused(tmp_path):
    (tmp_path / "synset_labels.txt").write_text("a.jpg 0\nb.jpg 2")
    subset = [imagenet_synsets()[label] for label in (0, 2, 3)]
    with pytest.raises(InputError, match="fit both"):
        classes_of_flat_images(["a.jpg", "b.jpg"], [tmp_path], subset)


def test_a_list_without_names_needs_a_certain_order(tmp_path):
    classes = ["cat"] * 6 + ["dog"] * 6
    (tmp_path / "synset_labels.txt").write_text("\n".join(classes))
    padded, plain = (sorted(f"img{n:{form}}.jpg" for n in range(1, 13)) for form in ("02", ""))
    assert classes_of_flat_images(padded, [tmp_path]) == classes
    with pytest.raises(InputError, match="sorted in two ways"):
        classes_of_flat_images(plain, [tmp_path])


@pytest.fixture
def shards(tmp_path, picture):
    image = picture(tmp_path / "a.jpg").read_bytes()
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        examples = [{"image/encoded": image, "image/class/label": [n + 1]} for n in VAL_LABELS]
        write_tfrecord(tmp_path / name, examples)
    return tmp_path


def test_tfrecord_labels_start_at_one(shards):
    data = open_dataset(shards, 1000)
    assert labels(data.train) == VAL_LABELS * 2
    assert labels(data.val) == VAL_LABELS
    assert data.val.read(3)[0] == (shards / "a.jpg").read_bytes()


def test_a_truncated_or_missing_shard_is_named(shards):
    shard = shards / "train-00001-of-00002"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(InputError, match="train-00001-of-00002 breaks off at byte"):
        open_dataset(shards, 1000)
    shard.unlink()
    with pytest.raises(InputError, match="has 1 train shards, but their names say 2"):
        open_dataset(shards, 1000)


def test_data_check_names_every_bad_file(cli, folders):
    assert cli("data", "check", "resnet50", "--data", folders).code == 0
    bad = [folders / name for name in ("train/ant/0.JPEG", "train/bee/1.JPEG", "val/cat/2.JPEG")]
    bad[0].write_bytes(b"")
    bad[1].write_bytes(b"<html>")
    bad[2].write_bytes(bad[2].read_bytes()[:-60])
    ran = cli("data", "check", "resnet50", "--data", folders, "--json")
    assert ran.code == 1
    assert [problem.split(" is damaged")[0] for problem in ran.json["problems"]] == list(
        map(str, bad)
    )


def test_prepared_quick_folders_equal_the_packaged_set(cli, tmp_path):
    assert cli("data", "prepare", "resnet50", "--quick", "--out=set").code == 0
    written, packaged = open_dataset(tmp_path / "set", 10), open_dataset(None, 10)
    assert len(written.train) == 4096
    assert written.classes == packaged.classes
    assert all(written.val.read(index) == packaged.val.read(index) for index in range(1000))
    cli("data", "prepare", "resnet50", "--quick", "--out=set", "--seed=1").refused("other seed")


def test_the_ilsvrc_archives_are_unpacked(cli, flat):
    raw = flat / "raw"
    write_devkit(raw, packed=True)
    shutil.make_archive(raw / "ILSVRC2012_img_val", "tar", flat / "val")
    with tarfile.open(raw / "ILSVRC2012_img_train.tar", "w") as outer:
        for folder in sorted((flat / "train").iterdir()):
            outer.add(shutil.make_archive(folder, "tar", folder), f"../{folder.name}.tar")
    assert cli("data", "prepare", "resnet50", "--data", raw, "--out=made").code == 0
    data = open_dataset(flat / "made", 1000)
    assert labels(data.train) == [0, 1, 999]
    assert labels(data.val) == sorted(VAL_LABELS)
