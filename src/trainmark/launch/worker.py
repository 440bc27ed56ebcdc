"""One rank that `spawn` started. Its argument is the launcher's process id."""

import os
import pickle
import signal
import sys
from pathlib import Path

from trainmark.errors import InputError, RunError
from trainmark.files import replacing
from trainmark.launch.failures import report
from trainmark.launch.job import perform
from trainmark.launch.signals import exit_rank
from trainmark.launch.spawn import JOB_FILE, OUTCOME_FILE
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE, launched_placement
from trainmark.processes import STOP_SIGNALS, die_with_parent, make_full_collections_rare


def main() -> None:
    make_full_collections_rare()
    folder = Path(os.environ[JOB_FOLDER_VARIABLE])
    die_with_parent(int(sys.argv[1]))
    # Until the task has handlers of its own, Ctrl-C ends the rank without a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    placement = launched_placement()
    assert placement is not None
    try:
        task, plan = pickle.loads((folder / JOB_FILE).read_bytes())
        outcome = perform(task, plan, placement)
    except (InputError, RunError) as failure:
        report(failure, placement)
        exit_rank(failure.exit_code)
    if placement.rank == 0:
        with replacing(folder / OUTCOME_FILE) as partial:
            partial.write_bytes(pickle.dumps(outcome))
    exit_rank(0)


if __name__ == "__main__":
    main()
