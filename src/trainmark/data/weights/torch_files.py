"""Reads what `torch.save` wrote, without executing any of it."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from trainmark.errors import InputError

#: What training scripts save beside their weights. None of these is imported or called.
_IGNORED_TYPES = (
    "argparse.Namespace",
    "builtins.dict",
    "builtins.int",
    "builtins.list",
    "collections.defaultdict",
    "datetime.datetime",
    "datetime.timedelta",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "types.SimpleNamespace",
    "typing.Any",
)
#: Those that are filled item by item, which torch allows only for its own few types.
_TABLES_OF_OPTIONS = (
    "easydict.EasyDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "yacs.config.CfgNode",
)


class _Ignored:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def load_torch_file(path: Path, device: str = "cpu", mmap: bool = False) -> Any:
    """Load a torch file safely. On the device `meta`, tensors have shapes but no values."""
    stand_ins: list[Any] = [(_Ignored, name) for name in _IGNORED_TYPES]
    stand_ins += [(OrderedDict, name) for name in _TABLES_OF_OPTIONS]
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location=device, weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors, or is not a torch file; loading it could execute "
            "code. Save its state dict alone, or as safetensors."
        ) from None
    except (
        OSError,
        RuntimeError,
        EOFError,
        LookupError,
        TypeError,
        ValueError,
        zipfile.BadZipFile,
    ) as error:
        reason = (str(error).splitlines() or ["it is empty"])[0]
        raise InputError(f"Cannot read {path}: {reason}. Copy or download it again.") from None


def is_intact(path: Path) -> bool:
    """Test the archive's checksums, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile):
        return False
