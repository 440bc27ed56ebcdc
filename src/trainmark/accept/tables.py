"""An acceptance's verdict and tables, as plain text for the page and the terminal."""

import shlex
from collections import Counter, defaultdict

from trainmark.accept.checks.coverage import REAL_MODELS
from trainmark.accept.checks.promises import BASELINE, PROMISE
from trainmark.accept.evidence import ALL_REDUCE, OTHER_MODEL
from trainmark.errors import abridge
from trainmark.plan.launcher import compress_hosts
from trainmark.records.acceptance import Acceptance, CheckResult, Figure, Node, Status
from trainmark.report.formats import Table
from trainmark.wording import counted, format_moment, format_rate, format_stored_value

_MOST_ROWS, _MOST_REASONS = 40, 3
_STATUSES: tuple[Status, ...] = ("passed", "failed", "inconclusive", "warning", "not checked")
_HEADLINES = {"pass": "Passed", "fail": "Failed", "inconclusive": "Inconclusive"}


def headline(acceptance: Acceptance) -> str:
    verdict = _HEADLINES[acceptance.verdict] + " rehearsal" * bool(acceptance.rehearsal_because)
    return f"{verdict}, {format_moment(acceptance.ended_ms)}"


def sentences(acceptance: Acceptance) -> list[str]:
    """What stands under the headline, with the reasons for the verdict first."""
    devices = Counter(own.name for node in acceptance.nodes.values() for own in node.devices)
    found = ", ".join(f"{count:,} x {name}" for name, count in devices.items()) or "no device"
    counts = Counter(check.status for check in acceptance.checks)
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES if counts[status])
    lines = [
        *reasons(acceptance),
        f"It covers {counted(len(acceptance.hosts), 'node')}, with {found}.",
        f"Checks: {tally}. The tolerance is {100 * acceptance.tolerance:g}%.",
    ]
    if skipped := [own.name for own in acceptance.checks if own.status == "not checked"]:
        lines.append(f"Not checked everywhere: {abridge(dict.fromkeys(skipped), 12)}.")
    has_peers = any(check.ratio for check in acceptance.checks if check.name != "soak")
    if has_peers and not any(map(_is_promise, acceptance.checks)):
        lines.append("No figure was promised, so the devices were held only against each other.")
    return lines


def reasons(acceptance: Acceptance) -> list[str]:
    """Why it is no pass: a sentence for each of the first checks that decided it."""
    lines = []
    if because := acceptance.rehearsal_because:
        lines.append(f"A rehearsal cannot pass and is not to be signed: {'; '.join(because)}.")
    deciding: Status = "failed" if acceptance.verdict == "fail" else "inconclusive"
    by_name = acceptance.checks_by_name(deciding)
    by_name.pop(REAL_MODELS, None)  # the sentence on rehearsals has said it
    for first, *others in list(by_name.values())[:_MOST_REASONS]:
        place = f" ({first.where}{f', and {len(others):,} more' * bool(others)})"
        name = first.name + place * bool(first.hosts)
        lines.append(f"{deciding.capitalize()}: {name}: {first.detail.rstrip('.')}.")
    if rest := list(by_name)[_MOST_REASONS:]:
        lines.append(f"Also {deciding}: {abridge(rest)}.")
    return lines


def _is_promise(check: CheckResult) -> bool:
    return not check.hosts and check.name.startswith((PROMISE, BASELINE))


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def _capped(title: str, columns: tuple[str, ...], rows: list[tuple[str, ...]], file: str) -> Table:
    more = len(rows) - _MOST_ROWS
    return Table(title, columns, rows[:_MOST_ROWS], f"{file} has {more:,} more." * (more > 0))


def promises_table(acceptance: Acceptance) -> Table:
    rows = [
        (own.name, own.status, _percent(own.ratio), own.detail)
        for own in filter(_is_promise, acceptance.checks)
    ]
    return Table("Promised against measured", ("Figure", "Status", "Reached", "Detail"), rows)


def suspects_table(acceptance: Acceptance) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            *(own.host, "all" if own.device is None else str(own.device), own.serial or ""),
            *(own.pci_address or "", _percent(own.ratio), own.cause, own.why),
        )
        for own in acceptance.suspects
    ]
    columns = ("Host", "Device", "Serial", "PCI address", "Of peers", "Likely cause", "Evidence")
    return _capped("Suspects", columns, rows, "accept.json")


def remarks_table(acceptance: Acceptance) -> Table:
    """What did not pass, and is neither a promise nor held against a suspect."""
    rows: list[tuple[str, ...]] = [
        (own.status, own.name, own.where, own.detail)
        for status in ("failed", "inconclusive", "warning")
        for own in acceptance.checks
        if own.status == status and not (_is_promise(own) or (own.cause and own.hosts))
    ]
    return _capped("Other findings", ("Status", "Check", "Where", "Detail"), rows, "checks.csv")


def _work(figure: Figure) -> str:
    if OTHER_MODEL in figure.settings:
        return f"{figure.benchmark} as {figure.settings['model']}"
    return figure.benchmark.replace(ALL_REDUCE, "all-reduce")


def rates_table(acceptance: Acceptance) -> Table:
    rows = [
        (
            *(_work(own), own.size),
            f"{format_rate(own.rate)} {own.unit}",
            "" if own.benchmark == ALL_REDUCE else format_rate(own.rate / own.device_count),
            *map(_percent, (own.scaling_efficiency, own.communication_share)),
        )
        for own in acceptance.figures
    ]
    columns = ("Work", "Size", "Total rate", "Per device", "Scaling efficiency", "Communication")
    note = (
        "Each rate is the median member's, on made-up data. Efficiency is against one node, and "
        "for one node against one device. Communication is the share of a step that a device "
        "alone does not need. An all-reduce's rate is its bus bandwidth."
    )
    return Table("Rates", columns, rows, note)


def checks_table(acceptance: Acceptance) -> Table:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for check in acceptance.checks:
        counts[check.name][check.status] += 1
    rows = [
        (name, *(f"{own[status]:,}" if own[status] else "" for status in _STATUSES))
        for name, own in counts.items()
    ]
    return Table("All checks", ("Check", *map(str.capitalize, _STATUSES)), rows)


def inventory_table(acceptance: Acceptance) -> Table:
    hosts: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for host, node in acceptance.nodes.items():
        for part, value in _parts(node).items():
            hosts[part][value].append(host)
    rows = [
        (part, value, "all" if len(own) == len(acceptance.hosts) else compress_hosts(own))
        for part, values in hosts.items()
        for value, own in values.items()
    ]
    note = "inventory.csv lists each device with its serial number."
    return Table("Inventory", ("Part", "What", "On nodes"), rows, note)


def _parts(node: Node) -> dict[str, str]:
    ports = Counter(f"{own.gbit_per_s or 0:g} Gb/s, {own.state}" for own in node.ports)
    return {
        "devices": "{} x {}".format(*node.kind),
        "processor": node.processor,
        "memory": f"{node.memory_gb:,.0f} GiB",
        "fabric ports": "; ".join(f"{count} x {own}" for own, count in ports.items()) or "none",
        **node.versions_and_firmware,
    }


def settings_table(acceptance: Acceptance) -> Table:
    settings = {_work(own): own.settings for own in acceptance.figures}
    rows = [
        (work, ", ".join(f"{key} {format_stored_value(value)}" for key, value in own.items()))
        for work, own in settings.items()
    ]
    rows += [
        ("hosts", compress_hosts(acceptance.hosts)),
        ("command", shlex.join(acceptance.command)),
    ]
    return Table("Settings", ("Of", "Value"), rows)
