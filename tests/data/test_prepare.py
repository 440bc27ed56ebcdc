"""What `data prepare` does for every benchmark, shown on a user's own and on the built-in ones."""

import json
import os
import shutil
from pathlib import Path

import pytest

from support import TOY
from trainmark.folder_lock import FolderLock

FUNCTION = """
import os

def prepare_data(plan, out):
    (out / "parts").mkdir(exist_ok=True)
    for word in plan.data.read_text().split():
        if word == os.environ.get("STOP_AT"):
            raise OSError("stopped")
        if not (out / "parts" / word).exists():
            print("writing", word)
            (out / "parts" / word).write_text(word)
    (out / "index.txt").write_text(plan.data.read_text())
    return {"index": str(out / "index.txt")}
"""


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    named = {str(path.relative_to(folder)): path for path in files}
    return {name: path.read_bytes() for name, path in named.items() if name[0] != "."}


@pytest.fixture
def prepare(cli, tmp_path):
    folder = shutil.copytree(TOY, tmp_path / "mine")
    (folder / "words.py").write_text(FUNCTION)
    manifest = folder / "benchmark.toml"
    manifest.write_text(f'prepare_data = "words:prepare_data"\n{manifest.read_text()}')
    Path("raw").write_text("ant bee")
    return lambda *more: cli("data", "prepare", folder, "--data=raw", "--out=set", "--json", *more)


def edit_unnoticed(path, text):
    before = Path(path).stat()
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_finished_work_is_verified_and_only_what_is_wrong_is_replaced(prepare, tmp_path):
    assert prepare().json["index"] == str(tmp_path / "set/index.txt")
    whole, again = contents("set"), prepare()
    assert again.code == 0
    assert "writing" not in again.err
    intact = Path("set/index.txt").stat().st_ino
    Path("set/parts/ant").unlink()
    edit_unnoticed("set/parts/bee", "BEE")
    assert prepare().json["mended"] == ["parts/ant", "parts/bee"]
    assert contents("set") == whole
    assert Path("set/index.txt").stat().st_ino == intact


def test_an_edit_to_a_prepared_file_is_never_lost(prepare):
    assert prepare().code == 0
    Path("set/index.txt").write_text("first edit")
    assert "set/.trainmark-replaced/0" in prepare().err
    Path("set/index.txt").write_text("second edit")
    Path("set/parts/bee").write_text("has no successor")
    Path("raw").write_text("cow")
    assert prepare().code == 0
    assert contents("set") == {"index.txt": b"cow", "parts/cow": b"cow"}
    assert contents("set/.trainmark-replaced") == {
        "0/index.txt": b"first edit",
        "1/index.txt": b"second edit",
        "1/parts/bee": b"has no successor",
    }


def test_verifying_writes_nothing_so_other_jobs_can_do_it_at_once(prepare):
    assert prepare().code == 0
    with FolderLock(Path("set")):
        assert prepare().code == 0
        Path("set/index.txt").unlink()
        prepare().refused("is still writing")


def test_input_edited_at_the_same_size_is_prepared_again(prepare):
    assert prepare().code == 0
    Path("set/parts/mine").write_text("kept")
    edit_unnoticed("raw", "ant cow")
    assert prepare().code == 0
    assert contents("set").keys() == {"index.txt", "parts/ant", "parts/cow", "parts/mine"}


def test_another_data_set_does_not_take_the_place_of_the_first(prepare):
    assert prepare().code == 0
    shutil.copy("raw", "other")
    Path("other").write_text("cow")
    prepare("--data=other").refused("other inputs")
    prepare("--seed=1").refused("other seed")
    assert Path("set/index.txt").read_text() == "ant bee"


@pytest.mark.parametrize("name", ["index.txt", "parts", "parts/bee"])
def test_a_benchmarks_function_cannot_replace_a_users_file(prepare, name):
    Path("set", name).parent.mkdir(parents=True, exist_ok=True)
    Path("set", name).write_text("mine")
    prepare().refused(f"set/{name}", "did not write")
    assert contents("set") == {name: b"mine"}
    assert len(list(Path("set").iterdir())) == 1


def test_a_users_file_with_the_same_bytes_stays_the_users(prepare):
    Path("set").mkdir()
    shutil.copy("raw", "set/index.txt")
    assert prepare().code == 0
    Path("raw").write_text("cow")
    prepare().refused("set/index.txt", "did not write")


def test_interrupted_work_goes_on_unless_its_input_has_changed(prepare, monkeypatch):
    monkeypatch.setenv("STOP_AT", "bee")
    assert prepare().code == 1
    assert contents("set") == {}
    Path("raw").write_text("cow bee")
    assert prepare().code == 1
    monkeypatch.delenv("STOP_AT")
    ran = prepare()
    assert "writing bee" in ran.err
    assert "writing cow" not in ran.err
    assert contents("set").keys() == {"index.txt", "parts/cow", "parts/bee"}


def test_a_folder_that_is_half_replaced_is_not_trained_on(prepare, toy, monkeypatch):
    assert prepare().code == 0
    Path("raw").write_text("cow doe")
    with monkeypatch.context() as failing:
        failing.setattr(
            "trainmark.data.preparation.delivery.Delivery._move", lambda *_: os.read(-1, 1)
        )
        assert prepare().code == 1
    toy("--data=set").refused("data prepare", "has not finished")
    assert prepare().code == 0
    assert contents("set").keys() == {"index.txt", "parts/cow", "parts/doe"}


def test_a_ledger_cannot_name_a_file_outside_its_folder(prepare):
    assert prepare().code == 0
    path = Path("set/.trainmark-prepared-mine.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"files": {"../raw": [7, 0]}}))
    prepare().refused("outside its folder")


@pytest.mark.parametrize(
    ("benchmark", "name"),
    [
        ("bert", "vocab.txt"),
        ("bert", "tokenizer_config.json"),
        ("bert", "prepared.json"),
        ("llama31_8b", "train_text_document.bin"),
        ("resnet50", "train.idx"),
        ("maskrcnn", "val2017/1.jpg"),
        ("squad", "dev-generated.json"),
    ],
)
def test_a_built_in_benchmark_refuses_before_it_begins(cli, benchmark, name):
    Path("set", name).parent.mkdir(parents=True)
    Path("set", name).write_text("mine")
    ran = cli("data", "prepare", benchmark, "--quick", "--out=set")
    ran.refused(name.partition("/")[0], "did not write")
    assert contents("set") == {name: b"mine"}
    assert "Recording" not in ran.err


@pytest.mark.parametrize(
    ("action", "options"),
    [
        ("fetch", "--out --data --mirror --weights --dry-run --workers --json"),
        ("stage", "--data --out --json"),
        ("check", "--data --quick --model --weights --workers --set --json"),
        (
            "prepare",
            "--data --out --quick --model --weights --tokenizer --seed --workers --set --json",
        ),
    ],
)
def test_each_action_has_its_own_help(cli, capfd, action, options):
    with pytest.raises(SystemExit):
        cli("data", action, "--help")
    page = capfd.readouterr().out
    listed = [line.split()[0] for line in page.splitlines() if line.startswith("  --")]
    assert listed == options.split()
    assert "loader" not in page
