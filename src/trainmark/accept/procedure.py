"""Decides what to measure next, from what has been measured so far."""

import math
from collections.abc import Iterable, Sequence

from trainmark.accept.checks.arithmetic import judge_first_losses
from trainmark.accept.checks.stragglers import FAILURES_ALLOWED, MOST_ATTEMPTS, PeerComparison
from trainmark.accept.evidence import (
    ALL_REDUCE,
    SURVEY,
    ClusterEvidence,
    DeviceGroup,
    Job,
    RunRound,
    Terms,
)
from trainmark.accept.request import Request
from trainmark.records.acceptance import Level

#: A requeue loses no more of a burn-in than this.
_BURN_IN_PART_S = 3600
_LOSS_ATTEMPTS = 3


class Procedure:
    """The order of an acceptance's rounds. `run_round` may reach real nodes or simulated ones."""

    def __init__(
        self, request: Request, terms: Terms, hosts: Sequence[str], run_round: RunRound
    ) -> None:
        self._request, self._run_round = request, run_round
        self._evidence = ClusterEvidence(hosts, terms)
        #: A benchmark that runs nowhere is dropped from these.
        self._benchmarks = list(request.benchmarks)
        #: Each further try would wait for these to fail again.
        self._given_up: set[DeviceGroup] = set()
        #: These hosts would hold back any larger group that they are part of.
        self._suspected: set[str] = set()

    def carry_out(self) -> ClusterEvidence:
        """Survey the nodes, measure from single GPUs up to the whole cluster, and survey again."""
        evidence, levels = self._evidence, self._request.each
        self._survey(evidence.hosts, first_attempt=0)
        if not (evidence.like_hosts and evidence.usual_node):
            return evidence
        indices = range(len(evidence.usual_node.devices))
        if "gpu" in levels:
            gpus = [
                DeviceGroup((host,), index) for host in evidence.like_hosts for index in indices
            ]
            self._find_stragglers("gpu", self._benchmarks, gpus)
        if "node" in levels:
            nodes = _whole_nodes(self._healthy_hosts())
            if len(indices) > 1:
                self._find_stragglers("node", [ALL_REDUCE, *self._benchmarks], nodes)
            elif "gpu" not in levels:
                self._find_stragglers("node", self._benchmarks, nodes)
        if "pair" in levels:
            self._compare_pairs()
            for work in (ALL_REDUCE, *self._benchmarks):
                self._sweep(work)
        self._burn_in()
        self._survey(evidence.nodes, first_attempt=FAILURES_ALLOWED)
        return evidence

    def _run(
        self,
        level: Level,
        work: str,
        groups: Iterable[DeviceGroup],
        attempt: int,
        duration_s: float | None = None,
    ) -> list[DeviceGroup]:
        """Run one round with all groups side by side, and return those that failed."""
        jobs = [
            Job(
                level=level,
                work=work,
                hosts=hosts,
                device=device,
                attempt=attempt,
                duration_s=duration_s,
            )
            for hosts, device in groups
        ]
        results = self._run_round(jobs, self._evidence.nodes) if jobs else []
        self._evidence.add(results)
        return [result.group for result in results if result.failure]

    def _run_and_retry_failures(
        self, level: Level, work: str, groups: list[DeviceGroup], first_attempt: int = 0
    ) -> None:
        for attempt in range(first_attempt, first_attempt + FAILURES_ALLOWED):
            groups = self._run(level, work, groups, attempt)

    def _survey(self, hosts: Iterable[str], first_attempt: int) -> None:
        self._run_and_retry_failures("survey", SURVEY, _whole_nodes(hosts), first_attempt)

    def _healthy_hosts(self) -> list[str]:
        """List the like hosts that are not suspected, or all if all are."""
        hosts = self._evidence.like_hosts
        return [host for host in hosts if host not in self._suspected] or hosts

    def _find_stragglers(
        self, level: Level, works: Sequence[str], peers: list[DeviceGroup]
    ) -> None:
        for work in list(works):
            comparison = self._measure_until_decided(level, work, peers)
            self._suspected.update(group.hosts[0] for group in comparison.stragglers)
            if comparison.has_results:
                self._suspected.update(group.hosts[0] for group in comparison.broken)
            elif work in self._benchmarks:
                self._benchmarks.remove(work)

    def _measure_until_decided(
        self, level: Level, work: str, peers: list[DeviceGroup]
    ) -> PeerComparison:
        """Run all peers again while one is in doubt, so that it meets the same load as before."""
        peers = [group for group in peers if group not in self._given_up]
        for attempt in range(MOST_ATTEMPTS):
            self._run(level, work, peers, attempt)
            comparison = PeerComparison(self._evidence, level, work)
            peers = [group for group in peers if group not in comparison.broken]
            may_recheck_loss = level == "gpu" and attempt + 1 < _LOSS_ATTEMPTS
            if not (comparison.undecided or (may_recheck_loss and self._has_odd_loss(work))):
                break
        if comparison.has_results:
            self._given_up |= comparison.broken
        return comparison

    def _has_odd_loss(self, benchmark: str) -> bool:
        judgements = judge_first_losses(self._evidence, benchmark).values()
        return any(judgement.status == "inconclusive" for judgement in judgements)

    def _compare_pairs(self) -> None:
        works = [ALL_REDUCE]
        if self._request.heaviest in self._benchmarks:
            works.append(self._request.heaviest)
        for work in works:
            hosts = self._healthy_hosts()
            pairs = [DeviceGroup(pair) for pair in zip(hosts[::2], hosts[1::2], strict=False)]
            if not pairs:
                return
            comparison = self._measure_until_decided("pair", work, pairs)
            bad = comparison.stragglers | comparison.broken
            partners = [host for pair in pairs if pair not in bad for host in pair.hosts]
            doubted = [host for pair in pairs if pair in bad for host in pair.hosts]
            if work == ALL_REDUCE:
                doubted += hosts[2 * len(pairs) :]  # the node that an odd count leaves over
            if partners:
                self._cross(comparison, work, doubted, partners)
                self._suspected.update(filter(comparison.fails_when_crossed, doubted))
            if work == ALL_REDUCE and self._suspected.isdisjoint(hosts) and not bad:
                self._swap_partners(hosts)

    def _swap_partners(self, hosts: list[str]) -> None:
        """Try all pairs among each four hosts. Pairs are also alike if each has one slow node."""
        for flipped_bits in (0b10, 0b11):
            pairs = []
            for place, host in enumerate(hosts):
                partner = place ^ flipped_bits
                if place < partner < len(hosts):
                    pairs.append(DeviceGroup((host, hosts[partner])))
            self._run_and_retry_failures("swap", ALL_REDUCE, pairs)

    def _cross(
        self, comparison: PeerComparison, work: str, hosts: list[str], partners: list[str]
    ) -> None:
        """Tell which node of a slow pair is to blame, by giving each a healthy partner."""
        for attempt in range(FAILURES_ALLOWED):
            for first in range(0, len(hosts), len(partners)):
                pairs = zip(hosts[first:], partners, strict=False)
                self._run("cross", work, map(DeviceGroup, pairs), attempt)
            hosts = list(filter(comparison.fails_when_crossed, hosts))
            partners = partners[::-1]

    def _sweep(self, work: str) -> None:
        """Run on each power of two of the nodes, on all of them, and at the baseline's sizes."""
        hosts = self._healthy_hosts()
        sizes = {2**power for power in range(len(hosts).bit_length())}
        sizes.add(len(hosts))
        if baseline := self._evidence.terms.baseline:
            sizes |= {figure.nodes for figure in baseline.figures if figure.nodes <= len(hosts)}
        smallest = 4 if self._evidence.results_of("pair", work) else 2
        for groups in side_by_side([size for size in sizes if size >= smallest], hosts):
            self._run_and_retry_failures("sweep", work, groups)

    def _burn_in(self) -> None:
        duration_s, heaviest = self._request.soak_s, self._request.heaviest
        if not (duration_s and self._benchmarks):
            return
        work = heaviest if heaviest in self._benchmarks else self._benchmarks[0]
        broken = {group.hosts[0] for group in self._given_up if len(group.hosts) == 1}
        nodes = _whole_nodes(host for host in self._evidence.like_hosts if host not in broken)
        parts = math.ceil(duration_s / _BURN_IN_PART_S)
        for part in range(parts):
            failed = self._run("soak", work, nodes, part, duration_s / parts)
            nodes = [node for node in nodes if node not in failed]


def _whole_nodes(hosts: Iterable[str]) -> list[DeviceGroup]:
    return [DeviceGroup((host,)) for host in hosts]


def side_by_side(sizes: Iterable[int], hosts: Sequence[str]) -> list[list[DeviceGroup]]:
    """Arrange groups of these numbers of nodes into rounds, in which they share no host."""
    rounds: list[list[DeviceGroup]] = []
    taken = len(hosts)
    for size in sorted(sizes):
        if taken + size > len(hosts):
            rounds.append([])
            taken = 0
        rounds[-1].append(DeviceGroup(tuple(hosts[taken : taken + size])))
        taken += size
    return rounds
