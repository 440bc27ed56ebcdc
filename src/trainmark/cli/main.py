"""Parses the command line, calls one command, prints its output, and exits."""

import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

from trainmark.cli import aime, native
from trainmark.cli.arguments import Parser
from trainmark.errors import InputError, RunError, explain
from trainmark.files import to_json
from trainmark.launch.failures import speaks_for_node
from trainmark.launch.signals import exit_code_for, exit_rank
from trainmark.masking import masked, masked_values
from trainmark.plan.launcher import Placement, launched_placement
from trainmark.processes import make_full_collections_rare
from trainmark.streams import discard, safe_standard_error

# A function, so that errors in assembling the arguments are reported like any other.
Arguments = Callable[[], Sequence[str]]
ClosingLine = Callable[[dict[str, Any]], str]


def build_parser() -> Parser:
    return native.parser_for([*native.COMMANDS, *aime.COMMANDS])


def invoke(argv: Arguments, closing_line: ClosingLine | None = None) -> int:
    """Carry out one command in this process, and return its exit code."""
    with safe_standard_error():
        return _invoke(argv, closing_line)


def _invoke(argv: Arguments, closing_line: ClosingLine | None) -> int:
    place, as_json = _placement(), False
    try:
        words = list(argv())
        if not words:
            _show(build_parser().format_help().rstrip())
            return 0
        arguments = build_parser().parse_args(words)
        arguments.words = masked_values(words)
        as_json = bool(getattr(arguments, "json", False))
        with _stdout_reserved():
            output = arguments.perform(arguments)
    except (InputError, RunError, OSError, MemoryError) as error:
        message = _describe(error)
        if speaks_for_node(error, place):
            print(f"trainmark: {message}", file=sys.stderr)
        if as_json and place.rank == 0 and not isinstance(error, InputError):
            result = getattr(error, "result", None) or {}
            _show(to_json({"status": "failed", **result, "message": message}, indent=2))
        return getattr(error, "exit_code", RunError.exit_code)
    exit_code: int = output.exit_code
    if place.rank == 0:
        was_shown = _show(to_json(output.values, indent=2) if as_json else masked(output.text))
        if output.complaint:
            print(f"trainmark: {output.complaint}", file=sys.stderr)
        closing = closing_line(output.values) if closing_line else ""
        if closing and as_json:
            print(closing, file=sys.stderr)
        elif closing:
            _show(masked(closing))
        if not (was_shown or exit_code):
            return exit_code_for(signal.SIGPIPE)
    return exit_code


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "This needs more memory than the process may have. Check `ulimit -v` and the input."
    return explain(error) if isinstance(error, OSError) else str(error)


def _show(text: str) -> bool:
    """Print `text`, and return False if standard output is closed or full."""
    try:
        print(text, flush=True)
    except OSError:
        discard(sys.stdout)
        return False
    return True


def main(
    arguments: Arguments = lambda: sys.argv[1:], closing_line: ClosingLine | None = None
) -> NoReturn:
    """Run the `trainmark` program. `closing_line` words a last line from a command's values."""
    make_full_collections_rare()
    sys.excepthook = _show_crash
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    is_one_of_several = _placement().world_size > 1
    if is_one_of_several:
        # A rank that waits for the others inside torch would not notice a KeyboardInterrupt.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        code = invoke(arguments, closing_line)
    except KeyboardInterrupt:
        code = exit_code_for(signal.SIGINT)
    if is_one_of_several:
        exit_rank(code)
    gc.freeze()  # or Python spends over a second collecting torch's objects on its way out
    sys.exit(code)


def _show_crash(kind: object, error: BaseException, frames: object) -> None:
    print(masked("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _placement() -> Placement:
    with suppress(InputError):
        return launched_placement() or Placement()
    return Placement()


@contextmanager
def _stdout_reserved() -> Iterator[None]:
    """Send standard output to standard error, since libraries such as NCCL would spoil the JSON."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
