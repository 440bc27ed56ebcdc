"""`data fetch`: verifies the pretrained model, whose files have no published checksum."""

from pathlib import Path
from typing import Any

from trainmark.data.text.vocabulary import read_vocabulary
from trainmark.plan.plan import Plan


def arrange_data(plan: Plan, files: dict[str, Path], scratch: Path, out: Path) -> dict[str, Any]:
    from trainmark.benchmarks.bert.weights import check_fits, read_pretrained

    weights = files["model.safetensors"].parent
    check_fits(read_pretrained(weights).architecture, read_vocabulary(files["vocab.txt"]))
    return {"weights": str(weights)}
