"""The checks of an acceptance. They import no torch.

A check is a function that takes the `ClusterEvidence` and yields a result for each device or node
that it judges, or one for the whole cluster:

    def check_memory_size(evidence: ClusterEvidence) -> Iterator[CheckResult]:
        for host, node in evidence.nodes.items():
            status: Status = "passed" if node.memory_gb >= 1000 else "failed"
            judgement = Judgement(status, f"{node.memory_gb:,.0f} GiB", cause="host")
            yield judgement.as_result("memory size", DeviceGroup((host,)))

To add one, write it in the file of its family and name it in `CHECKS`. The verdict, the suspects
and every file of the report then include it. What was asked for but could not be measured is
`inconclusive`, which is no pass; a reading that the hardware does not offer is `not checked`.

If the check needs a new kind of work, schedule that in `procedure.py` and do it in `measuring.py`.
A new key of the `--expect` file belongs in `promises.py`.
"""

from collections.abc import Callable, Iterable

from trainmark.accept.checks import arithmetic, burn_in, coverage, health, promises, stragglers
from trainmark.accept.evidence import ClusterEvidence
from trainmark.records.acceptance import CheckResult

#: Reports list results in this order, and a suspect's cause is that of its first failure. So
#: health comes before stragglers, since a bad reading explains a low throughput.
CHECKS: tuple[Callable[[ClusterEvidence], Iterable[CheckResult]], ...] = (
    coverage.check_real_models,
    coverage.check_speed_was_judged,
    coverage.check_pairs_ran,
    promises.check_promises,
    promises.check_baseline,
    health.check_devices_present,
    health.check_gpus,
    health.check_ports,
    health.check_versions,
    arithmetic.check_seeded_steps,
    arithmetic.check_first_losses,
    stragglers.check_stragglers,
    coverage.check_sweep_ran,
    health.check_transport,
    burn_in.check_burn_in,
)
