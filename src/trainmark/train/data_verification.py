"""Compares a run's data with its published checksums, once the clock has stopped.

The rules allow no reading before the clock starts, and reading on it would be timed.
"""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainmark.data.checksum_cache import copy_identity, is_large, verify, was_verified
from trainmark.data.checksums import PublishedFile, published_files
from trainmark.errors import InputError, abridge
from trainmark.files import evict
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.plan.launcher import host_name
from trainmark.plan.plan import Plan
from trainmark.progress_bar import occasional_lines
from trainmark.train.workload import DataSummary

_POLL_S = 1.0
_THREADS = 8
_STOPPED = "a signal came before the data was compared with its published checksums"
Note = Callable[[str], None]


def data_faults(
    plan: Plan, data: DataSummary, ranks: Ranks, stop: StopRequest, note: Note
) -> list[str]:
    """Return, on all ranks, the reasons why the run's data is not the published data."""
    if plan.recipe.engine.synthetic_samples:
        return []
    files, faults = ranks.from_main(lambda: _files_to_verify(plan, data))
    if not files:
        return faults
    share = _share_of(ranks, files)
    # In a thread, since reading can outlast a collective's time limit, and must yield to a signal.
    outcome: queue.Queue[list[str]] = queue.Queue()
    threading.Thread(target=lambda: outcome.put(_faults_in(share, note)), daemon=True).start()
    found: list[str] | None = None
    while True:
        with suppress(queue.Empty):
            if found is None:
                found = outcome.get(timeout=_POLL_S)
        reading, stopping = ranks.sum([found is None, stop.is_set])
        if not reading:
            return _with_hosts(ranks.gather((host_name(), found or [])), plan.nodes)
        if stopping:
            return [_STOPPED]


def _files_to_verify(plan: Plan, data: DataSummary) -> tuple[list[PublishedFile], list[str]]:
    """Return the files to verify, and the reason if they could not be listed."""
    try:
        files = published_files(plan, looks_official=not data.unofficial_because)
        # A run that --max-steps cuts short is never submittable, and is meant to be brief.
        return [file for file in files if not (plan.options.max_steps and is_large(file))], []
    except (InputError, OSError) as error:
        return [], [f"the data could not be compared with its published checksums ({error})"]


def _share_of(ranks: Ranks, files: list[PublishedFile]) -> list[PublishedFile]:
    """Return the files that this rank is to read. Each copy of a file is read by one node."""
    copies = [_identity(file) for file in files] if ranks.local_rank == 0 else []
    reader_of: dict[str, int] = {}
    for rank, seen in enumerate(ranks.gather(copies)):
        for copy in seen:
            reader_of.setdefault(copy, rank)
    pairs = zip(files, copies, strict=False)
    return [file for file, copy in pairs if reader_of[copy] == ranks.rank]


def _identity(file: PublishedFile) -> str:
    try:
        return f"{file.checksum} {copy_identity(file.path)}"
    except OSError:  # reading it will name the cause
        return f"{file.path} {host_name()}"


def _faults_in(files: list[PublishedFile], note: Note) -> list[str]:
    """Verify several files at once, in threads that do not keep the process from ending."""
    faults: dict[Path, str] = {}

    def work_through(share: list[PublishedFile]) -> None:
        for file in share:
            faults[file.path] = _fault_of(file, note)

    shares = (files[first::_THREADS] for first in range(_THREADS))
    threads = [threading.Thread(target=work_through, args=[each], daemon=True) for each in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [faults[file.path] for file in files if faults[file.path]]


def _fault_of(file: PublishedFile, note: Note) -> str:
    try:
        if was_verified(file) or _read_and_compare(file, note):
            return ""
    except Exception as error:  # the other ranks are waiting for this thread's answer
        return f"{file.path} could not be compared with its checksum ({error})"
    return f"the data is damaged: {file.path} lacks its published checksum"


def _read_and_compare(file: PublishedFile, note: Note) -> bool:
    title = f"Verifying {file.path.name}"
    if is_large(file):
        note(f"{title}. The clock has stopped.")
    is_intact = verify(file, occasional_lines(title, note))
    evict(file.path)  # or the next run would find more of it in memory than this one did
    return is_intact


def _with_hosts(found: list[tuple[str, list[str]]], nodes: int) -> list[str]:
    hosts_of: dict[str, list[str]] = {}
    for host, faults in found:
        for fault in faults:
            hosts_of.setdefault(fault, []).append(host)
    if nodes == 1:
        return list(hosts_of)
    return [f"{fault}, as read on {abridge(hosts)}" for fault, hosts in hosts_of.items()]
