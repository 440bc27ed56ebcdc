"""Finds stragglers among GPUs, nodes and pairs of nodes, and looks for the cause.

All peers are measured side by side, as often as it takes to tell a straggler from noise.
`PeerComparison` draws the conclusions, and `standings`, below it, does the statistics.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from scipy import special

from trainmark.accept.evidence import (
    ALL_REDUCE,
    PEER_LEVELS,
    ClusterEvidence,
    DeviceGroup,
    JobResult,
    Judgement,
    commonest,
    name_of_work,
    quorum,
)
from trainmark.records.acceptance import Cause, CheckResult, Level
from trainmark.records.measurement import GpuReadings
from trainmark.records.statistics import is_straggler
from trainmark.wording import counted, format_throughput

MOST_ATTEMPTS = 5
#: A group of devices is given up once it has failed this often.
FAILURES_ALLOWED = 2
_PLACES = {"gpu": "on one device", "node": "on one node", "pair": "on two nodes"}
# A network's throughput varies more than a GPU's.
_BANDWIDTH_TOLERANCES = 2
_WIDEST_TOLERANCE = 0.9
#: A clock below this share of the peers' is low, and a GPU this much hotter than they is hot.
_LOWER_CLOCK, _HOTTER_C = 0.98, 10

#: The chance that noise alone makes any of the peers look like a straggler.
_FALSE_ALARM = 0.002
#: A straggler that is this many tolerances behind must not be missed.
_MUST_FIND = 1.6
#: A peer is cleared early if it lies this many standard errors above that.
_CLEARING_ERRORS = 3.2
#: From this many peers on, their differences in one attempt give a first idea of the noise.
_CROWD = 8
#: Leaders set the standard if they are this share of the peers, and lead by this many tolerances.
#: Like devices differ a little, so fewer leaders need a clearer lead.
_LEADERS = ((0.2, 1), (0.1, 2))
#: Chance gives no peer a lead of this many tolerances, so all the others may be slow.
_UNEXPLAINED_LEAD = 4
_MAD_TO_DEVIATION, _ERROR_OF_MEDIAN = 1.4826, 1.2533

#: A peer that is `unsure` or far `ahead` calls for another attempt, if any is left.
_Pace = Literal["fine", "slow", "unsure", "ahead"]
#: The throughputs of each peer's repeats, measured side by side.
_Attempt = Mapping[DeviceGroup, Sequence[float]]


class Standing(NamedTuple):
    """How one device, node or pair does against its peers."""

    #: Its throughput over the standard, which is the median of all or of the leaders.
    ratio: float
    verdict: _Pace
    #: The standard error of the ratio.
    noise: float


def check_stragglers(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Hold each GPU, node and pair of nodes against its peers, at each kind of work."""
    for level in PEER_LEVELS:
        for work in evidence.works_at(level):
            yield from PeerComparison(evidence, level, work).results()


class PeerComparison:
    """Compares the peers of one level at one kind of work, over all their attempts so far."""

    def __init__(self, evidence: ClusterEvidence, level: Level, work: str) -> None:
        self._evidence, self._level, self._work = evidence, level, work
        self._name = f"{name_of_work(work)} {_PLACES[level]}"
        tolerances = _BANDWIDTH_TOLERANCES if work == ALL_REDUCE else 1
        self._tolerance = min(_WIDEST_TOLERANCE, tolerances * evidence.tolerance)
        self._tries = evidence.by_group(level, work)
        results = evidence.results_of(level, work)
        self._timed = [result for result in results if not result.failure]
        # An attempt counts even if all failed in it.
        attempts: dict[int, dict[DeviceGroup, Sequence[float]]]
        attempts = {result.attempt: {} for result in results}
        for result in self._timed:
            attempts[result.attempt][result.group] = result.repeats
        self._standings = standings(list(attempts.values()), self._tolerance)
        self.stragglers = self._groups_that_are("slow")
        #: These have failed too often to be tried again.
        self.broken = {
            group for group in self._tries if len(self._failures(group)) >= FAILURES_ALLOWED
        }
        #: What explains a straggler is sought against these, which may be a minority.
        self._healthy = [result for result in self._timed if result.group not in self.stragglers]
        throughputs = [result.throughput for result in self._healthy]
        self._usual_throughput = statistics.median_high(throughputs or [0.0])

    @property
    def has_results(self) -> bool:
        return bool(self._timed)

    @property
    def undecided(self) -> set[DeviceGroup]:
        """Return the groups that call for another attempt."""
        just_failed = {group for group, tries in self._tries.items() if tries[-1].failure}
        return (self._groups_that_are("unsure", "ahead") | just_failed) - self.broken

    def fails_when_crossed(self, host: str) -> bool:
        """Say whether a host was tried with healthy partners, and was slow or failed each time."""
        crossed = self._evidence.results_of("cross", self._work)
        tries = [result for result in crossed if result.hosts[0] == host]
        return bool(tries) and all(
            result.failure or is_straggler(self._ratio_to_usual(result), self._tolerance)
            for result in tries
        )

    def results(self) -> Iterator[CheckResult]:
        if not self.has_results:
            failure = next(iter(self._tries.values()))[-1].failure
            yield Judgement("failed", f"it ran nowhere: {failure}").as_result(self._name)
            return
        usual_readings = _usual_readings(self._healthy)
        usual_kernels = commonest(map(_tuned_kernels, self._healthy)) or ()
        for group, tries in self._tries.items():
            timed = [result for result in tries if not result.failure]
            standing = self._standings.get(group)
            judgement = self._judge(group, timed, usual_readings, usual_kernels)
            if self._level == "pair" and judgement.status == "failed":
                culprits = tuple(filter(self.fails_when_crossed, group.hosts))
                group = DeviceGroup(culprits) if culprits else group
            yield judgement.as_result(
                self._name,
                group,
                value=_median_throughput(timed) if timed else None,
                unit=self._timed[0].unit,
                ratio=standing.ratio if standing else None,
            )
        if self._level == "pair":
            yield from self._results_of_the_unpaired()
            yield from self._results_of_the_swapped()

    def _groups_that_are(self, *verdicts: _Pace) -> set[DeviceGroup]:
        by_group = self._standings.items()
        return {group for group, standing in by_group if standing.verdict in verdicts}

    def _failures(self, group: DeviceGroup) -> list[str]:
        return [result.failure for result in self._tries[group] if result.failure]

    def _ratio_to_usual(self, result: JobResult) -> float:
        return result.throughput / self._usual_throughput

    def _judge(
        self,
        group: DeviceGroup,
        timed: list[JobResult],
        usual_readings: GpuReadings,
        usual_kernels: tuple[str, ...],
    ) -> Judgement:
        failures = self._failures(group)
        if group in self.broken or not timed:
            return Judgement("failed", failures[-1], "link" if self._level == "pair" else "host")
        detail = f"{format_throughput(_median_throughput(timed))} {timed[0].unit}"
        standing = self._standings.get(group)
        if standing is None:
            return Judgement("not checked", f"{detail}, with no peer to compare")
        detail += f", {standing.ratio:.0%} of its peers' in {counted(len(timed), 'measurement')}"
        if standing.verdict == "slow":
            cause, sign = self._likely_cause(timed[-1], usual_readings, usual_kernels)
            return Judgement("failed", f"{detail}; {sign}", cause)
        if standing.verdict == "unsure":
            noise = f"but the noise is {standing.noise:.1%}; repeat it on otherwise idle nodes"
            return Judgement("inconclusive", f"{detail}, {noise}")
        if standing.verdict == "ahead":
            return Judgement("inconclusive", f"{detail}, so nearly all the others may be slow")
        if failures:
            return Judgement("warning", f"{detail}, but it failed once: {failures[0]}")
        return Judgement("passed", detail)

    def _likely_cause(
        self, straggler: JobResult, usual_readings: GpuReadings, usual_kernels: tuple[str, ...]
    ) -> tuple[Cause, str]:
        if self._work == ALL_REDUCE:
            return "link", "check its cables, adapters and switch ports"
        if found := _cause_of_low_clock(straggler.gpu_readings, usual_readings):
            return found
        if self._level == "pair":
            return "link", "its nodes are not slow alone"
        if set(usual_kernels) - set(_tuned_kernels(straggler)):
            return "software", "it turned down tuned kernels that its peers use"
        if straggler.gpu_readings:
            return "host", "its clocks are as its peers', so look at the host's CPUs and other jobs"
        return "host", "look for other work on its cores"

    def _results_of_the_unpaired(self) -> Iterator[CheckResult]:
        """Judge the node that an odd count left over, by its last try with a healthy partner."""
        paired = {host for group in self._tries for host in group.hosts}
        crossed = self._evidence.results_of("cross", self._work)
        last_tries = {result.hosts[0]: result for result in crossed}
        for host, last in last_tries.items():
            if host in paired:
                continue
            if last.failure:
                ratio, detail = None, last.failure
            else:
                ratio = self._ratio_to_usual(last)
                detail = f"{ratio:.0%} of the other pairs' throughput, with {last.hosts[1]}"
            is_faulty = self.fails_when_crossed(host)
            judgement = Judgement("failed" if is_faulty else "passed", detail, "link")
            yield judgement.as_result(self._name, DeviceGroup((host,)), ratio=ratio)

    def _results_of_the_swapped(self) -> Iterator[CheckResult]:
        """Judge the new pairs. They may lie further apart than the first, so only a lead counts."""
        for pair, tries in self._evidence.by_group("swap", self._work).items():
            last = tries[-1]
            if last.failure:
                yield Judgement("failed", last.failure).as_result(self._name, pair)
            elif _is_far_ahead(ratio := self._ratio_to_usual(last), self._tolerance):
                lead = f"{ratio:.0%} of the first pairs' throughput"
                judgement = Judgement("inconclusive", f"{lead}, so those may each have a slow node")
                yield judgement.as_result(self._name, pair, ratio=ratio)


def _median_throughput(results: Sequence[JobResult]) -> float:
    return statistics.median(result.throughput for result in results)


def _tuned_kernels(result: JobResult) -> tuple[str, ...]:
    return result.measurement.tuned_kernels if result.measurement else ()


def _usual_readings(results: Sequence[JobResult]) -> GpuReadings:
    readings = [gpu for result in results for gpu in result.gpu_readings]
    clocks = [gpu.clock_mhz for gpu in readings if gpu.clock_mhz]
    temperatures = [gpu.temperature_c for gpu in readings if gpu.temperature_c]
    return GpuReadings(
        clock_mhz=statistics.median_high(clocks) if clocks else None,
        temperature_c=statistics.median_low(temperatures) if temperatures else None,
    )


def _cause_of_low_clock(
    readings: Sequence[GpuReadings], usual: GpuReadings
) -> tuple[Cause, str] | None:
    """Say what held back the GPU with the lowest clock, if that is lower than usual."""
    slowest = min(readings, key=lambda gpu: gpu.clock_mhz or math.inf, default=None)
    if not (slowest and slowest.clock_mhz and usual.clock_mhz):
        return None
    if slowest.clock_mhz >= _LOWER_CLOCK * usual.clock_mhz:
        return None
    clock = f"it ran at {slowest.clock_mhz:,.0f} MHz, against {usual.clock_mhz:,.0f}"
    temperature_c = slowest.temperature_c or 0
    is_hotter = temperature_c >= (usual.temperature_c or math.inf) + _HOTTER_C
    if is_hotter or any("thermal" in reason for reason in slowest.throttled_by):
        return "temperature", f"{clock}, at {temperature_c:.0f} C"
    if slowest.throttled_by:
        return "power", f"{clock}, held back by {' and '.join(slowest.throttled_by)}"
    return "clocks", f"{clock}, with nothing throttling it; look for locked clocks"


def standings(attempts: Sequence[_Attempt], tolerance: float) -> dict[DeviceGroup, Standing]:
    """Say of each peer whether it is a straggler beyond doubt. One with no peer gets no standing.

    It works on the logarithms of the throughputs, so a gap of 0 is a ratio of 1.
    """
    is_last = len(attempts) >= MOST_ATTEMPTS
    attempts = [attempt for attempt in attempts if len(attempt) > 1]
    history = _gaps_to_the_median(attempts)
    if not history:
        return {}
    centres = {group: _trimmed_mean(gaps) for group, gaps in history.items()}
    standard = _standard(centres.values(), tolerance)
    deviation, degrees_of_freedom = _noise(attempts, history)
    errors_to_be_sure = -float(special.stdtrit(degrees_of_freedom, _FALSE_ALARM / len(history)))
    limit, must_find = _log_gap(tolerance), _log_gap(_MUST_FIND * tolerance)

    def verdict_on(gap: float, error: float, gaps: list[float]) -> _Pace:
        ratio = math.exp(gap)
        if _is_far_ahead(ratio, tolerance):
            return "ahead"
        if not is_straggler(ratio, tolerance):
            is_cleared = gap - _CLEARING_ERRORS * error > must_find
            is_precise_enough = is_last and 2 * error < tolerance
            return "fine" if is_cleared or is_precise_enough else "unsure"
        is_mostly_behind = len(gaps) > 1 and statistics.median_high(gaps) - standard < limit / 2
        is_surely_behind = gap + errors_to_be_sure * error < 0
        # Before the last attempt, it must be surely past the limit, and not only behind.
        is_past_limit = is_last or gap + 3 * error < limit
        return "slow" if is_mostly_behind and is_surely_behind and is_past_limit else "unsure"

    found = {}
    for group, gaps in history.items():
        gap, error = centres[group] - standard, deviation / math.sqrt(len(gaps))
        found[group] = Standing(math.exp(gap), verdict_on(gap, error, gaps), error)
    return found


def _is_far_ahead(ratio: float, tolerance: float) -> bool:
    return -math.log(ratio) < _log_gap(_UNEXPLAINED_LEAD * tolerance)


def _log_gap(shortfall: float) -> float:
    """Return the logarithm of a ratio that falls short of 1 by this share."""
    return math.log1p(-min(_WIDEST_TOLERANCE, shortfall))


def _standard(centres: Collection[float], tolerance: float) -> float:
    """Return the median of all, unless a quorum is clearly faster, and then those leaders'."""
    standard = statistics.median_high(centres)
    for share, tolerances in _LEADERS:
        gap, fewest = _log_gap(tolerances * tolerance), quorum(len(centres), share)
        while len(leaders := [centre for centre in centres if standard - centre < gap]) >= fewest:
            standard = statistics.median_low(leaders)
    return standard


def _gaps_to_the_median(attempts: Sequence[_Attempt]) -> dict[DeviceGroup, list[float]]:
    """Hold each peer against each attempt's median, so that what changes for all cancels."""
    history: dict[DeviceGroup, list[float]] = defaultdict(list)
    for attempt in attempts:
        logs = {group: math.log(statistics.median(repeats)) for group, repeats in attempt.items()}
        middle = statistics.median(logs.values())
        for group, log in logs.items():
            history[group].append(log - middle)
    return history


def _trimmed_mean(values: list[float]) -> float:
    """Average all but the two extremes, so that one disturbed attempt does not count."""
    return statistics.fmean(sorted(values)[1:-1] or values)


def _noise(
    attempts: Sequence[_Attempt], history: Mapping[DeviceGroup, list[float]]
) -> tuple[float, int]:
    """Estimate the standard deviation of one attempt's gap, with its degrees of freedom."""
    peers = len(history)
    # Among few peers, the median that each is measured against is noisy too.
    inflation = peers / (peers - 1)
    errors = [_error_of_median(repeats) for attempt in attempts for repeats in attempt.values()]
    within_attempts = statistics.median(errors) * math.sqrt(inflation)
    if variances := [_variance(gaps) for gaps in history.values() if len(gaps) > 1]:
        between_attempts = math.sqrt(statistics.fmean(variances)) * inflation
        return max(within_attempts, between_attempts), (peers - 1) * (len(attempts) - 1)
    between_peers = 0.0
    if peers >= _CROWD:
        distances = [abs(gaps[0]) for gaps in history.values()]
        between_peers = _MAD_TO_DEVIATION * statistics.median(distances)
    return max(within_attempts, between_peers), peers - 1


def _error_of_median(repeats: Sequence[float]) -> float:
    logs = [math.log(throughput) for throughput in repeats]
    return _ERROR_OF_MEDIAN * math.sqrt(_variance(logs) / len(logs))


def _variance(values: list[float]) -> float:
    # For thousands of short lists, this is ten times as fast as NumPy or `statistics`.
    mean = sum(values) / len(values)
    return sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1)
