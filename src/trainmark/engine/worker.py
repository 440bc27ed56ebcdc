"""One rank that `spawn` started."""

import json
import os
from pathlib import Path

from trainmark.config.launcher import JOB_FOLDER_VARIABLE, launched_placement
from trainmark.config.plan import Plan
from trainmark.engine.failures import encode_failure
from trainmark.engine.job import perform
from trainmark.engine.signals import die_with_parent, exit_rank
from trainmark.errors import InputError, RunError
from trainmark.files import write_json


def main() -> None:
    folder = Path(os.environ[JOB_FOLDER_VARIABLE])
    die_with_parent()
    job = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    placement = launched_placement()
    assert placement is not None
    try:
        plan = Plan.from_description(job["plan"], "The job")
        outcome = perform(job["task"], plan, placement, job["arguments"])
    except (InputError, RunError) as failure:
        (folder / f"failure_{placement.rank}").write_text(encode_failure(failure))
        exit_rank(failure.exit_code)
    if placement.rank == 0:
        write_json(folder / "outcome.json", outcome)
    exit_rank(0)


if __name__ == "__main__":
    main()
