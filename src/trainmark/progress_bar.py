"""Shows how far a long piece of work has come: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from trainmark.masking import masked

_LINE_EVERY_S = 15
#: Takes how much is done, and of how much. The total is 0 while it is unknown.
ShowProgress = Callable[[float, float], None]


@contextmanager
def showing_progress(title: str) -> Iterator[ShowProgress]:
    """Yield a function that shows how much of the work under `title` is done."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True)) as bar:
            task = bar.add_task(escape(masked(title)), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total or None)
    else:
        print(title, file=sys.stderr, flush=True)
        yield occasional_lines(title, lambda line: print(line, file=sys.stderr, flush=True))


def occasional_lines(title: str, show: Callable[[str], None]) -> ShowProgress:
    """Return a function that shows progress in a line now and then, and never for short work."""
    shown_at = time.monotonic()

    def report(done: float, total: float) -> None:
        nonlocal shown_at
        if total and time.monotonic() - shown_at >= _LINE_EVERY_S:
            shown_at = time.monotonic()
            show(f"{title}: {done / total:.0%}")

    return report
