"""Writes the published sets and curves under platforms/gpus/, from MLCommons' repositories.

Usage: write_published.py CLONE...   with a clone of each mlcommons/training_results_v*
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from published.curves import PublishedRun, distinct, read_runs, write_curves
from published.held_out_curves import print_held_out
from published.sets import FIRST_ROUND, identity, published_set, write_sets
from published.submissions import Clone, submissions

from trainmark.errors import InputError
from trainmark.plan.rulesets import round_of
from trainmark.plan.yardsticks.published import PublishedSet


def main(paths: Sequence[str]) -> None:
    clones = sorted((Clone(Path(path)) for path in paths), key=lambda clone: round_of(clone.round))
    sets: dict[object, PublishedSet] = {}
    runs: list[PublishedRun] = []
    with tempfile.TemporaryDirectory() as work_folder:
        for clone in clones:
            print(f"Round {clone.round}, at commit {clone.commit}", flush=True)
            for submission in submissions(clone, Path(work_folder)):
                try:
                    if earlier := sets.get(identity(submission)):
                        raise InputError(f"It has the runs of {earlier.source}.")
                    sets[identity(submission)] = published_set(submission, clone)
                except InputError as reason:
                    print(f"  Left out {submission.name}: {reason}", flush=True)
                found = sets.get(identity(submission))
                runs += read_runs(submission, found.precision if found else "")
    write_sets([*FIRST_ROUND, *sets.values()])
    runs = distinct(runs)
    write_curves(runs)
    print_held_out(runs)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        main(sys.argv[1:])
    except InputError as error:
        sys.exit(str(error))
