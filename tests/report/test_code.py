"""A package publishes the project's own files and no others."""

import json
import runpy
import shutil
import sys
import tarfile

import pytest

from support import ROOT, execute
from trainmark import source

SECRET = "hf_0123456789secret"
STRAYS = [
    "benchmarks/bert/config_OURS.sh",
    "benchmarks/bert/secrets.py",
    "benchmarks/.env",
    "benchmarks/resnet50/notes.md",
    "benchmarks/resnet50/configs/OURS.toml",
    "slurm/slurm-123.out",
    "slurm/run.sub.bak",
    "containers/trainmark.sqsh",
    "platforms/OURS.toml",
    "src/trainmark/secrets.py",
    "src/trainmark/report/templates/a.html",
]
EDITED = [
    "benchmarks/bert/config_DGXH100.sh",
    "slurm/run.sub",
    "benchmarks/resnet50/README.md",
    "benchmarks/resnet50/configs/CPU.toml",
    "platforms/CPU.toml",
]
PACKAGED = "out/Acme/benchmarks/resnet/implementations"


@pytest.fixture
def checkout(tmp_path):
    """A copy without .git."""
    root = tmp_path / "checkout"
    for name in ("src/trainmark", *source.BUNDLED):
        litter = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, root / name, symlinks=True, ignore=litter)
    return root


@pytest.fixture
def package(cli, runs, checkout, monkeypatch):
    """Packages in this process, with the copy as the installation."""
    monkeypatch.setattr(source, "PACKAGE", checkout / "src/trainmark")
    monkeypatch.setattr(source, "FILE_LIST", checkout / "src/trainmark/shipped_files.txt")
    monkeypatch.setattr(source, "_bundles_root", lambda: checkout)
    return lambda *more: cli("package", runs, "--out=out", "--org=Acme", "--division=open", *more)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def soil(checkout):
    """Return the names of all that a package must leave out."""
    private = checkout.parent / "private"
    for folder in (private, checkout / "benchmarks/resnet50/results"):
        folder.mkdir()
        (folder / "Dockerfile").write_text(SECRET)
    for name in (*STRAYS, *EDITED):
        append(checkout / name, f"# {SECRET}\n")
    shutil.copytree(checkout / "benchmarks/resnet50", checkout / "benchmarks/ours")
    (checkout / "benchmarks/bert/private").symlink_to(private)
    (checkout / "containers/Dockerfile").unlink()
    (checkout / "containers/Dockerfile").symlink_to(private / "Dockerfile")
    shutil.rmtree(checkout / "benchmarks/bert/quick")
    (checkout / "benchmarks/bert/quick").symlink_to(private)
    (private / "vocab.txt").write_text(SECRET)
    links = ["benchmarks/bert/private", "containers/Dockerfile", "benchmarks/bert/quick/vocab.txt"]
    return {*STRAYS, *EDITED, *links, "benchmarks/resnet50/results", "benchmarks/ours"}


def published(archive):
    with tarfile.open(archive) as opened:
        assert all(member.isdir() or member.isfile() for member in opened)
        return {m.name: opened.extractfile(m).read() for m in opened if m.isfile()}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_list_of_files_has_not_drifted():
    script = runpy.run_path(ROOT / "scripts/write_file_list.py")
    advice = "Run `git add` and `make file-list`."
    assert script["LIST"].read_text() == script["file_list"](), advice
    for name, checksum in source.shipped_files().items():
        assert checksum in ("", source.checksum_of(source.path_of(name))), advice


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_renewing_the_list_takes_in_only_what_git_was_given(tmp_path):
    for name in ("scripts", "slurm"):
        (tmp_path / name).mkdir()
    script = runpy.run_path(shutil.copy(ROOT / "scripts/write_file_list.py", tmp_path / "scripts"))
    (tmp_path / "slurm/run.sub").write_text("srun")
    unedited = source.checksum_of(tmp_path / "slurm/run.sub")
    script["git"]("init", "--quiet")
    script["git"]("add", "slurm")
    for name in ("run.sub", "secrets.py"):
        append(tmp_path / "slurm" / name, SECRET)
    listed = [line for line in script["file_list"]().splitlines() if line.startswith("slurm")]
    assert listed == [f"slurm/run.sub\t{unedited}"]


def test_only_the_projects_unchanged_files_are_published(package, checkout, tmp_path):
    clean = {
        str(path.relative_to(checkout)) for path in checkout.rglob("*") if path.is_file()
    } - set(EDITED)
    digest = source.source_digest.__wrapped__()
    left_out = soil(checkout)
    assert source.source_digest.__wrapped__() == digest
    ran = package()
    assert ran.code == 0, ran.err
    assert "MLPerf Training 3.1 is over" in ran.out
    named = {line.split()[2] for line in ran.out.splitlines() if line.startswith("left out")}
    assert named == {str(checkout / name) for name in left_out}
    files = published(tmp_path / "out/Acme.tar.gz")
    assert [name for name, contents in files.items() if SECRET.encode() in contents] == []
    code = {name.partition("/trainmark/trainmark/")[2] for name in files} - {""}
    assert code == {name.removeprefix("src/trainmark/") for name in clean - left_out}


def link_in_place_of(path):
    path.symlink_to(path.rename(path.parents[3] / "elsewhere"))


def import_a_stray(path):
    path.with_name("my_kernel.py").write_text("")
    append(path, "from . import my_kernel\n")


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("train.py", link_in_place_of, "follows no link"),
        ("train.py", import_a_stray, "add the line benchmarks/resnet50/my_kernel.py"),
        ("benchmark.toml", lambda path: append(path, f"# {SECRET}"), "has been changed"),
    ],
)
def test_code_that_would_not_run_is_refused(package, checkout, tmp_path, name, spoil, words):
    source.source_digest()  # caches the digest that the runs recorded, for the command to use
    spoil(checkout / "benchmarks/resnet50" / name)
    package().refused(words)
    assert not (tmp_path / "out").exists()


def test_an_edited_catalogue_is_not_left_out_since_runs_on_a_gpu_read_it(package, checkout):
    append(checkout / "platforms/gpus/catalogue.toml", '[[gpus]]\nnames = ["X1"]\nsource = "us"\n')
    package().refused("catalogue.toml, which has been changed")


def test_the_digest_covers_an_unlisted_module_that_is_imported(package, checkout):
    import_a_stray(checkout / "benchmarks/resnet50/train.py")
    before = source.source_digest.__wrapped__()
    (checkout / "benchmarks/resnet50/my_kernel.py").write_text("FAST = True")
    changed = source.source_digest.__wrapped__()
    append(source.FILE_LIST, "benchmarks/resnet50/my_kernel.py\r\n")
    assert before != changed == source.source_digest.__wrapped__()


@pytest.mark.parametrize("locator", ["ours", "/home/bob/resnet50"])
def test_runs_of_an_unlisted_benchmark_are_refused(package, runs, locator):
    for config in runs.glob("*/config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"locator": locator}))
    package().refused(f"the benchmark {locator} is not part of trainmark")


@pytest.mark.system
def test_a_wheel_of_a_soiled_checkout_packages_code_that_runs(checkout, runs, tmp_path):
    soil(checkout)
    for name in ("pyproject.toml", "README.md", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, checkout)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", checkout]
    assert execute(pip, cwd=tmp_path).code == 0
    command = [sys.executable, "-m", "trainmark", "package", runs, "--out=out", "--org=Acme"]
    command += ["--division=open", "--json"]
    made = execute(command, cwd=tmp_path, PYTHONPATH=tmp_path / "site", PATH="")
    left_out = {entry["path"] for entry in made.json["left_out"]}
    assert str(tmp_path / "site/trainmark/benchmarks/bert/config_OURS.sh") in left_out
    files = published(tmp_path / "out/Acme.tar.gz")
    assert [name for name, contents in files.items() if SECRET.encode() in contents] == []

    recipe = tmp_path / PACKAGED / "CPU"
    (recipe / ".venv").symlink_to(sys.prefix)
    stored = json.loads((runs / "run_0/result.json").read_text())
    data = json.loads((recipe / "config.json").read_text())["options"]["data"]
    again = execute([recipe / "run_and_time.sh"], DATADIR=data, CLEAR_CACHES=0)
    assert again.code == 0, again.err
    repeated = json.loads((recipe / "results/run_0/result.json").read_text())
    assert repeated["versions"]["source_digest"] == stored["versions"]["source_digest"]
