"""Downloads files of models on huggingface.co. Imports no torch."""

import re
from pathlib import Path

from trainmark.errors import InputError

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".pkl", ".ckpt", ".tar", ".txt")


def is_hub_name(source: str | Path) -> bool:
    text = str(source)
    looks_like_one = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) is not None
    return looks_like_one and not text.endswith(_FILE_SUFFIXES) and not Path(text).exists()


def download(repository: str, name: str) -> Path | None:
    """Return a file of a hub model, or None if neither the hub nor its local cache has it."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except errors.EntryNotFoundError:
        return None
    except Exception as error:
        raise InputError(
            f"{repository} is not a path here, and the hub did not deliver its {name}: "
            f"{str(error).strip().splitlines()[0]} Check the name, or download the model "
            "elsewhere and name its folder."
        ) from None
