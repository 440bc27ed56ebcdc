"""Checks each member's rate against its peers', and looks for the cause of a low one."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainmark.accept.checks.stragglers import Standing, is_far_ahead, standings
from trainmark.accept.evidence import ALL_REDUCE, Evidence, Measurement, Member, Readings, commonest
from trainmark.accept.verdicts import WHOLE_CLUSTER, Finding
from trainmark.records.acceptance import Cause, CheckResult, Level
from trainmark.wording import counted, format_rate

#: A member is given up once it has failed this often.
FAILURES_ALLOWED = 2
_PLACES = {"gpu": "on one device", "node": "on one node", "pair": "on two nodes"}
# A network's rate varies more than a GPU's.
_BANDWIDTH_TOLERANCES = 2
_LOWER_CLOCK, _HOTTER_C = 0.98, 10


class Race:
    """All attempts of the members of one level, at one kind of work."""

    def __init__(self, evidence: Evidence, level: Level, work: str, tolerance: float) -> None:
        self._evidence, self._level, self._work = evidence, level, work
        self.tolerance = min(0.9, tolerance * (_BANDWIDTH_TOLERANCES if work == ALL_REDUCE else 1))
        self._tries = evidence.by_member(level, work)
        self._done = [own for own in evidence.of(level, work) if not own.failure]
        attempts: dict[int, dict[Member, Sequence[float]]] = defaultdict(dict)
        for own in evidence.of(level, work):
            attempts[own.attempt] |= {} if own.failure else {own.member: own.rates}
        self.standings = standings(list(attempts.values()), self.tolerance)
        slow = self.slow
        #: What explains a slow member is sought against these, which may be a minority.
        self._healthy = [done for done in self._done if done.member not in slow]
        self.usual_rate = statistics.median_high([done.rate for done in self._healthy] or [0.0])
        self.broken = {
            member for member in self._tries if len(self._failures(member)) >= FAILURES_ALLOWED
        }

    @property
    def has_results(self) -> bool:
        return bool(self._done)

    @property
    def slow(self) -> set[Member]:
        return {member for member, own in self.standings.items() if own.verdict == "slow"}

    @property
    def undecided(self) -> set[Member]:
        unsure = {
            member
            for member, standing in self.standings.items()
            if standing.verdict in ("unsure", "ahead")
        }
        just_failed = {member for member, own in self._tries.items() if own[-1].failure}
        return (unsure | just_failed) - self.broken

    def fails_when_crossed(self, host: str) -> bool | None:
        """Whether it is slow with a healthy partner too, each time. None if it was not tried."""
        tries = [own for own in self._evidence.of("cross", self._work) if own.hosts[0] == host]
        least = (1 - self.tolerance) * self.usual_rate
        return all(own.failure or own.rate < least for own in tries) if tries else None

    def checks(self) -> Iterator[CheckResult]:
        name = f"{self._work.replace(ALL_REDUCE, 'all-reduce')} {_PLACES[self._level]}"
        if not self.has_results:
            failure = next(iter(self._tries.values()))[-1].failure
            yield Finding("failed", f"it ran on no member: {failure}").on(name, WHOLE_CLUSTER)
            return
        kernels = commonest(done.tuned_kernels for done in self._healthy)
        usual = _usual_readings(self._healthy), kernels
        for member, tries in self._tries.items():
            standing, done = self.standings.get(member), [own for own in tries if not own.failure]
            finding = self._finding(member, standing, done, *usual)
            rate = statistics.median(own.rate for own in done) if done else None
            figures = {
                "value": rate,
                "unit": self._done[0].unit,
                "ratio": standing and standing.ratio,
            }
            if self._level == "pair" and finding.status == "failed":
                culprits = tuple(filter(self.fails_when_crossed, member.hosts))
                member = Member(culprits) if culprits else member
            yield finding.on(name, member, **figures)
        if self._level == "pair":
            yield from self._checks_of_the_unpaired(name)
            yield from self._checks_of_the_swapped(name)

    def _failures(self, member: Member) -> list[str]:
        return [own.failure for own in self._tries[member] if own.failure]

    def _finding(
        self,
        member: Member,
        standing: Standing | None,
        done: list[Measurement],
        usual: Readings,
        kernels: tuple[str, ...] | None,
    ) -> Finding:
        failures = self._failures(member)
        if member in self.broken or not done:
            return Finding("failed", failures[-1], "link" if self._level == "pair" else "host")
        rate = f"{format_rate(statistics.median(own.rate for own in done))} {done[0].unit}"
        if standing is None:
            return Finding("not checked", f"{rate}, with no peer to compare")
        detail = (
            f"{rate}, {standing.ratio:.0%} of its peers' in {counted(len(done), 'measurement')}"
        )
        if standing.verdict == "slow":
            cause, sign = self._likely_cause(done[-1], usual, kernels or ())
            return Finding("failed", f"{detail}; {sign}", cause)
        if standing.verdict == "unsure":
            noise = f"but the noise is {standing.noise:.1%}; repeat it on otherwise idle nodes"
            return Finding("inconclusive", f"{detail}, {noise}")
        if standing.verdict == "ahead":
            return Finding("inconclusive", f"{detail}, so nearly all the others may be slow")
        if failures:
            return Finding("warning", f"{detail}, but it failed once: {failures[0]}")
        return Finding("passed", detail)

    def _likely_cause(
        self, own: Measurement, usual: Readings, kernels: tuple[str, ...]
    ) -> tuple[Cause, str]:
        if self._work == ALL_REDUCE:
            return "link", "check its cables, adapters and switch ports"
        if found := throttled_cause(own.readings, usual):
            return found
        if self._level == "pair":
            return "link", "its nodes are not slow alone"
        if set(kernels) - set(own.tuned_kernels):
            return "software", "it turned down tuned kernels that its peers use"
        if own.readings:
            return "host", "its clocks are as its peers', so look at the host's CPUs and other jobs"
        return "host", "look for other work on its cores"

    def _checks_of_the_unpaired(self, name: str) -> Iterator[CheckResult]:
        paired = {host for member in self._tries for host in member.hosts}
        crossed = self._evidence.of("cross", self._work)
        for host, own in {
            own.hosts[0]: own for own in crossed if own.hosts[0] not in paired
        }.items():
            ratio = None if own.failure else own.rate / self.usual_rate
            detail = own.failure or f"{ratio:.0%} of the other pairs' rate, with {own.hosts[1]}"
            finding = Finding(
                "failed" if self.fails_when_crossed(host) else "passed", detail, "link"
            )
            yield finding.on(name, Member((host,)), ratio=ratio)

    def _checks_of_the_swapped(self, name: str) -> Iterator[CheckResult]:
        """They may lie further apart than the first pairs, so only a lead tells anything."""
        for member, (*_, last) in self._evidence.by_member("swap", self._work).items():
            if last.failure:
                yield Finding("failed", last.failure).on(name, member)
            elif is_far_ahead(ratio := last.rate / self.usual_rate, self.tolerance):
                lead = f"{ratio:.0%} of the first pairs' rate, so those may each have a slow node"
                yield Finding("inconclusive", lead).on(name, member, ratio=ratio)


def _usual_readings(measurements: Sequence[Measurement]) -> Readings:
    readings = [each for own in measurements for each in own.readings]
    clocks = [own.clock_mhz for own in readings if own.clock_mhz]
    temperatures = [own.temperature_c for own in readings if own.temperature_c]
    return Readings(
        clock_mhz=statistics.median_high(clocks) if clocks else None,
        temperature_c=statistics.median_low(temperatures) if temperatures else None,
    )


def throttled_cause(readings: Sequence[Readings], usual: Readings) -> tuple[Cause, str] | None:
    """From the GPU with the lowest clock, if that is lower than usual."""
    own = min(readings, key=lambda each: each.clock_mhz or float("inf"), default=None)
    if not (own and own.clock_mhz and usual.clock_mhz):
        return None
    if own.clock_mhz >= _LOWER_CLOCK * usual.clock_mhz:
        return None
    clock = f"it ran at {own.clock_mhz:,.0f} MHz, against {usual.clock_mhz:,.0f}"
    is_hotter = (own.temperature_c or 0) >= (usual.temperature_c or float("inf")) + _HOTTER_C
    if is_hotter or any("thermal" in reason for reason in own.throttled_by):
        return "temperature", f"{clock}, at {own.temperature_c or 0:.0f} C"
    if own.throttled_by:
        return "power", f"{clock}, held back by {' and '.join(own.throttled_by)}"
    return "clocks", f"{clock}, with nothing throttling it; look for locked clocks"
