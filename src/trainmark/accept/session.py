"""An acceptance from start to end, on the first node and on the others."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from os import environ
from pathlib import Path

import torch.distributed as dist

from trainmark.accept.agent import Agent
from trainmark.accept.coordinator import Fleet
from trainmark.accept.jobs import Request
from trainmark.accept.messages import TICK_S, connect
from trainmark.accept.procedure import Procedure
from trainmark.accept.report.files import SUMMARY_FILES, write_acceptance
from trainmark.accept.rounds import Journal, showing_progress
from trainmark.accept.verdict import Terms, judge
from trainmark.errors import InputError, RunError, StoppedError
from trainmark.files import make_folder, refuse_to_replace
from trainmark.folder_lock import FolderLock
from trainmark.launch.signals import StopRequest, handling_stop_signals
from trainmark.plan.launcher import Placement, expand_hosts
from trainmark.records.acceptance import ACCEPTANCE_FILE, Acceptance

_ROUNDS_FOLDER = "rounds"
#: Marks the summaries as this acceptance's, should it be killed while it writes them.
_WRITING_MARK = "rounds/judged"


@contextmanager
def _serving(store: dist.Store, placement: Placement) -> Iterator[Callable[[], int | None]]:
    """Yields what lets this node do its part. That returns an exit code once all is over."""
    stop = StopRequest()
    with ExitStack() as stack:
        stack.enter_context(handling_stop_signals(stop.receive))
        scratch = tempfile.TemporaryDirectory(prefix="trainmark-", ignore_cleanup_errors=True)
        agent = Agent(store, placement, Path(stack.enter_context(scratch)))
        stack.callback(agent.close)

        def tick() -> int | None:
            # The signal also ended this node's jobs, which must not be held against it.
            if stop.is_set:
                raise StoppedError("A signal stopped the acceptance. The same command goes on.")
            agent.tick()
            return agent.exit_code

        yield tick


def follow(placement: Placement) -> int:
    """On any node but the first. Returns the first node's exit code."""
    with _serving(connect(placement), placement) as tick:
        try:
            while (exit_code := tick()) is None:
                time.sleep(TICK_S)
        except dist.DistError:
            raise RunError("The first node is gone. The same command goes on from here.") from None
    return exit_code


def lead(
    placement: Placement,
    read_request: Callable[[], tuple[Request, Terms]],
    limit_s: float,
    command: list[str],
) -> Acceptance:
    """The request is read after the roll call, so that a refusal ends the other nodes too."""
    store = connect(placement)
    with _serving(store, placement) as tick:
        fleet, exit_code = Fleet(store, _node_names(placement), tick), RunError.exit_code
        try:
            acceptance = _accept(fleet, *read_request(), limit_s, command)
            exit_code = int(acceptance.verdict != "pass")
            return acceptance
        except (InputError, RunError) as error:
            exit_code = error.exit_code
            raise
        finally:
            with suppress(dist.DistError):
                fleet.dismiss(exit_code)


def _accept(
    fleet: Fleet, request: Request, terms: Terms, limit_s: float, command: list[str]
) -> Acceptance:
    out = request.options.out
    make_folder(out)
    with FolderLock(out):
        if (out / ACCEPTANCE_FILE).exists():
            raise InputError(f"{out} holds an acceptance that has ended. Choose another --out.")
        _refuse_foreign_files(out)
        run = showing_progress(partial(fleet.run, request, limit_s))
        journal = Journal(out / _ROUNDS_FOLDER, request, run)
        evidence = Procedure(request, terms, fleet.hosts, journal.run).carry_out()
        acceptance = judge(evidence, terms, command)
        _refuse_foreign_files(out)
        (out / _WRITING_MARK).touch()
        write_acceptance(acceptance, out)
    return acceptance


def _refuse_foreign_files(out: Path) -> None:
    if not (out / _WRITING_MARK).exists():
        refuse_to_replace(out / name for name in SUMMARY_FILES)


def _node_names(placement: Placement) -> list[str]:
    in_slurm = expand_hosts(environ.get("SLURM_JOB_NODELIST", ""))
    if not placement.hosts and len(in_slurm) == placement.nodes:
        return in_slurm
    return [placement.node_of(node * placement.local_size) for node in range(placement.nodes)]
