"""One rank of a `Crew`. It is given the agent's process id, its local rank, and where to meet."""

import os
import sys
from pathlib import Path

from trainmark.accept.jobs import MEASUREMENT_FILE, ORDER_FILE, Order
from trainmark.launch.failures import as_failure, report
from trainmark.launch.signals import exit_rank
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE, Placement
from trainmark.processes import die_with_parent, make_full_collections_rare


def main() -> None:
    make_full_collections_rare()
    die_with_parent(int(sys.argv[1]))
    folder, local_rank = Path(os.environ[JOB_FOLDER_VARIABLE]), int(sys.argv[2])
    order = Order.model_validate_json((folder / ORDER_FILE).read_bytes())
    cores, per_node = order.cores[local_rank], len(order.cores)
    placement = Placement(
        rank=order.node_rank * per_node + local_rank,
        world_size=len(order.job.hosts) * per_node,
        local_rank=local_rank,
        local_size=per_node,
        rendezvous=sys.argv[3],
        hosts=order.job.hosts,
        may_be_bound=bool(cores),
    )
    try:
        if cores:
            # Before torch starts any thread.
            os.sched_setaffinity(0, cores)
        from trainmark.accept.measuring import measure

        measurement = measure(order.request, order.job, placement)
        if placement.rank == 0:
            (folder / MEASUREMENT_FILE).write_text(measurement.model_dump_json(), encoding="utf-8")
    except Exception as error:
        failure = as_failure(error, placement.rank, placement.world_size)
        report(failure, placement)
        exit_rank(failure.exit_code)
    exit_rank(0)


if __name__ == "__main__":
    main()
