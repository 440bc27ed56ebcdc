import os

import pytest

from support import TOY
from trainmark.data.preparation import staging


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def stage(cli, tmp_path):
    (tmp_path / "set/a b").mkdir(parents=True)
    for name, size in (("empty", 0), ("a b/small", 10), ("a b/large", 3_000_000)):
        (tmp_path / "set" / name).write_bytes(os.urandom(size))
    return lambda out="local": cli("data", "stage", TOY, "--data=set", "--out", out, "--json")


def test_a_second_copy_takes_only_what_has_changed(stage, tmp_path):
    assert stage().json["copied_files"] == 3
    (tmp_path / "set/a b/small").write_text("changed it")
    (tmp_path / "local/a b/large").write_text("cut")
    assert stage().json["copied_files"] == 2
    assert contents(tmp_path / "local") == contents(tmp_path / "set")


def test_links_become_files_and_loops_end(stage, tmp_path):
    (tmp_path / "set/again").symlink_to("a b")
    (tmp_path / "set/a b/up").symlink_to("..")
    assert stage().json["files"] == 5
    assert not (tmp_path / "local/again").is_symlink()


def test_a_copy_that_the_disk_spoils_is_never_used(stage, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr(os, "sync", lambda: (tmp_path / "local/a b/small").write_bytes(bytes(10)))
        ran = stage()
    assert ran.code == 1
    assert "small differs" in ran.err
    cli("run", TOY, "--data=local").refused("data stage", "has not finished")
    assert stage().code == 0
    assert contents(tmp_path / "local") == contents(tmp_path / "set")


def test_other_files_are_never_overwritten_or_mixed_in(stage, tmp_path, monkeypatch):
    stage("set/inner").refused("inside the data set")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/empty").write_text("mine")
    stage("taken").refused("holds other files")
    assert stage().code == 0
    (tmp_path / "set/empty").unlink()
    stage().refused("holds empty")
    monkeypatch.setattr(staging, "free_bytes", lambda path: 1000)
    stage("small").refused("needs 3.0 MB", "1.0 kB free")


def test_a_pipe_and_links_into_the_copy_are_left_out(stage, tmp_path):
    os.mkfifo(tmp_path / "set/pipe")
    (tmp_path / "set/copy").symlink_to("../local")
    assert stage().json["files"] == 3
    (tmp_path / "set/copied").symlink_to("../local/empty")
    again = stage().json
    assert again["files"] == 3
    assert again["left_out"] == ["copied", "copy", "pipe"]


def test_damaged_files_that_fetch_set_aside_do_not_fill_the_nodes_disk(stage, tmp_path):
    (tmp_path / "set/.trainmark-replaced/0").mkdir(parents=True)
    (tmp_path / "set/.trainmark-replaced/0/large").touch()
    assert stage().json["files"] == 3


def test_a_snapshot_of_the_copy_keeps_its_bytes(stage, tmp_path):
    assert stage().code == 0
    (tmp_path / "snapshot").hardlink_to(tmp_path / "local/empty")
    (tmp_path / "set/empty").write_text("filled")
    assert stage().json["copied_files"] == 1
    assert [(tmp_path / name).read_text() for name in ("snapshot", "local/empty")] == ["", "filled"]


def test_what_the_user_adds_to_the_copy_is_not_replaced(stage, tmp_path):
    assert stage().code == 0
    (tmp_path / "local/notes").write_text("mine")
    (tmp_path / "set/notes").write_text("theirs")
    stage().refused("local/notes", "did not write")
    (tmp_path / "local/notes").unlink()
    (tmp_path / "local/a b").rename(tmp_path / "moved")
    (tmp_path / "local/a b").symlink_to("../moved")
    (tmp_path / "moved/small").write_text("mine")
    stage().refused("local/a b", "did not write")
    assert (tmp_path / "moved/small").read_text() == "mine"


def test_a_copy_that_a_release_made_is_brought_up_to_date(stage, tmp_path):
    assert stage().code == 0
    (tmp_path / "local/.trainmark-staged.json").unlink()
    (tmp_path / "set/empty").write_text("filled")
    assert stage().json["copied_files"] == 1
