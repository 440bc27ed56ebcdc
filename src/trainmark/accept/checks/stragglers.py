"""Tells a slow member from noise, by measuring all members side by side as often as it takes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from scipy import special

from trainmark.accept.evidence import (
    ALL_REDUCE,
    Evidence,
    Measurement,
    Member,
    Readings,
    commonest,
    sizeable,
)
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


Key = TypeVar("Key", bound=Hashable)
MOST_ATTEMPTS = 5
#: The chance that noise alone makes any of the members look slower than its peers.
_FALSE_ALARM = 0.002
#: A member that is this many tolerances behind must not be missed.
_MUST_FIND = 1.6
_CLEARING_ERRORS = 3.2
#: From this many members on, their differences in one attempt give a first idea of the noise.
_CROWD = 8
#: A group sets the standard if it has this share of the members, and leads by this many
#: tolerances. Like devices differ a little, so a smaller group needs a clearer lead.
_LEADING_GROUPS = ((0.2, 1), (0.1, 2))
#: Chance gives no member a lead of this many tolerances, so all the others may be slow.
_UNEXPLAINED_LEAD = 4
_MAD_TO_DEVIATION, _ERROR_OF_MEDIAN = 1.4826, 1.2533


#: A member that is `unsure` or far `ahead` calls for another attempt, if any is left.
Verdict = Literal["fine", "slow", "unsure", "ahead"]


class Standing(NamedTuple):
    #: Its rate over the median of the best sizeable group.
    ratio: float
    verdict: Verdict
    #: The standard error of the ratio.
    noise: float


def standings(
    attempts: Sequence[Mapping[Key, Sequence[float]]], tolerance: float
) -> dict[Key, Standing]:
    """Each attempt has the rates of each member's repeats. Lone members have no standing."""
    is_last = len(attempts) >= MOST_ATTEMPTS
    attempts = [own for own in attempts if len(own) > 1]
    history = _relative_log_rates(attempts)
    if not history:
        return {}
    centres = {key: _centre(values) for key, values in history.items()}
    usual = _standard(centres.values(), tolerance)
    deviation, freedom = _noise(attempts, history)
    certain = -float(special.stdtrit(freedom, _FALSE_ALARM / len(history)))
    limit, must_find = _log_gap(tolerance), _log_gap(_MUST_FIND * tolerance)

    def judged(key: Key) -> Standing:
        gap, count = centres[key] - usual, len(history[key])
        error = deviation / math.sqrt(count)
        verdict: Verdict = "unsure"
        if is_far_ahead(math.exp(gap), tolerance):
            verdict = "ahead"
        elif gap >= limit:
            is_clear = gap - _CLEARING_ERRORS * error > must_find
            verdict = "fine" if is_clear or (is_last and 2 * error < tolerance) else "unsure"
        elif count > 1 and sorted(history[key])[count // 2] - usual < limit / 2:
            # Before the last attempt, it must be surely past the limit, and not only behind.
            is_sure = gap + certain * error < 0 and (is_last or gap + 3 * error < limit)
            verdict = "slow" if is_sure else "unsure"
        return Standing(math.exp(gap), verdict, error)

    return {key: judged(key) for key in history}


def is_far_ahead(ratio: float, tolerance: float) -> bool:
    return -math.log(ratio) < _log_gap(_UNEXPLAINED_LEAD * tolerance)


def _log_gap(shortfall: float) -> float:
    """The logarithm of a ratio that falls short of 1 by this share."""
    return math.log1p(-min(0.9, shortfall))


def _standard(centres: Collection[float], tolerance: float) -> float:
    """The median of all, unless a sizeable group is clearly faster; then that group's median."""
    standard = statistics.median_high(centres)
    for share, tolerances in _LEADING_GROUPS:
        gap, least = _log_gap(tolerances * tolerance), sizeable(len(centres), share)
        while len(leaders := [centre for centre in centres if standard - centre < gap]) >= least:
            standard = statistics.median_low(leaders)
    return standard


def _relative_log_rates(
    attempts: Sequence[Mapping[Key, Sequence[float]]],
) -> dict[Key, list[float]]:
    """Against each attempt's own median, so that what changes for all members cancels."""
    history: dict[Key, list[float]] = {}
    for attempt in attempts:
        logs = {key: math.log(statistics.median(rates)) for key, rates in attempt.items()}
        middle = statistics.median(logs.values())
        for key, value in logs.items():
            history.setdefault(key, []).append(value - middle)
    return history


def _centre(values: list[float]) -> float:
    """One disturbed attempt does not count."""
    return statistics.fmean(sorted(values)[1:-1] or values)


def _noise(
    attempts: Sequence[Mapping[Key, Sequence[float]]], history: Mapping[Key, list[float]]
) -> tuple[float, int]:
    """How far one attempt's ratio lies from the truth, and the estimate's degrees of freedom."""
    members = len(history)
    # Among few members, the median that each is measured against is noisy too.
    inflation = members / (members - 1)
    repeats = [[*map(math.log, rates)] for attempt in attempts for rates in attempt.values()]
    within = statistics.median(map(_error_of_median, repeats)) * math.sqrt(inflation)
    retried = [_variance(values) for values in history.values() if len(values) > 1]
    if retried:
        between = math.sqrt(statistics.fmean(retried)) * inflation
        return max(within, between), (members - 1) * (len(attempts) - 1)
    firsts = [abs(values[0]) for values in history.values()]
    apart = _MAD_TO_DEVIATION * statistics.median(firsts) if members >= _CROWD else 0
    return max(within, apart), members - 1


def _error_of_median(values: list[float]) -> float:
    return _ERROR_OF_MEDIAN * math.sqrt(_variance(values) / len(values))


def _variance(values: list[float]) -> float:
    """For thousands of short lists, this is ten times as fast as NumPy or `statistics`."""
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)
