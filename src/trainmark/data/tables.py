"""Reads Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainmark.errors import InputError
from trainmark.files import refuse_lfs_pointer

TABLE_SUFFIXES = (".parquet", ".arrow")
_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20


def table_batches(path: Path) -> Iterator[Any]:
    """Yield a table's rows a few at a time, as pyarrow's record batches."""
    refuse_lfs_pointer(path)
    import pyarrow
    import pyarrow.parquet

    try:
        if path.suffix.lower() == ".arrow":
            with path.open("rb") as file:
                yield from pyarrow.ipc.open_stream(file)
        else:
            # Or it would hold all that it has read of the file.
            options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES}
            with pyarrow.parquet.ParquetFile(path, **options) as table:
                yield from table.iter_batches(_BATCH_ROWS)
    except (OSError, pyarrow.ArrowException) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Copy or download it again.") from None
