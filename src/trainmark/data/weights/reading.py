"""Finds, reads and writes files of weights. Nothing here can execute code from a file."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from trainmark.data.weights.hub import download, is_hub_name
from trainmark.data.weights.torch_files import load_torch_file
from trainmark.errors import InputError, abridge
from trainmark.files import read_json, refuse_lfs_pointer, replacing
from trainmark.records.run_folder import SHARDS_SUFFIX

WEIGHTS_FILE = "model.safetensors"
FORMAT_VERSION = 1
Tensors = dict[str, torch.Tensor]
_WHOLE_FILES = (WEIGHTS_FILE, "pytorch_model.bin")
_INDEX_SUFFIX = ".index.json"
_FILE_NAMES = (*_WHOLE_FILES, *(name + _INDEX_SUFFIX for name in _WHOLE_FILES))
_NEMO_FOLDERS = ("context", "model_weights")
_WRAPPER_KEYS = ("model", "state_dict", "module", "model_state_dict", "model_state", "net")
#: What DDP, `torch.compile`, FSDP and activation checkpointing add to names.
_WRAPPERS = re.compile(
    r"^((module|_orig_mod)\.)+|(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module)\."
)
#: The attributes under which Lightning modules and their like keep the network.
_HOLDERS = ("model.", "net.", "network.", "module.")


def locate_weights(source: str | Path) -> Path:
    """Return the file behind a path, a folder, a run folder or a hub name. It may be an index."""
    path = _find(source)
    refuse_lfs_pointer(path)
    return path


def _find(source: str | Path) -> Path:
    path = Path(source)
    if path.is_file():
        return path
    if path.suffix == SHARDS_SUFFIX and path.with_suffix(".pt").is_file():
        return path.with_suffix(".pt")
    if path.is_dir():
        for folder in (path, path / "checkpoints"):
            candidates = [folder / name for name in _FILE_NAMES]
            for candidate in (*candidates, *sorted(folder.glob("step_*.pt"), reverse=True)):
                if candidate.is_file():
                    return candidate
        if any((path / name).is_dir() for name in _NEMO_FOLDERS):
            raise InputError(
                f"{path} looks like a checkpoint of NeMo, which cannot be read. Name weights in "
                "transformers' form, or get them with `trainmark data fetch`."
            )
        raise InputError(
            f"{path} holds no {' or '.join(_WHOLE_FILES)}, and no {_FILE_NAMES[2]} for weights "
            "in parts. Name the weights' file."
        )
    if not is_hub_name(source):
        raise InputError(f"--weights {source} does not exist. Check the path.")
    for name in _FILE_NAMES:
        if downloaded := download(str(source), name):
            for part in _parts(downloaded) if name.endswith(_INDEX_SUFFIX) else ():
                download(str(source), part)
            return downloaded
    raise InputError(
        f"{source} is not a path here, and the hub gave no {' or '.join(_WHOLE_FILES)} for it. "
        "Check the name and the network, or download the model elsewhere and name its folder."
    )


def _parts(index: Path) -> list[str]:
    try:
        names = sorted(set(read_json(index)["weight_map"].values()))
        if names and all(Path(name).name == name for name in names):
            return names
    except (LookupError, TypeError, AttributeError):
        pass
    raise InputError(f"{index} has no weight_map of files beside it. Download it again.")


def weight_files(path: Path) -> list[Path]:
    """Return the parts that an index lists, or else the file itself."""
    if not path.name.endswith(_INDEX_SUFFIX):
        return [path]
    parts = [path.with_name(name) for name in _parts(path)]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise InputError(f"{path.parent} lacks {abridge(missing)}. Download the rest.")
    for part in parts:
        refuse_lfs_pointer(part)
    return parts


def read_weights(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors under the model's own names, and any metadata."""
    tensors: Tensors = {}
    metadata: dict[str, str] = {}
    is_trainmarks = False
    for file in weight_files(path):
        contents, metadata, is_trainmarks = _read_file(file)
        tensors.update(_table_of_tensors(contents, file))
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    # In trainmark's own files, such a prefix is the model's.
    while not is_trainmarks and (holder := _common_holder(tensors)):
        tensors = {name.removeprefix(holder): tensor for name, tensor in tensors.items()}
    return tensors, metadata


def _common_holder(tensors: Tensors) -> str:
    shared = (prefix for prefix in _HOLDERS if all(name.startswith(prefix) for name in tensors))
    return next(shared, "") if tensors else ""


def _read_file(path: Path) -> tuple[Any, dict[str, str], bool]:
    """Return a file's contents, its metadata, and whether trainmark wrote it."""
    if path.suffix != ".safetensors":
        contents = load_torch_file(path)
        is_trainmarks = isinstance(contents, dict) and "format_version" in contents
        if is_trainmarks and contents.get("weight_shards"):
            from trainmark.data.weights.checkpoint_shards import read_whole_weights

            contents["model"] = read_whole_weights(path, contents)
        return contents, contents.get("metadata", {}) if is_trainmarks else {}, is_trainmarks
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        return safetensors.torch.load_file(path), metadata, "format_version" in metadata
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy or download it again.") from None


def _table_of_tensors(contents: Any, path: Path) -> Tensors:
    for key in _WRAPPER_KEYS:
        if isinstance(contents, dict) and isinstance(contents.get(key), dict):
            contents = contents[key]
    if isinstance(contents, dict) and not _is_table(contents):
        tables = {key: value for key, value in contents.items() if _is_table(value) and value}
        if len(tables) > 1:
            raise InputError(
                f"{path} holds several tables of tensors: {abridge(tables)}. Save the one that "
                "is meant alone."
            )
        contents = next(iter(tables.values()), None)
    if not _is_table(contents):
        raise InputError(f"{path} is not a table of tensors. Save the model's state dict.")
    return {str(name): tensor for name, tensor in contents.items()}


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) and all(map(torch.is_tensor, value.values()))


def load_exactly(
    model: nn.Module,
    tensors: Tensors,
    source: object,
    may_be_absent: Callable[[str], bool] = lambda name: False,
) -> None:
    """Refuse, listing them, any tensors that are missing, unexpected or of another shape."""
    wanted = model.state_dict()
    problems = {
        "missing": [
            name
            for name in wanted
            if name not in tensors
            and not (may_be_absent(name) or name.endswith("num_batches_tracked"))
        ],
        "unexpected": [name for name in tensors if name not in wanted],
        "wrong shape": [
            f"{name} {tuple(tensor.shape)} for {tuple(wanted[name].shape)}"
            for name, tensor in tensors.items()
            if name in wanted and tensor.shape != wanted[name].shape
        ],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {abridge(names)}" for kind, names in problems.items() if names)
        raise InputError(
            f"{source} does not fit the model. Tensors {listed}. "
            "Name weights of this model, or set --model or --quick to match them."
        )
    model.load_state_dict(tensors, strict=False)


def write_weights(
    tensors: Mapping[str, torch.Tensor], path: Path, metadata: Mapping[str, str] | None = None
) -> None:
    # Copies, because safetensors refuses tied and channels-last tensors.
    plain = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    header = {"format": "pt", "format_version": str(FORMAT_VERSION), **(metadata or {})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, header))


def were_written_by_trainmark(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "format_version" in (file.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False
