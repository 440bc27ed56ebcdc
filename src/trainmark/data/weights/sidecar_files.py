"""Finds the files that lie beside weights, such as a vocabulary. Imports no torch."""

from pathlib import Path
from typing import Any

from trainmark.data.weights.hub import download, is_hub_name
from trainmark.errors import InputError
from trainmark.files import read_json


def sidecar_file(source: str | Path, *names: str) -> Path | None:
    """Return the first of `names` that comes with the weights in `source`."""
    if is_hub_name(source):
        return next(filter(None, (download(str(source), name) for name in names)), None)
    path = Path(source)
    folders = (path, path / "checkpoints") if path.is_dir() else (path.parent,)
    files = (folder / name for folder in folders for name in names)
    return next((file for file in files if file.is_file()), None)


def sidecar_settings(source: str | Path, *names: str) -> dict[str, Any]:
    """Read the first of `names` that comes with the weights, as a JSON object."""
    path = sidecar_file(source, *names)
    values = read_json(path) if path else {}
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a JSON object. Restore the model's own file.")
    return values
