"""Decides what to measure next, from what has been measured so far."""

import math
from collections.abc import Iterable, Sequence

from trainmark.accept.checks.arithmetic import first_losses
from trainmark.accept.checks.stragglers import FAILURES_ALLOWED, MOST_ATTEMPTS, Race
from trainmark.accept.evidence import ALL_REDUCE, SURVEY, Evidence, Member
from trainmark.accept.jobs import Job, Request, RunRound
from trainmark.accept.verdict import Terms
from trainmark.records.acceptance import Level

#: A requeue loses no more of a soak than this.
_SOAK_PART_S = 3600
_LOSS_ATTEMPTS = 3


class Procedure:
    def __init__(self, request: Request, terms: Terms, hosts: Sequence[str], run: RunRound) -> None:
        self._request, self._terms, self._run_round = request, terms, run
        self._evidence = Evidence(hosts)
        self._benchmarks = list(request.benchmarks)
        #: Each further try would wait for these to fail again.
        self._given_up: set[Member] = set()
        #: These would hold back any larger member that they are part of.
        self._suspected: set[str] = set()

    def carry_out(self) -> Evidence:
        evidence, each = self._evidence, self._request.each
        self._survey(evidence.hosts, attempt=0)
        if not (evidence.like_hosts and evidence.usual_node):
            return evidence
        devices = range(len(evidence.usual_node.devices))
        if "gpu" in each:
            members = [Member((host,), index) for host in evidence.like_hosts for index in devices]
            self._races("gpu", self._benchmarks, members)
        if "node" in each and len(devices) > 1:
            self._races("node", [ALL_REDUCE, *self._benchmarks], self._nodes())
        elif "node" in each and "gpu" not in each:
            self._races("node", self._benchmarks, self._nodes())
        if "pair" in each:
            self._pairs()
            for work in (ALL_REDUCE, *self._benchmarks):
                self._sweep(work)
        self._soak()
        self._survey(evidence.nodes, attempt=FAILURES_ALLOWED)
        return evidence

    def _run(self, jobs: Sequence[Job]) -> list[Member]:
        """Returns the members that failed."""
        measurements = self._run_round(jobs, self._evidence.nodes) if jobs else []
        self._evidence.add(measurements)
        return [own.member for own in measurements if own.failure]

    def _run_twice_at_most(
        self, level: Level, work: str, members: list[Member], attempt: int = 0
    ) -> None:
        for own in range(attempt, attempt + FAILURES_ALLOWED):
            members = self._run(_jobs(level, work, members, own))

    def _survey(self, hosts: Iterable[str], attempt: int) -> None:
        self._run_twice_at_most("survey", SURVEY, [Member((host,)) for host in hosts], attempt)

    def _healthy_hosts(self) -> list[str]:
        hosts = self._evidence.like_hosts
        return [host for host in hosts if host not in self._suspected] or hosts

    def _nodes(self) -> list[Member]:
        return [Member((host,)) for host in self._healthy_hosts()]

    def _races(self, level: Level, works: Sequence[str], members: list[Member]) -> None:
        for work in list(works):
            race = self._race(level, work, members)
            self._suspected.update(own.hosts[0] for own in race.slow)
            if race.has_results:
                self._suspected.update(own.hosts[0] for own in race.broken)
            elif work in self._benchmarks:
                self._benchmarks.remove(work)

    def _race(self, level: Level, work: str, members: list[Member]) -> Race:
        """All members run again when one is in doubt, so that it meets the same load as before."""
        members = [own for own in members if own not in self._given_up]
        tolerance = self._terms.tolerance(self._evidence)
        for attempt in range(MOST_ATTEMPTS):
            self._run(_jobs(level, work, members, attempt))
            race = Race(self._evidence, level, work, tolerance)
            members = [own for own in members if own not in race.broken]
            rechecks_loss = (
                level == "gpu" and attempt + 1 < _LOSS_ATTEMPTS and self._has_odd_loss(work)
            )
            if not (race.undecided or rechecks_loss):
                break
        if race.has_results:
            self._given_up |= race.broken
        return race

    def _has_odd_loss(self, benchmark: str) -> bool:
        findings = first_losses(self._evidence, benchmark).values()
        return any(own.status == "inconclusive" for own in findings)

    def _pairs(self) -> None:
        heaviest = [own for own in self._benchmarks if own == self._request.heaviest]
        for work in (ALL_REDUCE, *heaviest):
            hosts = self._healthy_hosts()
            pairs = [Member(pair) for pair in zip(hosts[::2], hosts[1::2], strict=False)]
            if not pairs:
                return
            race = self._race("pair", work, pairs)
            bad = race.slow | race.broken
            partners = [host for pair in pairs if pair not in bad for host in pair.hosts]
            doubted = [host for pair in pairs if pair in bad for host in pair.hosts]
            unpaired = hosts[2 * len(pairs) :] if work == ALL_REDUCE else []
            if partners:
                self._cross(race, work, doubted + unpaired, partners)
                self._suspected.update(filter(race.fails_when_crossed, doubted + unpaired))
            if work == ALL_REDUCE and self._suspected.isdisjoint(hosts) and not bad:
                self._swap_partners(hosts)

    def _swap_partners(self, hosts: list[str]) -> None:
        """Pairs are also alike if each has one slow node. So try all pairs among each four."""
        for flipped_bits in (0b10, 0b11):
            places = ((place, place ^ flipped_bits) for place in range(len(hosts)))
            pairs = [Member((hosts[a], hosts[b])) for a, b in places if a < b < len(hosts)]
            self._run_twice_at_most("swap", ALL_REDUCE, pairs)

    def _cross(self, race: Race, work: str, hosts: list[str], partners: list[str]) -> None:
        """Tells which node of a slow pair is to blame, by giving each a healthy partner."""
        for attempt in range(FAILURES_ALLOWED):
            for first in range(0, len(hosts), len(partners)):
                pairs = zip(hosts[first:], partners, strict=False)
                self._run(_jobs("cross", work, map(Member, pairs), attempt))
            hosts, partners = list(filter(race.fails_when_crossed, hosts)), partners[::-1]

    def _sweep(self, work: str) -> None:
        hosts = self._healthy_hosts()
        smallest = 4 if self._evidence.of("pair", work) else 2
        sizes = {*(2**power for power in range(len(hosts).bit_length())), len(hosts)}
        earlier = self._terms.baseline.figures if self._terms.baseline else ()
        sizes |= {figure.nodes for figure in earlier if figure.nodes <= len(hosts)}
        for members in side_by_side([size for size in sizes if size >= smallest], hosts):
            self._run_twice_at_most("sweep", work, members)

    def _soak(self) -> None:
        if not (self._request.soak_s and self._benchmarks):
            return
        heaviest = self._request.heaviest
        work = heaviest if heaviest in self._benchmarks else self._benchmarks[0]
        broken = {own.hosts[0] for own in self._given_up if len(own.hosts) == 1}
        members = [Member((host,)) for host in self._evidence.like_hosts if host not in broken]
        parts = math.ceil(self._request.soak_s / _SOAK_PART_S)
        for part in range(parts):
            failed = self._run(_jobs("soak", work, members, part, self._request.soak_s / parts))
            members = [own for own in members if own not in failed]


def _jobs(
    level: Level,
    work: str,
    members: Iterable[Member],
    attempt: int,
    duration_s: float | None = None,
) -> list[Job]:
    return [
        Job(
            level=level,
            work=work,
            hosts=hosts,
            device=device,
            attempt=attempt,
            duration_s=duration_s,
        )
        for hosts, device in members
    ]


def side_by_side(sizes: Iterable[int], hosts: Sequence[str]) -> list[list[Member]]:
    """Members of these sizes, in as few rounds as hold them without sharing a host."""
    rounds: list[list[Member]] = []
    for size in sorted(sizes):
        taken = sum(len(own.hosts) for own in rounds[-1]) if rounds else len(hosts)
        if taken + size > len(hosts):
            rounds.append([])
            taken = 0
        rounds[-1].append(Member(tuple(hosts[taken : taken + size])))
    return rounds
