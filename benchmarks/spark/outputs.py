"""Writes what SparK adds to a run folder: a log in its format, and the report's appendix."""

import json
import shlex
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from trainmark.benchmarks.spark.model import Mask, hidden_targets
from trainmark.data.images.transform import DEVIATION, MEAN
from trainmark.files import replacing, write_json
from trainmark.masking import masked

# From the one run that SparK's author published: 800 epochs at batch 4,096 on ImageNet.
_PUBLISHED_LOSSES = (0.954, 0.801, 0.685, 0.615)
_PICTURE = "reconstructions.png"
_SHOWN = 6


class PretrainLog:
    """Writes `pretrain_log.txt`: a header, a blank line, an empty record, then one an epoch."""

    def __init__(self, folder: Path, epochs: int) -> None:
        self._path, self._epochs = folder / "pretrain_log.txt", epochs
        self._started = time.monotonic()
        self._first_epoch: float | None = None
        lines = self._path.read_text().splitlines()[3:] if self._path.exists() else []
        earlier = (record for record in map(json.loads, lines) if record["rema"] != "-")
        self._records = {int(record["cur_ep"].partition("/")[0]): record for record in earlier}

    def start_at(self, epoch: float) -> None:
        """Note where training starts, and forget any later epochs of an earlier attempt."""
        if self._first_epoch is None:
            self._first_epoch, self._started = epoch, time.monotonic()
            self._records = {
                number: record for number, record in self._records.items() if number <= epoch
            }

    def add(self, epoch: int, loss: float) -> None:
        epochs_timed = max(1e-9, epoch - (self._first_epoch or 0))
        per_epoch_s = (time.monotonic() - self._started) / epochs_timed
        left = timedelta(seconds=min(round(per_epoch_s * (self._epochs - epoch)), 10**11))
        self._records[epoch] = {
            "cur_ep": f"{epoch}/{self._epochs}",
            "last_L": loss,
            "rema": str(left),
            "fini": f"{datetime.now() + left:%m-%d %H:%M}",
        }
        self._write([])

    def close(self) -> None:
        """Repeat the last record with the time of the end, as SparK does."""
        closing = []
        if self._records:
            last = next(reversed(self._records.values()))
            closing.append({**last, "rema": "-", "fini": f"{datetime.now():%m-%d %H:%M}"})
        self._write(closing)

    @property
    def losses(self) -> dict[int, float]:
        return {epoch: record["last_L"] for epoch, record in self._records.items()}

    def _write(self, closing: list[dict[str, Any]]) -> None:
        header = {
            "name": self._path.parent.name,
            "cmd": shlex.join(map(masked, sys.argv[1:])),
            "git_commit_id": "",
            "git_commit_msg": "",
            "model": "resnet50",
        }
        empty = {"cur_ep": "", "last_L": 0.0, "rema": "", "fini": ""}
        records = map(json.dumps, [empty, *self._records.values(), *closing])
        with replacing(self._path) as partial:
            partial.write_text("\n".join([json.dumps(header), "", *records, ""]))


def draw_examples(images: torch.Tensor, predicted: torch.Tensor, mask: Mask) -> Image.Image:
    """Draw a row each of original, masked and reconstructed images.

    Predictions are standardised, so each gets its patch's true mean and contrast.
    """
    _, mean, deviation = hidden_targets(images, mask)
    visible = mask.scatter(mask.gather(images.float()))
    filled = mask.scatter(
        mask.gather(predicted, mask.hidden).float() * deviation + mean, which=mask.hidden
    )
    rows = torch.stack([images.float(), visible, visible + filled])[:, :_SHOWN].cpu()
    pixels = rows.permute(0, 3, 1, 4, 2) * torch.tensor(DEVIATION) + torch.tensor(MEAN)
    return Image.fromarray(
        pixels.flatten(2, 3).flatten(0, 1).clamp(0, 255).byte().contiguous().numpy()
    )


def write_appendix(
    folder: Path, picture: Image.Image | None, losses: dict[int, float] | None
) -> None:
    """Write the report's appendix. Give `losses` only for the published run's recipe and data."""
    contents: dict[str, Any] = {"format_version": 1, "pictures": {}, "tables": []}
    if picture:
        picture.save(folder / _PICTURE)
        contents["pictures"]["Original, masked and reconstructed"] = _PICTURE
    if losses is not None:
        rows = [
            [str(epoch), f"{losses[epoch]:.3f}" if epoch in losses else "", str(published)]
            for epoch, published in enumerate(_PUBLISHED_LOSSES, start=1)
        ]
        columns = ["Epoch", "This run", "SparK's author, on 32 A100s"]
        contents["tables"].append({"title": "First-epoch losses", "columns": columns, "rows": rows})
    write_json(folder / "appendix.json", contents)
