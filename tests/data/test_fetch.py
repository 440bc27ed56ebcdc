"""`data fetch`, against a server on loopback. No test names any other host."""

import hashlib
import json
import os
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from mirror import serving, stand_in_for, write_coco_archives

from support import TOY
from trainmark.data.preparation import download
from trainmark.folder_lock import FolderLock
from trainmark.plan.benchmarks import builtin_folders

CONTENTS = random.Random(0).randbytes(100_000)
SUM = f'checksum = "sha256:{hashlib.sha256(CONTENTS).hexdigest()}"'


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_PAUSES_S", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "files").mkdir()
    (tmp_path / "files/set.bin").write_bytes(CONTENTS)
    with serving(tmp_path / "files") as server:
        yield server


@pytest.fixture
def fetch(cli, server, tmp_path):
    def call(*options, published=SUM, name="set.bin"):
        folder = shutil.copytree(TOY, tmp_path / "toy", dirs_exist_ok=True)
        with (folder / "benchmark.toml").open("a") as file:
            file.write(f'[[downloads]]\nurl = "{server.url}/{name}"\n{published}\n')
        return cli("data", "fetch", folder, "--out=set", "--json", *options)

    return call


@pytest.mark.parametrize(
    ("faults", "offsets"),
    [
        ([], [0]),
        (["cut"] * 4, [0, 50_000, 75_000, 87_500, 93_750]),
        (["cut", "ignore ranges"], [0, 50_000]),
        (["busy", "busy"], [0, 0, 0]),
        (["wrong bytes"], [0, 0]),
        (["cut and wrong bytes"], [0, 50_000, 0]),
    ],
)
def test_a_bad_connection_still_gives_the_right_file(fetch, server, tmp_path, faults, offsets):
    server.faults += faults
    ran = fetch()
    assert ran.code == 0, ran.err
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS
    assert [offset for _, offset in server.requests] == offsets
    assert "are free" in ran.err.partition("Downloading")[0]
    assert fetch().code == 0
    assert len(server.requests) == len(offsets)


@pytest.mark.parametrize(
    ("published", "fault", "words"),
    [
        (SUM, "wrong bytes", "sha256 sum"),
        ("bytes = 99_999", "", "100,000 bytes instead of 99,999"),
        ("", "cut and ignore ranges", "Cannot download"),
        ("", "busy", "503"),
        ("", "login page", "login page"),
        ("", "cut with no length", "does not state the file's length"),
        ("bytes = 100_000", "flood", "more than the published 100,000 bytes"),
    ],
)
def test_a_bad_or_half_download_is_never_taken_as_finished(
    fetch, cli, server, tmp_path, published, fault, words
):
    server.faults += [fault] * 50
    ran = fetch(published=published)
    assert ran.code == 1, ran.err
    assert words in ran.err, ran.err
    assert list((tmp_path / "set").rglob("set.bin")) == []
    assert sum(path.stat().st_size for path in (tmp_path / "set").rglob("set.bin*")) <= 100_000
    cli("run", TOY, "--data=set").refused("has not finished")


def test_a_second_command_goes_on_from_the_first_ones_bytes(fetch, server, tmp_path):
    server.faults += ["cut", "busy", "busy", "busy"]
    assert fetch().code == 1
    assert fetch().code == 0
    assert server.requests[-1] == (("set.bin", 50_000))
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS


@pytest.mark.parametrize("published", [SUM, f"{SUM}\nbytes = 100_000", ""])
@pytest.mark.parametrize("answer", ["login page", "denial", "denial without length"])
def test_a_proxys_answer_costs_no_partial_download(fetch, server, tmp_path, answer, published):
    server.faults += ["cut", answer, answer, answer]
    assert fetch(published=published).code == 1
    assert fetch(published=published).code == 0
    assert server.requests[-1] == (("set.bin", 50_000))
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS


def test_an_endless_answer_costs_no_partial_download(fetch, server):
    server.faults += ["cut", "flood"]
    assert fetch(published="bytes = 100_000").code == 0
    assert [offset for _, offset in server.requests] == [0, 50_000, 50_000]


@pytest.mark.parametrize("extra", [b"", b"more"])
@pytest.mark.parametrize("scheme", ["http", "file"])
def test_a_partial_file_that_is_whole_or_too_long_is_settled(
    fetch, server, tmp_path, scheme, extra
):
    assert fetch(name="gone.bin").code == 1
    (tmp_path / "set/.trainmark-downloads/set.bin.partial").write_bytes(CONTENTS + extra)
    mirror = server.url if scheme == "http" else server.folder.as_uri()
    assert fetch("--mirror", mirror).code == 0
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS


def test_a_mirrors_login_and_signature_are_used_and_never_shown(fetch, server, tmp_path):
    mirror = server.url.replace("//", "//bob:hunter2@") + "?sig=hunter2"
    ran = [fetch("--mirror", mirror, name=name) for name in ("gone.bin", "set.bin")]
    assert [each.code for each in ran] == [1, 0]
    assert server.query == "sig=hunter2"
    ran += [fetch("--mirror", bad) for bad in ("bob:hunter2@x", "http://bob:a hunter2@127.0.0.1")]
    assert [each.code for each in ran[2:]] == [2, 2]
    assert not any("hunter2" in each.out + each.err for each in ran)
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "set").iterdir())


def as_a_release_left_it(folder):
    (folder / ".trainmark-fetched.json").unlink()


def zero_unnoticed(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [Path.unlink, zero_unnoticed])
@pytest.mark.parametrize(("published", "is_old"), [(SUM, False), ("", False), (SUM, True)])
def test_a_lost_or_damaged_file_is_fetched_again(
    fetch, server, tmp_path, damage, published, is_old
):
    assert fetch(published=published).code == 0
    if is_old:
        as_a_release_left_it(tmp_path / "set")
    assert "mended" not in fetch(published=published).json
    assert len(server.requests) == 1
    damage(tmp_path / "set/set.bin")
    assert fetch(published=published).json["mended"] == ["set.bin"]
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS
    assert "mended" not in fetch(published=published).json
    assert len(server.requests) == 2


def test_an_edit_to_a_fetched_file_is_never_lost(fetch, tmp_path):
    assert fetch().code == 0
    (tmp_path / "set/set.bin").write_text("edited")
    assert "set/.trainmark-replaced/0" in fetch().err
    assert (tmp_path / "set/.trainmark-replaced/0/set.bin").read_text() == "edited"
    assert (tmp_path / "set/set.bin").read_bytes() == CONTENTS


def test_verifying_writes_nothing_so_other_jobs_can_do_it_at_once(fetch, tmp_path):
    assert fetch().code == 0
    with FolderLock(tmp_path / "set"):
        assert fetch().code == 0
        (tmp_path / "set/set.bin").unlink()
        fetch().refused("is still writing")


def test_a_users_folder_of_downloads_is_never_deleted(fetch, tmp_path):
    mine = tmp_path / "set/.downloads/thesis.txt"
    mine.parent.mkdir(parents=True)
    mine.touch()
    assert [fetch().code, fetch().code] == [0, 0]
    (tmp_path / "set/set.bin").unlink()
    assert fetch().json["mended"] == ["set.bin"]
    assert list(mine.parent.iterdir()) == [mine]


def test_archives_that_a_killed_command_left_are_removed(fetch, tmp_path):
    assert fetch().code == 0
    left = tmp_path / "set/.trainmark-downloads"
    left.mkdir()
    (left / "train.zip").touch()
    assert fetch().code == 0
    assert not left.exists()


def test_a_file_brought_in_the_folder_itself_stays_the_users(fetch, server, tmp_path):
    brought = shutil.copytree(server.folder, tmp_path / "set") / "set.bin"
    (tmp_path / "link").symlink_to("set")
    assert [fetch("--data=link").code, fetch("--data=link").code] == [0, 0]
    assert brought.read_bytes() == CONTENTS
    assert not brought.is_symlink()
    brought.write_text("edited")
    fetch().refused("set.bin has the sha256 sum")
    assert brought.read_text() == "edited"
    assert server.requests == []


def test_an_absent_file_is_named_without_retrying(fetch, server):
    ran = fetch(name="gone.bin")
    assert ran.code == 1
    assert len(server.requests) == 1
    assert "gone.bin: The requested URL returned error: 404" in ran.err


def test_nothing_is_downloaded_without_room_or_over_other_files(fetch, server, tmp_path):
    fetch(published="bytes = 9_000_000_000_000_000").refused("9,000.0 TB", "free")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/thesis.txt").touch()
    fetch().refused("thesis.txt")
    assert server.requests == []


def test_a_file_that_the_user_brings_is_verified_and_left_alone(fetch, server, tmp_path):
    (tmp_path / "files/set.bin").write_bytes(CONTENTS[:-1])
    fetch("--data=files").refused("files/set.bin has the sha256 sum")
    (tmp_path / "files/set.bin").write_bytes(CONTENTS)
    assert fetch("--data=files").code == 0
    assert server.requests == []
    assert (tmp_path / "files/set.bin").read_bytes() == CONTENTS


def test_a_benchmark_without_official_data_says_so(cli):
    cli("data", "fetch", "causal_lm", "--out=set").refused("has no official data")


@pytest.mark.parametrize("benchmark", sorted(builtin_folders().keys() - {"causal_lm"}))
def test_a_dry_run_lists_the_files_and_writes_nothing(cli, benchmark, tmp_path):
    files = cli("data", "fetch", benchmark, "--out=set", "--dry-run", "--json").json["files"]
    assert len(files) >= 3
    assert all({"url", "bytes", "checksum"} <= file.keys() for file in files)
    assert not (tmp_path / "set").exists()


def test_imagenets_checksums_are_torchvisions(cli):
    from torchvision.datasets.imagenet import ARCHIVE_META

    files = cli("data", "fetch", "spark", "--dry-run", "--json").json["files"]
    listed = {(file["url"].rpartition("/")[2], file["checksum"][4:]) for file in files}
    assert listed == set(ARCHIVE_META.values())


def test_coco_is_unpacked_into_a_folder_that_trains(cli, server, tmp_path):
    write_coco_archives(server.folder)
    good = (server.folder / "R-50.pkl").read_bytes()
    command = ["data", "fetch", stand_in_for("maskrcnn", server.folder, tmp_path), "--out=coco"]
    (server.folder / "R-50.pkl").write_text("<html>Log in to the proxy</html>")
    assert "login page" in cli(*command, "--mirror", server.url).err
    (server.folder / "R-50.pkl").write_bytes(good[:-20])
    cli(*command, "--mirror", server.url).refused("Cannot read", "R-50.pkl")
    (server.folder / "R-50.pkl").write_bytes(good)
    mine = tmp_path / "coco/annotations/instances_val2017.json"
    mine.parent.mkdir()
    mine.write_text("mine")
    cli(*command, "--mirror", server.url).refused(mine, "did not write")
    assert mine.rename(mine.with_name("mine.json")).read_text() == "mine"
    assert cli(*command, "--mirror", server.url).code == 0
    names = {path.name for path in (tmp_path / "coco").iterdir() if ".trainmark" not in path.name}
    assert names == {"R-50.pkl", "annotations", "train2017", "val2017"}

    server.requests.clear()
    (tmp_path / "coco/R-50.pkl").unlink()
    assert cli(*command, "--mirror", server.url).code == 0
    assert server.requests == [("R-50.pkl", 0)]
    image = next((tmp_path / "coco/val2017").iterdir())
    contents = image.read_bytes()
    zero_unnoticed(image)
    assert cli(*command, "--mirror", server.url).code == 0
    assert image.read_bytes() == contents
    assert mine.with_name("mine.json").exists()
    result = cli("run", "maskrcnn", "--quick", "--data=coco", "--max-steps=1", "--json").json
    assert result["steps"] == 1
    assert result["eval_samples"] == 16


def test_imagenet_says_where_to_log_in_and_unpacks_what_is_brought(cli, tmp_path):
    raw, names = tmp_path / "raw", ["n01440764", "n01443537"]
    for name in (*names, "val"):
        (raw / name).mkdir(parents=True)
    for number, name in enumerate(names, start=1):
        (raw / name / f"{name}_1.JPEG").write_text(name)
        (raw / f"val/ILSVRC2012_val_{number:08d}.JPEG").write_text(name)
    shutil.make_archive(raw / "ILSVRC2012_img_val", "tar", raw / "val")
    with tarfile.open(raw / "ILSVRC2012_img_train.tar", "w") as outer:
        for name in names:
            outer.add(shutil.make_archive(raw / name, "tar", raw / name), f"{name}.tar")
    write_devkit(raw, names)
    command = ["data", "fetch", stand_in_for("resnet50", raw, tmp_path), "--out=set", "--json"]
    cli(*command).refused("login", "image-net.org", "--data")
    assert cli(*command, "--data=raw").json["eval_samples"] == 2
    images = list((tmp_path / "set").glob("*/*/*.JPEG"))
    assert [image.read_text() == image.parent.name for image in images] == [True] * 4
    assert cli(*command).json["eval_samples"] == 2
    images[0].unlink()
    cli(*command).refused("Missing or damaged", images[0].name, "login")
    assert cli(*command, "--data=raw").code == 0
    assert [image.read_text() == image.parent.name for image in images] == [True] * 4


def write_devkit(folder, names):
    import numpy as np
    import scipy.io

    data = folder / "ILSVRC2012_devkit_t12/data"
    data.mkdir(parents=True)
    kind = [("ILSVRC2012_ID", int), ("WNID", object)]
    synsets = np.array(list(enumerate(names, start=1)), kind)
    scipy.io.savemat(data / "meta.mat", {"synsets": synsets})
    (data / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n2\n")
    shutil.make_archive(data.parent, "gztar", folder, data.parent.name)
    shutil.rmtree(data.parent)


def test_squad_starts_from_the_model_that_was_fetched(cli, server, tmp_path, monkeypatch):
    import transformers

    from support import QUICK_VOCABULARY

    sizes = {"hidden_size": 64, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=2048, num_hidden_layers=1, **sizes)
    transformers.BertForPreTraining(config).save_pretrained(server.folder)
    shutil.copy(QUICK_VOCABULARY, server.folder)
    for name in ("train-v1.1", "dev-v1.1", "train-v2.0", "dev-v2.0"):
        asked = {"id": name, "question": name, "answers": [{"text": "a", "answer_start": 0}]}
        document = {"data": [{"paragraphs": [{"context": "a b", "qas": [asked]}]}]}
        (server.folder / f"{name}.json").write_text(json.dumps(document))
    stand_in = stand_in_for("squad", server.folder, tmp_path)
    command = ["data", "fetch", stand_in, "--out=set", "--mirror", server.url]
    (server.folder / "vocab.txt").write_text(QUICK_VOCABULARY.read_text()[:5000])
    cli(*command).refused("the model has 2,048", "fetch again")
    shutil.copy(QUICK_VOCABULARY, server.folder)
    assert cli(*command).code == 0
    vocabulary = tmp_path / "set/weights/bert-large-uncased/vocab.txt"
    as_a_release_left_it(tmp_path / "set")
    vocabulary.write_text("<html>Please log in</html>")
    assert cli(*command).code == 0
    assert vocabulary.read_bytes() == QUICK_VOCABULARY.read_bytes()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert cli("run", "squad", "--data=set", "--max-steps=1", "--json").json["steps"] == 1
    checked = cli("data", "check", "squad", "--data=set", "--json").json
    assert checked["weights"].endswith("weights/bert-large-uncased")
    assert len(checked["not_as_published"]) == 4


def test_data_check_reads_the_starting_weights(cli, tmp_path):
    (tmp_path / "R-50.pkl").write_bytes(CONTENTS[:2000])
    ran = cli("data", "check", "maskrcnn", "--quick", "--weights=R-50.pkl", "--json")
    (problem,) = ran.json["problems"]
    assert ran.code == 1
    assert "R-50.pkl" in problem


def test_unpacking_that_a_release_began_is_finished(cli, server, tmp_path):
    write_coco_archives(server.folder)
    command = ["data", "fetch", stand_in_for("maskrcnn", server.folder, tmp_path), "--out=coco"]
    shutil.copytree(server.folder, tmp_path / "coco/.downloads", ignore=lambda *_: ["tree"])
    receipt = {"command": "data fetch", "source": "maskrcnn", "outcome": None}
    (tmp_path / "coco/.trainmark.json").write_text(json.dumps(receipt))
    original = next((server.folder / "tree/val2017").iterdir())
    half = tmp_path / "coco/val2017" / original.name
    half.parent.mkdir()
    half.write_bytes(original.read_bytes()[:100])
    assert cli(*command, "--mirror", server.url).code == 0
    assert half.read_bytes() == original.read_bytes()
    assert server.requests == []
    assert "mended" not in cli(*command, "--mirror", server.url, "--json").json
