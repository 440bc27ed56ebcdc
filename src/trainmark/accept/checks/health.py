"""Checks each node's readings, by themselves and against the other nodes'."""

from collections import Counter
from collections.abc import Iterator, Sequence

from trainmark.accept.evidence import (
    SURVEY,
    ClusterEvidence,
    DeviceGroup,
    Judgement,
    best_of_many,
    commonest,
)
from trainmark.errors import abridge
from trainmark.records.acceptance import CheckResult, Device, Node, Status
from trainmark.wording import counted

_UNREAD = Judgement("not checked", "it cannot be read here")
# A GPU at full load is meant to run at its power cap, and may touch its thermal target.
_HARMFUL_THROTTLING = {"hardware slowdown", "hardware thermal", "power brake"}
#: What a node gets whose version differs from the others'.
_IF_DIFFERENT: dict[str, Status] = {
    "driver": "failed",
    "GPU firmware": "failed",
    "adapter firmware": "failed",
    "kernel": "warning",
    "torch": "warning",
}


def check_devices_present(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require each node to answer to the end, and to have the same devices as the others."""
    usual = evidence.usual_node
    like_hosts = set(evidence.like_hosts)
    surveys = evidence.by_group("survey", SURVEY)
    for host in evidence.hosts:
        group = DeviceGroup((host,))
        last = surveys[group][-1]
        if last.node is None:
            yield Judgement("failed", last.failure, "host").as_result("devices", group)
            continue
        assert usual is not None
        found = f"{len(last.node.devices)} x {last.node.device_model}"
        if host in like_hosts and last.node.kind == usual.kind:
            judgement = Judgement("passed", found)
        else:
            wanted = f"{last.node.wanted_devices or len(usual.devices)} x {usual.device_model}"
            judgement = Judgement("failed", f"it has {found}, not {wanted}", "host")
        yield judgement.as_result("devices", group)


def check_gpus(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Judge each GPU's memory, links, power limit and throttling."""
    first_surveys, last_surveys = evidence.nodes, _last_surveys(evidence)
    best = _best_device([device for node in last_surveys.values() for device in node.devices])
    throttling = _throttling_reasons(evidence)
    for host, node in last_surveys.items():
        for before, device in zip(first_surveys[host].devices, node.devices, strict=False):
            gpu = DeviceGroup((host,), device.index)
            yield _judge_ecc(before, device).as_result("ECC errors", gpu)
            yield _judge_rows(device).as_result("remapped rows", gpu)
            yield _judge_pcie(device, best).as_result("PCIe link", gpu)
            yield _judge_nvlink(device, best).as_result("NVLink", gpu)
            yield _judge_power_limit(device, best).as_result("power limit", gpu)
            yield _judge_throttling(device, throttling.get(gpu)).as_result("throttling", gpu)


def _last_surveys(evidence: ClusterEvidence) -> dict[str, Node]:
    return {host: evidence.surveys[host][-1] for host in evidence.like_hosts}


def _best_device(devices: Sequence[Device]) -> Device:
    """Make up a device with the best links and power limit that a quorum has."""
    return Device(
        index=0,
        name="",
        pcie_width=best_of_many(device.pcie_width for device in devices),
        pcie_generation=best_of_many(device.pcie_generation for device in devices),
        nvlinks_up=best_of_many(device.nvlinks_up for device in devices),
        power_limit_w=best_of_many(device.power_limit_w for device in devices),
    )


def _judge_ecc(before: Device, device: Device) -> Judgement:
    if device.ecc_uncorrected is None:
        return _UNREAD
    if device.ecc_uncorrected:
        return Judgement("failed", counted(device.ecc_uncorrected, "uncorrected error"), "memory")
    new_errors = (device.ecc_corrected or 0) - (before.ecc_corrected or 0)
    if new_errors > 0:
        detail = f"{counted(new_errors, 'corrected error')} during the acceptance"
        return Judgement("warning", detail)
    return Judgement("passed", "no uncorrected error since the driver was loaded")


def _judge_rows(device: Device) -> Judgement:
    if device.remapping_failed:
        return Judgement("failed", "a row could not be remapped", "memory")
    if device.awaits_remapping:
        return Judgement("failed", "bad memory is waiting for a reset to be replaced", "memory")
    if device.remapped_rows:
        return Judgement("warning", f"{counted(device.remapped_rows, 'row')} remapped")
    return _UNREAD if device.awaits_remapping is None else Judgement("passed", "none is waiting")


def _judge_pcie(device: Device, best: Device) -> Judgement:
    if not (device.pcie_width and device.pcie_generation):
        return _UNREAD
    found = f"generation {device.pcie_generation}, x{device.pcie_width}"
    width = max(device.pcie_widest or 0, best.pcie_width or 0)
    if device.pcie_width < width or device.pcie_generation < (best.pcie_generation or 0):
        return Judgement("failed", f"{found}, not {best.pcie_generation}, x{width}", "link")
    return Judgement("passed", found)


def _judge_nvlink(device: Device, best: Device) -> Judgement:
    if not best.nvlinks_up or device.nvlinks_up is None:
        return Judgement("not checked", "there is none, or it cannot be read here")
    if device.nvlinks_up < best.nvlinks_up:
        return Judgement("failed", f"{device.nvlinks_up} of {best.nvlinks_up} links are up", "link")
    return Judgement("passed", f"{device.nvlinks_up} links are up")


def _judge_power_limit(device: Device, best: Device) -> Judgement:
    if not (device.power_limit_w and best.power_limit_w):
        return _UNREAD
    if device.power_limit_w < best.power_limit_w:
        detail = f"{device.power_limit_w:g} W, where others have {best.power_limit_w:g}"
        return Judgement("failed", detail, "power")
    return Judgement("passed", f"{device.power_limit_w:g} W")


def _throttling_reasons(evidence: ClusterEvidence) -> dict[DeviceGroup, set[str]]:
    """Collect what throttled each GPU, from each job that has a reading of all its GPUs."""
    reasons: dict[DeviceGroup, set[str]] = {}
    for result in evidence.results:
        if len(result.gpu_readings) != result.device_count:
            continue
        per_node = result.device_count // len(result.hosts)
        for rank, readings in enumerate(result.gpu_readings):
            node, local_rank = divmod(rank, per_node)
            index = local_rank if result.device is None else result.device
            gpu = DeviceGroup((result.hosts[node],), index)
            reasons.setdefault(gpu, set()).update(readings.throttled_by)
    return reasons


def _judge_throttling(device: Device, reasons: set[str] | None) -> Judgement:
    if reasons is None or not device.shows_throttling:
        return _UNREAD
    if harmful := sorted(reasons & _HARMFUL_THROTTLING):
        is_hot = "hardware thermal" in harmful
        return Judgement("failed", f"by {', '.join(harmful)}", "temperature" if is_hot else "power")
    if "thermal" in reasons:
        return Judgement("warning", "it reached its temperature limit")
    return Judgement("passed", "only by its power cap" if reasons else "none")


def check_ports(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Require each node's active ports to be as many and as fast as the best nodes'."""
    first_surveys, last_surveys = evidence.nodes, _last_surveys(evidence)
    # They are compared by speed and not by name, since like adapters are not always numbered alike.
    speeds = [_active_speeds(node) for node in last_surveys.values()]
    _, best = best_of_many((sum(of_node), of_node) for of_node in speeds) or (0, ())
    for host, node in last_surveys.items():
        judgement = _judge_ports(first_surveys[host], node, best)
        yield judgement.as_result("InfiniBand ports", DeviceGroup((host,)))


def _active_speeds(node: Node) -> tuple[float, ...]:
    speeds = (port.gbit_per_s or 0 for port in node.ports if port.state == "ACTIVE")
    return tuple(sorted(speeds, reverse=True))


def _link_errors(node: Node) -> int:
    return sum(port.link_errors or 0 for port in node.ports)


def _judge_ports(before: Node, node: Node, best: Sequence[float]) -> Judgement:
    speeds = _active_speeds(node)
    found = _describe_speeds(speeds)
    idle = [f"{port.name} is {port.state}" for port in node.ports if port.state != "ACTIVE"]
    if len(speeds) < len(best) or sum(speeds) < sum(best):
        detail = "; ".join([f"{found}, where others have {_describe_speeds(best)}", *idle])
        return Judgement("failed", detail, "link")
    if not node.ports:
        return Judgement("not checked", "no InfiniBand or RoCE adapter is visible")
    if not speeds:
        return Judgement("warning", abridge(idle))
    new_errors = _link_errors(node) - _link_errors(before)
    if new_errors > 0:
        return Judgement("warning", f"{counted(new_errors, 'link error')} during the acceptance")
    return Judgement("passed", "; ".join([found, *idle]))


def _describe_speeds(speeds: Sequence[float]) -> str:
    parts = [f"{count} at {speed:g} Gb/s" for speed, count in Counter(speeds).items()]
    return ", ".join(parts) or "none active"


def check_versions(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Find each node whose driver, firmware, kernel or torch is not the commonest."""
    by_host = {host: node.versions_and_firmware for host, node in _last_surveys(evidence).items()}
    for name, status in _IF_DIFFERENT.items():
        usual = commonest(versions.get(name) for versions in by_host.values())
        for host, versions in by_host.items():
            found = versions.get(name)
            if found is None:
                judgement = _UNREAD
            elif found == usual:
                judgement = Judgement("passed", found)
            else:
                judgement = Judgement(status, f"{found}, where others have {usual}", "software")
            yield judgement.as_result(name, DeviceGroup((host,)))


def check_transport(evidence: ClusterEvidence) -> Iterator[CheckResult]:
    """Fail once for each transport that NCCL should not have taken, such as TCP past InfiniBand."""
    faulty = (result for result in evidence.results if result.transport_fault)
    faults = {result.transport: result.transport_fault for result in faulty}
    for fault in faults.values():
        yield Judgement("failed", fault).as_result("transport")
