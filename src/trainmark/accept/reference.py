"""Writes the promises that a reference machine would keep, as `--write-expect` does."""

import decimal
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainmark.accept.checks.inventory import QUANTITIES
from trainmark.accept.checks.promises import (
    SPEED_KEYS,
    STORAGE_KEYS,
    figure_for,
    is_in_ram,
    nodes_for,
    reasons_not_to_judge,
)
from trainmark.accept.contract import (
    HARDWARE,
    WORK_KEYS,
    AllReduceSpeeds,
    BenchmarkSpeeds,
    Hardware,
)
from trainmark.accept.evidence import ClusterEvidence
from trainmark.accept.jobs import OWN_MODEL
from trainmark.accept.works import ALL_REDUCE, STORAGE
from trainmark.records.acceptance import Acceptance, Figure
from trainmark.records.inventory import Node
from trainmark.report.formats import write_text
from trainmark.wording import format_moment

_Table = Mapping[str, object]
#: Of the slowest repeat. Storage is shared, so it varies far more than the tolerance allows.
_STORAGE_SHARE = 0.8
_DIGITS = 3


def write_promises(evidence: ClusterEvidence, acceptance: Acceptance, path: Path) -> None:
    """Write an `--expect` file with what was found and measured."""
    lines = [
        f"# As trainmark accept found and measured it at {format_moment(acceptance.ended_ms)}."
    ]
    if acceptance.rehearsal_because:
        lines.append("# That was a rehearsal, so no speed of a model or network is promised.")
    if acceptance.verdict == "fail":
        lines.append("# That acceptance FAILED. These figures may be those of a faulty machine.")
    elif acceptance.verdict == "inconclusive" and not acceptance.rehearsal_because:
        lines.append("# That acceptance was inconclusive. Read why before you rely on this file.")
    kinds = [part for part in evidence.by_kind() if part.kinds]
    for part in kinds:
        assert part.usual_node
        about = _kind_keys(part.usual_node) if len(kinds) > 1 else {}
        for name, table in ((HARDWARE, _hardware(part)), *_speeds(part)):
            # CPUs of several kinds have no key that could tell them apart.
            if len(kinds) == 1 or about:
                lines += _as_toml(f"[[{name}]]" if about else f"[{name}]", {**about, **table})
    if storage := _storage(evidence):
        lines += _as_toml(f"[{STORAGE}]", storage)
    write_text(path, "\n".join([*lines, ""]))


def _as_toml(heading: str, table: _Table) -> list[str]:
    # JSON spells texts and numbers as TOML does.
    values = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items())
    return ["", heading, *values]


def _kind_keys(node: Node) -> dict[str, object]:
    if node.is_cpu:
        return {}
    name = node.gpu.name if node.gpu else node.device_model
    return {"gpu": name, "gpus_per_node": len(node.devices)}


def _hardware(evidence: ClusterEvidence) -> _Table:
    """Promise what every node of one kind has."""
    nodes = list(evidence.last_surveys.values())
    table: dict[str, object] = {"nodes": len(nodes), **_kind_keys(nodes[0])}
    # Slower ports, such as those to the storage, are left out.
    fastest = min(max(node.port_speeds, default=0) for node in nodes)
    ports = Hardware(port_gbit_per_s=fastest or None)
    for key, quantity in QUANTITIES.items():
        if least := min(quantity.read(node, ports) or 0 for node in nodes):
            table[key] = int(least) if least == int(least) else least
    return table


def _speeds(evidence: ClusterEvidence) -> Iterator[tuple[str, _Table]]:
    for work in dict.fromkeys(figure.benchmark for figure in evidence.figures):
        largest = figure_for(evidence, work, len(evidence.hosts))
        assert largest
        schema = AllReduceSpeeds if work == ALL_REDUCE else BenchmarkSpeeds
        speeds = {}
        for key in filter(SPEED_KEYS.__contains__, schema.model_fields):
            kind = SPEED_KEYS[key]
            nodes = nodes_for(evidence, work, kind, largest.nodes)
            figure = figure_for(evidence, work, nodes)
            if not figure or reasons_not_to_judge(evidence, figure, nodes):
                continue
            if value := kind.read(figure):
                value = min(value, 1) if key == "scaling_efficiency" else value
                speeds[key] = _rounded(value, upwards=kind.is_forecast)
        if speeds:
            precision = {key: text for key, text in largest.settings.items() if key == "precision"}
            yield work, {"nodes": largest.nodes, **_own_model(largest), **precision, **speeds}


def _own_model(figure: Figure) -> _Table:
    """Name the model of the user's that a figure is of, if any."""
    keys = [key for key in WORK_KEYS if key in figure.settings and OWN_MODEL in figure.settings]
    texts = {key: figure.settings[key] for key in keys}
    return {
        key: text if key in ("model", "architecture") else int(text) for key, text in texts.items()
    }


def _storage(evidence: ClusterEvidence) -> _Table:
    figures = {figure.benchmark: figure for figure in evidence.components}
    table: dict[str, object] = {}
    for key, component in STORAGE_KEYS.items():
        if (figure := figures.get(component)) and not is_in_ram(figure):
            table["path"] = figure.settings["folder"]
            table[key] = _rounded(_STORAGE_SHARE * min(figure.repeats))
    return table


def _rounded(value: float, upwards: bool = False) -> float:
    """Round to three digits, towards the promise that is easier to keep."""
    context = decimal.Context(_DIGITS, decimal.ROUND_CEILING if upwards else decimal.ROUND_FLOOR)
    return float(context.create_decimal(repr(value)))
