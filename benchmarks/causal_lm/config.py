"""Finds and reads a model's `config.json`: a file, in a folder, or on the Hugging Face hub."""

import errno
import os
import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from trainmark import InputError
from trainmark.files import read_json, with_home

_FILE = "config.json"
_LIMIT_BYTES = 4 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CANNOT_WRITE = (errno.EACCES, errno.EROFS, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EDQUOT)
_WITHOUT_THE_HUB = f"download its {_FILE} elsewhere, and name that file with --model"


class Source(NamedTuple):
    """A config, and where it came from."""

    #: A name on the hub, or an absolute path.
    name: str
    values: dict[str, Any]


def read_config(model: str) -> Source:
    """Read the config that `model` names. A path comes before a name on the hub."""
    path = with_home(model)
    if os.path.lexists(path):
        name = os.path.normpath(path.absolute())
        return Source(name, _read(_file_in(Path(name))))
    if model.endswith(".json") or not _HUB_NAME.fullmatch(model):
        raise InputError(
            f"--model {model} does not exist, and is no name on the Hugging Face hub. Give a "
            f"{_FILE}, its folder, or a name such as Qwen/Qwen3-8B. In a container, check that "
            "the path is mounted."
        )
    return Source(model, _from_the_hub(model))


def _file_in(path: Path) -> Path:
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    if not os.path.lexists(path / _FILE):
        raise InputError(
            f"--model {path} has no {_FILE}. Name the folder that has it, or the file."
        )
    return path / _FILE


def _read(path: Path) -> dict[str, Any]:
    values = read_json(path, _LIMIT_BYTES)
    if not (isinstance(values, dict) and isinstance(values.get("model_type"), str)):
        raise InputError(
            f"{path} has no model_type, so it is not the config of a transformers model. Name "
            f"the {_FILE} that lies beside the model's weights."
        )
    return values


def _from_the_hub(name: str) -> dict[str, Any]:
    """Fetch the config alone. Without a network, the hub's cache serves one that it has seen."""
    from huggingface_hub import errors

    try:
        return _download(name)
    except InputError:
        raise
    except errors.GatedRepoError:
        cause = "it is gated. Accept its licence on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model, or it is private. Check the name, or set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            cause = _refusal(error.__cause__)
        else:
            cause = "the hub cannot be reached, and its cache does not have it. Check the network"
    except errors.EntryNotFoundError:
        cause = f"it has no {_FILE}. Name a transformers model"
    except errors.HfHubHTTPError as error:
        cause = _refusal(error)
    except Exception as error:  # the hub's HTTP library has errors of its own
        cause = f"the request failed ({error}). Check the name and the network"
    raise InputError(
        f"--model {name} is no path here, and cannot be had from the Hugging Face hub: {cause}, "
        f"or {_WITHOUT_THE_HUB}."
    )


def _download(name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download

    try:
        return _read(Path(hf_hub_download(name, _FILE)))
    except OSError as error:
        if error.errno not in _CANNOT_WRITE:
            raise
    # A container may have no home for the hub's cache.
    with tempfile.TemporaryDirectory() as folder:
        return _read(Path(hf_hub_download(name, _FILE, cache_dir=folder)))


def _refusal(error: Any) -> str:
    return f"the hub answered with status {error.response.status_code}. Check the name and HF_TOKEN"
