"""Checks each node's readings, by themselves and against the other nodes'."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trainmark.accept.evidence import SURVEY, Evidence, Member, best_of_many, commonest
from trainmark.accept.verdicts import Finding
from trainmark.errors import abridge
from trainmark.records.acceptance import CheckResult, Device, Node, Status
from trainmark.wording import counted

_UNREAD = Finding("not checked", "it cannot be read here")
# A GPU at full load is meant to run at its power cap, and may touch its thermal target.
_HARMFUL_THROTTLING = {"hardware slowdown", "hardware thermal", "power brake"}
_IF_DIFFERENT: dict[str, Status] = {
    "driver": "failed",
    "GPU firmware": "failed",
    "adapter firmware": "failed",
    "kernel": "warning",
    "torch": "warning",
}


def health_checks(evidence: Evidence) -> Iterator[CheckResult]:
    yield from _presence(evidence)
    nodes = {host: evidence.surveys[host][-1] for host in evidence.like_hosts}
    usual = _usual_device([device for node in nodes.values() for device in node.devices])
    throttling = _throttling(evidence)
    for host, node in nodes.items():
        for before, device in zip(evidence.nodes[host].devices, node.devices, strict=False):
            member = Member((host,), device.index)
            yield _ecc(before, device).on("ECC errors", member)
            yield _rows(device).on("remapped rows", member)
            yield _pcie(device, usual).on("PCIe link", member)
            yield _nvlink(device, usual).on("NVLink", member)
            yield _power(device, usual).on("power limit", member)
            yield _throttled(device, throttling.get(member)).on("throttling", member)
    yield from _ports(evidence, nodes)
    versions = {host: node.versions_and_firmware for host, node in nodes.items()}
    for name, status in _IF_DIFFERENT.items():
        yield from _odd_ones(name, {host: own.get(name) for host, own in versions.items()}, status)


def _presence(evidence: Evidence) -> Iterator[CheckResult]:
    usual, like, surveys = (
        evidence.usual_node,
        set(evidence.like_hosts),
        evidence.by_member("survey", SURVEY),
    )
    for host in evidence.hosts:
        last = surveys[Member((host,))][-1]
        if last.node is None:
            finding = Finding("failed", last.failure, "host")
        else:
            assert usual is not None
            count, name = last.node.kind
            wanted = f"{last.node.wanted_devices or usual.kind[0]} x {usual.kind[1]}"
            finding = Finding("passed", f"{count} x {name}")
            if host not in like or last.node.kind != usual.kind:
                finding = Finding("failed", f"it has {count} x {name}, not {wanted}", "host")
        yield finding.on("devices", Member((host,)))


def _usual_device(devices: Sequence[Device]) -> Device:
    keys = ("pcie_width", "pcie_generation", "nvlinks_up", "power_limit_w")
    values = {key: best_of_many(getattr(own, key) for own in devices) for key in keys}
    return Device.model_validate({"index": 0, "name": "", **values})


def _ecc(before: Device, device: Device) -> Finding:
    if device.ecc_uncorrected is None:
        return _UNREAD
    if device.ecc_uncorrected:
        return Finding("failed", counted(device.ecc_uncorrected, "uncorrected error"), "memory")
    if (new := (device.ecc_corrected or 0) - (before.ecc_corrected or 0)) > 0:
        return Finding("warning", f"{counted(new, 'corrected error')} during the acceptance")
    return Finding("passed", "no uncorrected error since the driver was loaded")


def _rows(device: Device) -> Finding:
    if device.remapping_failed:
        return Finding("failed", "a row could not be remapped", "memory")
    if device.awaits_remapping:
        return Finding("failed", "bad memory is waiting for a reset to be replaced", "memory")
    if device.remapped_rows:
        return Finding("warning", f"{counted(device.remapped_rows, 'row')} remapped")
    return _UNREAD if device.awaits_remapping is None else Finding("passed", "none is waiting")


def _pcie(device: Device, usual: Device) -> Finding:
    if not (device.pcie_width and device.pcie_generation):
        return _UNREAD
    found = f"generation {device.pcie_generation}, x{device.pcie_width}"
    width = max(device.pcie_widest or 0, usual.pcie_width or 0)
    if device.pcie_width < width or device.pcie_generation < (usual.pcie_generation or 0):
        return Finding("failed", f"{found}, not {usual.pcie_generation}, x{width}", "link")
    return Finding("passed", found)


def _nvlink(device: Device, usual: Device) -> Finding:
    if not usual.nvlinks_up or device.nvlinks_up is None:
        return Finding("not checked", "there is none, or it cannot be read here")
    if device.nvlinks_up < usual.nvlinks_up:
        return Finding("failed", f"{device.nvlinks_up} of {usual.nvlinks_up} links are up", "link")
    return Finding("passed", f"{device.nvlinks_up} links are up")


def _power(device: Device, usual: Device) -> Finding:
    if not (device.power_limit_w and usual.power_limit_w):
        return _UNREAD
    if device.power_limit_w < usual.power_limit_w:
        lower = f"{device.power_limit_w:g} W, where others have {usual.power_limit_w:g}"
        return Finding("failed", lower, "power")
    return Finding("passed", f"{device.power_limit_w:g} W")


def _throttling(evidence: Evidence) -> dict[Member, set[str]]:
    """From each measurement that has a reading of all its devices."""
    reasons: dict[Member, set[str]] = {}
    for own in evidence.measurements:
        if len(own.readings) == own.device_count:
            per_node = own.device_count // len(own.hosts)
            for place, readings in enumerate(own.readings):
                node, index = divmod(place, per_node)
                member = Member((own.hosts[node],), index if own.device is None else own.device)
                reasons.setdefault(member, set()).update(readings.throttled_by)
    return reasons


def _throttled(device: Device, reasons: set[str] | None) -> Finding:
    if reasons is None or not device.shows_throttling:
        return _UNREAD
    if harmful := reasons & _HARMFUL_THROTTLING:
        is_hot = "hardware thermal" in harmful
        return Finding("failed", f"by {_set_of(harmful)}", "temperature" if is_hot else "power")
    if "thermal" in reasons:
        return Finding("warning", "it reached its temperature limit")
    return Finding("passed", "only by its power cap" if reasons else "none")


def _ports(evidence: Evidence, nodes: dict[str, Node]) -> Iterator[CheckResult]:
    # By rate and not by name, since like adapters are not always numbered alike.
    active = {
        host: tuple(
            sorted(
                (own.gbit_per_s or 0 for own in node.ports if own.state == "ACTIVE"), reverse=True
            )
        )
        for host, node in nodes.items()
    }
    best = best_of_many((sum(rates), rates) for rates in active.values())
    usual = best[1] if best else ()
    for host, node in nodes.items():
        found = _describe_rates(active[host])
        idle = [f"{own.name} is {own.state}" for own in node.ports if own.state != "ACTIVE"]
        errors = sum(own.link_errors or 0 for own in node.ports)
        errors -= sum(own.link_errors or 0 for own in evidence.nodes[host].ports)
        if len(active[host]) < len(usual) or sum(active[host]) < sum(usual):
            detail = "; ".join([f"{found}, where others have {_describe_rates(usual)}", *idle])
            finding = Finding("failed", detail, "link")
        elif not node.ports:
            finding = Finding("not checked", "no InfiniBand or RoCE adapter is visible")
        elif not active[host]:
            finding = Finding("warning", abridge(idle))
        elif errors > 0:
            finding = Finding("warning", f"{counted(errors, 'link error')} during the acceptance")
        else:
            finding = Finding("passed", "; ".join([found, *idle]))
        yield finding.on("InfiniBand ports", Member((host,)))


def _describe_rates(rates: Sequence[float]) -> str:
    counts = Counter(rates)
    return ", ".join(f"{count} at {rate:g} Gb/s" for rate, count in counts.items()) or "none active"


def _set_of(values: Iterable[str | None]) -> str | None:
    return ", ".join(sorted(set(filter(None, values)))) or None


def _odd_ones(name: str, versions: dict[str, str | None], status: Status) -> Iterator[CheckResult]:
    usual = commonest(versions.values())
    for host, found in versions.items():
        if found is None:
            finding = _UNREAD
        elif found == usual:
            finding = Finding("passed", found)
        else:
            finding = Finding(status, f"{found}, where others have {usual}", "software")
        yield finding.on(name, Member((host,)))
