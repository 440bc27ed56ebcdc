"""Holds the measured speeds against a vendor's promises."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from trainmark.accept.contract import Speeds
from trainmark.accept.evidence import ClusterEvidence, Judgement
from trainmark.accept.figures import model_of
from trainmark.accept.jobs import OTHER_MODEL, OWN_MODEL
from trainmark.accept.titles import promise_name
from trainmark.accept.works import STORAGE, STORAGE_READ, STORAGE_WRITE
from trainmark.files import FILE_SYSTEMS_IN_RAM
from trainmark.records.acceptance import CheckResult, Figure, Status
from trainmark.records.statistics import relative_error
from trainmark.wording import counted, format_throughput

#: The message for which an all-reduce's bandwidth is promised.
_FULL_MESSAGE_BYTES = 1 << 30
#: The component that each key of `[storage]` is about.
STORAGE_KEYS = {"read_gb_per_s": STORAGE_READ, "write_gb_per_s": STORAGE_WRITE}


class SpeedKey(NamedTuple):
    #: Reads the promised quantity off a figure, or gives None if that does not have it.
    read: Callable[[Figure], float | None]
    #: Whether it is promised for all devices of one node, and not for the whole cluster.
    is_for_one_node: bool = False
    #: Whether it is a time, which is only forecast, and of which less is better.
    is_forecast: bool = False


SPEED_KEYS = {
    "samples_per_s_per_device": SpeedKey(lambda figure: figure.rate_per_device, True),
    "tokens_per_s_per_device": SpeedKey(lambda figure: figure.tokens_per_s_per_device, True),
    "scaling_efficiency": SpeedKey(lambda figure: figure.scaling_efficiency),
    "time_to_train_minutes": SpeedKey(lambda figure: figure.forecast_minutes, is_forecast=True),
    "bus_gb_per_s": SpeedKey(lambda figure: figure.rate),
}


def check_promises(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Judge each promise to one kind of node, but only on a measurement of just what it says."""
    contract, usual = evidence.terms.contract, evidence.usual_node
    for work in contract.speeds:
        for table in contract.speeds_for(work, usual) if usual else ():
            for key, promised in table.promises.items():
                if key == "precision":
                    yield _check_precision(evidence, work, promised)
                else:
                    yield _check_speed(evidence, work, table, key, promised)


def check_promises_have_nodes(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Find each table of speeds that is about no kind of node here."""
    nodes = [evidence.nodes[hosts[0]] for hosts in evidence.kinds.values()]
    for work, tables in evidence.terms.contract.speeds.items():
        for table in tables:
            if not any(map(table.is_about, nodes)):
                unmet = Judgement("inconclusive", "no node has the GPUs that it was promised for")
                yield from (unmet.as_result(promise_name(work, key)) for key in table.promises)


def _check_precision(evidence: ClusterEvidence, work: str, promised: Any) -> CheckResult:
    figures = [figure for figure in evidence.figures if figure.benchmark == work]
    used = {figure.settings.get("precision") for figure in figures}
    judgement = Judgement("passed", f"promised {promised}, and trained in it")
    if evidence.rehearsal_because:
        detail = f"promised {promised}; not judged, since this is a rehearsal"
        judgement = Judgement("inconclusive", detail)
    elif used != {promised}:
        judgement = Judgement("inconclusive", f"{promised} was promised, but not measured")
    return judgement.as_result(promise_name(work, "precision"))


def figure_for(evidence: ClusterEvidence, work: str, nodes: int) -> Figure | None:
    """Return the largest size of a work on at most so many nodes."""
    sizes = [size for size in evidence.figures if size.benchmark == work and size.nodes <= nodes]
    return sizes[-1] if sizes else None


def nodes_for(evidence: ClusterEvidence, work: str, kind: SpeedKey, promised_nodes: int) -> int:
    """Return the nodes on which a speed is judged. A model of the user's may need more than one."""
    one_node = figure_for(evidence, work, 1)
    needs_more = one_node is not None and {OWN_MODEL, OTHER_MODEL} <= one_node.settings.keys()
    return 1 if kind.is_for_one_node and not needs_more else promised_nodes


def _check_speed(
    evidence: ClusterEvidence, work: str, table: Speeds, key: str, promised: float
) -> CheckResult:
    name, kind = promise_name(work, key), SPEED_KEYS[key]
    nodes = nodes_for(evidence, work, kind, table.nodes or len(evidence.hosts))
    figure = figure_for(evidence, work, nodes)
    measured = kind.read(figure) if figure else None
    verb = "forecast" if kind.is_forecast else "measured"
    if figure is None or measured is None:
        missing = Judgement("inconclusive", f"{promised:,g} was promised, but not {verb}")
        return missing.as_result(name)
    detail = f"promised {promised:,g}, {verb} {format_throughput(measured)} on {figure.size}"
    if model := model_of(figure):
        precision = figure.settings.get("precision")
        detail += f", with {model} in {precision}" if precision else f", with {model}"
    reasons = reasons_not_to_judge(evidence, figure, nodes)
    if evidence.is_alone_in_a_fleet and not (kind.is_for_one_node or table.nodes):
        reasons.append("no other node has the same GPUs")
    if reasons:
        # It gets no ratio, since a share of the promise would be read as a result.
        detail += f"; not judged, since {' and '.join(reasons)}"
        return Judgement("inconclusive", detail).as_result(name)
    if kind.is_forecast:
        detail += "; this is an estimate from the throughput, and no timed run"
    ratio = promised / measured if kind.is_forecast else measured / promised
    status = _status_of_promise(ratio, figure, evidence.tolerance)
    return Judgement(status, detail).as_result(name, value=measured, ratio=ratio)


def reasons_not_to_judge(evidence: ClusterEvidence, figure: Figure, nodes: int) -> list[str]:
    """Say how a measurement falls short of what a promise for `nodes` nodes is about."""
    usual = evidence.usual_node
    devices = len(usual.devices) if usual else 0
    reasons = []
    if evidence.rehearsal_because:
        reasons.append("this is a rehearsal")
    if OTHER_MODEL in figure.settings:
        reasons.append("that is not the benchmark's model")
    if figure.device_count < nodes * devices:
        reasons.append(f"the promise is for {nodes} x {devices} devices")
    if has_small_messages(figure):
        reasons.append("the messages were smaller than 1 GiB")
    return reasons


def has_small_messages(figure: Figure) -> bool:
    """Say whether an all-reduce stopped short of the message that promises and floors are for."""
    return bool(figure.bandwidths) and max(figure.bandwidths) < _FULL_MESSAGE_BYTES


def _status_of_promise(ratio: float, figure: Figure, tolerance: float) -> Status:
    if ratio >= 1 - tolerance:
        return "passed"
    is_sure = ratio * (1 + 3 * relative_error(figure.repeats)) < 1
    return "failed" if is_sure else "inconclusive"


def check_storage(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require that the shared folder worked, and judge its promises. A rehearsal does so too."""
    tries = evidence.results_of("storage", STORAGE)
    if tries and tries[-1].failure:
        yield Judgement("failed", tries[-1].failure).as_result(STORAGE)
    elif tries:
        detail = f"{counted(len(tries[-1].hosts), 'node')} wrote into it and read from it at once"
        yield Judgement("passed", detail).as_result(STORAGE)
    figures = {figure.benchmark: figure for figure in evidence.components}
    for key, promised in evidence.terms.contract.storage.promises.items():
        name, figure = promise_name(STORAGE, key), figures.get(STORAGE_KEYS[key])
        if figure is None:
            missing = Judgement("inconclusive", f"{promised:,g} was promised, but not measured")
            yield missing.as_result(name)
            continue
        ratio = figure.rate / promised
        status = _status_of_promise(ratio, figure, evidence.tolerance)
        detail = f"promised {promised:,g}, measured {format_throughput(figure.rate)}"
        detail += f" from {figure.size}"
        if status == "passed" and is_in_ram(figure):
            unfit = Judgement("inconclusive", f"{detail}; not judged, since the folder lies in RAM")
            yield unfit.as_result(name)
        else:
            yield Judgement(status, detail).as_result(name, value=figure.rate, ratio=ratio)


def is_in_ram(storage: Figure) -> bool:
    return storage.settings.get("file system") in FILE_SYSTEMS_IN_RAM
