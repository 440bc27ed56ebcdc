"""Marks the times at which the main thread waits for data, so that a guard can end a wait."""

from collections.abc import Iterator
from contextlib import contextmanager


class _Waits:
    begun = 0
    open = 0


def current_wait() -> int | None:
    """Return a number that stays the same while no data arrives, or None outside a wait."""
    return _Waits.begun if _Waits.open else None


@contextmanager
def waiting_for_data() -> Iterator[None]:
    _Waits.begun += 1
    _Waits.open += 1
    try:
        yield
    finally:
        _Waits.open -= 1
