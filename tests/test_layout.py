import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, execute


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("plan/plan.py", "from trainmark.train import loop"),
        ("train/loop.py", "from trainmark.benchmarks.bert import recipe"),
        ("benchmarks/llama31_8b/train.py", "from trainmark.train.sharding import Sharding"),
        ("report/score.py", "import torch"),
        ("cli/aime/command.py", "from trainmark.cli import main"),
        ("benchmarks/spark/train.py", "from trainmark.benchmarks.resnet50 import train"),
    ],
)
def test_an_import_that_points_the_wrong_way_fails_the_lint(tmp_path, module, line):
    data = shutil.ignore_patterns("__pycache__", "quick")
    shutil.copytree(ROOT / "src/trainmark", tmp_path / "trainmark", ignore=data)
    assert (tmp_path / "trainmark" / module).exists()
    with (tmp_path / "trainmark" / module).open("a") as file:
        print(line, file=file)
    linter = Path(sys.executable).with_name("lint-imports")
    ran = execute([linter, "--no-cache", "--config", ROOT / ".importlinter"], cwd=tmp_path)
    assert ran.code == 1, ran.out
    assert "BROKEN" in ran.out, ran.out
