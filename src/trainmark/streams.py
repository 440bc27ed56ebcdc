"""Wraps standard error, so that it shows no password and its loss does not end the work."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from trainmark.masking import masked


class _SafeStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._discarding_on_failure():
            self._stream.write(masked(text))
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """Discard a stream's output from now on, or its buffer would fail again when Python exits."""
    with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def safe_standard_error() -> Iterator[None]:
    """Mask addresses on standard error, and discard it once it cannot be written."""
    with redirect_stderr(cast(TextIO, _SafeStream(sys.stderr))):
        yield
