"""How the checkpoints that `--resume` uses are named."""

import re
from pathlib import Path

_NAME = re.compile(r"step_([0-9]{9,})\.pt")
SHARDS_SUFFIX = ".shards"
#: The file in a folder of shards that lists the chunks of each tensor.
CHUNK_INDEX = "chunks.json"


def checkpoint_name(step: int) -> str:
    return f"step_{step:09d}.pt"


def shards_folder(checkpoint: Path) -> Path:
    """Return the folder in which the tensors of a sharded model's checkpoint lie."""
    return checkpoint.with_suffix(SHARDS_SUFFIX)


def step_of(checkpoint: Path) -> int | None:
    """None for any other name, such as `epoch_3.pt` or a user's `step_best.pt`."""
    match = _NAME.fullmatch(checkpoint.name)
    return int(match[1]) if match else None


def saved_checkpoints(folder: Path) -> list[Path]:
    """From the oldest to the newest."""
    steps = {path: step for path in folder.glob("*") if (step := step_of(path)) is not None}
    return sorted(steps, key=steps.__getitem__)
