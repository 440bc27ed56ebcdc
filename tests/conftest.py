import functools
import os
import shutil
import signal
import sys
import sysconfig

import pytest
from hypothesis import settings

from support import ROOT, TOY, Ran, execute
from trainmark.cli.main import invoke
from trainmark.plan.detection import visible_gpus

# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if visible_gpus() else "1")

# Under nohup or in the background, these would stay ignored in the runs that tests send them to.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    def minutes(item):
        marker = item.get_closest_marker("minutes")
        return marker.args[0] if marker else 0

    items.sort(key=minutes, reverse=True)


@pytest.fixture(scope="session", autouse=True)
def _quick_text_data_made_once():
    """Making it takes seconds in each run. Runs in processes of their own still make it anew."""
    from trainmark.benchmarks.bert import train as bert
    from trainmark.benchmarks.squad import data as squad

    make_corpus, corpora = bert.packaged_corpus, {}

    def packaged_corpus(recipe, vocabulary, with_train):
        key = recipe.max_length, recipe.max_predictions, recipe.duplicates, vocabulary, with_train
        if key not in corpora:
            corpora[key] = make_corpus(recipe, vocabulary, with_train)
        return corpora[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bert, "packaged_corpus", packaged_corpus)
        patch.setattr(squad, "generated_questions", functools.cache(squad.generated_questions))
        yield


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder, on the CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))

    def call(*arguments):
        capfd.readouterr()
        code = invoke(lambda: [str(argument) for argument in arguments])
        return Ran(code, *capfd.readouterr())

    return call


@pytest.fixture
def toy(cli):
    return lambda *arguments: cli("run", TOY, "--json", *arguments)


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    """An environment with trainmark from a wheel. It borrows only the dependencies."""
    scratch = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, scratch / "source", symlinks=True, ignore=litter)
    pip = [sys.executable, "-m", "pip"]
    built = execute([*pip, "wheel", "--no-deps", "-w", scratch, scratch / "source"])
    assert built.code == 0, built.err
    shutil.rmtree(scratch / "source")
    assert execute([sys.executable, "-m", "venv", "--without-pip", scratch / "env"]).code == 0
    target = ["--python", scratch / "env/bin/python"]
    assert execute([*pip, *target, "install", "--no-deps", *scratch.glob("*.whl")]).code == 0
    site = next(scratch.glob("env/lib/*/site-packages"))
    assert [path.name for path in site.iterdir() if "dist-info" not in path.name] == ["trainmark"]
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return scratch / "env"
