"""An acceptance's verdict and tables, as plain text for the page and the terminal."""

import shlex
from collections import Counter, defaultdict

from trainmark.accept.checks.burn_in import BURN_IN
from trainmark.accept.checks.coverage import REAL_MODELS
from trainmark.accept.checks.promises import BASELINE, PROMISE
from trainmark.accept.evidence import ALL_REDUCE, OTHER_MODEL, name_of_work
from trainmark.errors import abridge
from trainmark.plan.launcher import compress_hosts
from trainmark.records.acceptance import Acceptance, CheckResult, Figure, Node, Status
from trainmark.report.formats import Table
from trainmark.wording import counted, format_moment, format_throughput

_MOST_ROWS, _MOST_REASONS = 40, 3
_STATUSES: tuple[Status, ...] = ("passed", "failed", "inconclusive", "warning", "not checked")
_HEADLINES = {"pass": "Passed", "fail": "Failed", "inconclusive": "Inconclusive"}
_Rows = list[tuple[str, ...]]


def headline(acceptance: Acceptance) -> str:
    verdict = _HEADLINES[acceptance.verdict]
    if acceptance.rehearsal_because:
        verdict += " rehearsal"
    return f"{verdict}, {format_moment(acceptance.ended_ms)}"


def sentences(acceptance: Acceptance) -> list[str]:
    """Return what stands under the headline, with the reasons for the verdict first."""
    nodes, checks = acceptance.nodes.values(), acceptance.checks
    devices = Counter(device.name for node in nodes for device in node.devices)
    found = ", ".join(f"{count:,} x {name}" for name, count in devices.items()) or "no device"
    counts = Counter(check.status for check in checks)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES if counts[status])
    lines = [
        *_reasons(acceptance),
        f"It covers {counted(len(acceptance.hosts), 'node')}, with {found}.",
        f"Checks: {tally}. The tolerance is {100 * acceptance.tolerance:g}%.",
    ]
    if skipped := acceptance.checks_by_name("not checked"):
        lines.append(f"Not checked everywhere: {abridge(skipped, 12)}.")
    has_peers = any(check.ratio for check in checks if check.name != BURN_IN)
    if has_peers and not any(map(_is_promise, checks)):
        lines.append("No figure was promised, so the devices were held only against each other.")
    return lines


def _reasons(acceptance: Acceptance) -> list[str]:
    """Say why it is no pass, in a sentence for each of the first checks that decided it."""
    lines = []
    if because := acceptance.rehearsal_because:
        lines.append(f"A rehearsal cannot pass and is not to be signed: {'; '.join(because)}.")
    deciding: Status = "failed" if acceptance.verdict == "fail" else "inconclusive"
    by_name = acceptance.checks_by_name(deciding)
    by_name.pop(REAL_MODELS, None)  # the sentence on rehearsals has said it
    for first, *others in list(by_name.values())[:_MOST_REASONS]:
        more = f", and {len(others):,} more" if others else ""
        place = f" ({first.where}{more})" if first.hosts else ""
        lines.append(f"{deciding.capitalize()}: {first.name}{place}: {first.detail.rstrip('.')}.")
    if rest := list(by_name)[_MOST_REASONS:]:
        lines.append(f"Also {deciding}: {abridge(rest)}.")
    return lines


def _is_promise(check: CheckResult) -> bool:
    return not check.hosts and check.name.startswith((PROMISE, BASELINE))


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _capped(title: str, columns: tuple[str, ...], rows: _Rows, file: str) -> Table:
    """Make a table of the first rows, with a note that names the file that has all."""
    more = len(rows) - _MOST_ROWS
    note = f"{file} has {more:,} more." if more > 0 else ""
    return Table(title, columns, rows[:_MOST_ROWS], note)


def promises_table(acceptance: Acceptance) -> Table:
    rows = [
        (check.name, check.status, _percent(check.ratio), check.detail)
        for check in filter(_is_promise, acceptance.checks)
    ]
    return Table("Promised against measured", ("Figure", "Status", "Reached", "Detail"), rows)


def suspects_table(acceptance: Acceptance) -> Table:
    rows: _Rows = [
        (
            suspect.host,
            "all" if suspect.device is None else str(suspect.device),
            suspect.serial or "",
            suspect.pci_address or "",
            _percent(suspect.ratio),
            suspect.cause,
            suspect.why,
        )
        for suspect in acceptance.suspects
    ]
    columns = ("Host", "Device", "Serial", "PCI address", "Of peers", "Likely cause", "Evidence")
    return _capped("Suspects", columns, rows, "accept.json")


def remarks_table(acceptance: Acceptance) -> Table:
    """List what did not pass, and is neither a promise nor held against a suspect."""
    rows: _Rows = []
    for status in ("failed", "inconclusive", "warning"):
        for check in acceptance.checks:
            names_a_suspect = check.cause and check.hosts
            if check.status == status and not (_is_promise(check) or names_a_suspect):
                rows.append((check.status, check.name, check.where, check.detail))
    return _capped("Other findings", ("Status", "Check", "Where", "Detail"), rows, "checks.csv")


def _work(figure: Figure) -> str:
    if OTHER_MODEL in figure.settings:
        return f"{figure.benchmark} as {figure.settings['model']}"
    return name_of_work(figure.benchmark)


def throughput_table(acceptance: Acceptance) -> Table:
    rows = [
        (
            _work(figure),
            figure.size,
            f"{format_throughput(figure.rate)} {figure.unit}",
            "" if figure.benchmark == ALL_REDUCE else format_throughput(figure.rate_per_device),
            _percent(figure.scaling_efficiency),
            _percent(figure.communication_share),
        )
        for figure in acceptance.figures
    ]
    columns = ("Work", "Size", "Total", "Per device", "Scaling efficiency", "Communication")
    note = (
        "Each throughput is the median over the devices, nodes or groups of nodes of that size, on "
        "synthetic data. Scaling efficiency is against one node, and for one node against one "
        "device. Communication is the share of a step that a device alone does not need. An "
        "all-reduce has its bus bandwidth here."
    )
    return Table("Throughput", columns, rows, note)


def checks_table(acceptance: Acceptance) -> Table:
    by_name: dict[str, Counter[str]] = defaultdict(Counter)
    for check in acceptance.checks:
        by_name[check.name][check.status] += 1
    rows = []
    for name, counts in by_name.items():
        cells = [f"{counts[status]:,}" if counts[status] else "" for status in _STATUSES]
        rows.append([name, *cells])
    return Table("All checks", ["Check", *map(str.capitalize, _STATUSES)], rows)


def inventory_table(acceptance: Acceptance) -> Table:
    by_part: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for host, node in acceptance.nodes.items():
        for part, value in _parts(node).items():
            by_part[part][value].append(host)
    rows = [
        (part, value, "all" if len(hosts) == len(acceptance.hosts) else compress_hosts(hosts))
        for part, by_value in by_part.items()
        for value, hosts in by_value.items()
    ]
    note = "inventory.csv lists each device with its serial number."
    return Table("Inventory", ("Part", "What", "On nodes"), rows, note)


def _parts(node: Node) -> dict[str, str]:
    ports = Counter(f"{port.gbit_per_s or 0:g} Gb/s, {port.state}" for port in node.ports)
    return {
        "devices": f"{len(node.devices)} x {node.device_model}",
        "processor": node.processor,
        "memory": f"{node.memory_gb:,.0f} GiB",
        "fabric ports": "; ".join(f"{count} x {kind}" for kind, count in ports.items()) or "none",
        **node.versions_and_firmware,
    }


def settings_table(acceptance: Acceptance) -> Table:
    by_work = {_work(figure): figure.settings for figure in acceptance.figures}
    rows = []
    for work, settings in by_work.items():
        parts = [f"{key} {value}" for key, value in settings.items()]
        rows.append((work, ", ".join(parts)))
    rows.append(("hosts", compress_hosts(acceptance.hosts)))
    rows.append(("command", shlex.join(acceptance.command)))
    return Table("Settings", ("Of", "Value"), rows)
