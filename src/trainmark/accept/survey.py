"""Describes one node: its devices, their health and arithmetic, and its ports."""

import os

import torch

from trainmark.errors import InputError
from trainmark.hardware.affinity import core_shares, move_to, pci_address
from trainmark.hardware.device import claim_device
from trainmark.hardware.health import GpuHealth, read_ports
from trainmark.hardware.system import describe_node, versions
from trainmark.measure import probes
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan
from trainmark.records.acceptance import Device, Node
from trainmark.wording import counted

#: Twice, to tell a device that is wrong from steps that never repeat.
_SEEDED_RUNS = 2


def survey(plan: Plan, asked: int | None) -> Node:
    """`plan` is for one device, and `asked` is `--devices`."""
    device, _ = claim_device(plan, Placement())
    described, is_cpu = describe_node(), device.type == "cpu"
    if is_cpu:
        wanted, devices = asked, _cpu_shares(asked or 1, described["cpu"])
    else:
        wanted = asked or (plan.platform.devices if plan.options.platform else None)
        found = torch.cuda.device_count()
        shares = core_shares(min(found, wanted or found), near_gpus=True)
        devices = [_gpu(index, cores, plan) for index, cores in enumerate(shares)]
    return Node(
        is_cpu=is_cpu,
        processor=described["cpu"],
        memory_gb=described["memory_gb"],
        versions={**versions(), "kernel": described["kernel"]},
        devices=tuple(devices),
        wanted_devices=wanted,
        ports=tuple(read_ports()),
    )


def gpu_uuids(node: Node) -> tuple[str, ...]:
    gpus = () if node.is_cpu else node.devices
    return tuple(str(torch.cuda.get_device_properties(gpu.index).uuid) for gpu in gpus)


def _cpu_shares(count: int, processor: str) -> list[Device]:
    if count > (owned := len(os.sched_getaffinity(0))):
        raise InputError(f"It has {counted(owned, 'core')} for {count} devices. Lower --devices.")
    # The order of a sum depends on the number of threads.
    torch.set_num_threads(1)
    devices, cpu = [], torch.device("cpu")
    for index, cores in enumerate(core_shares(count, near_gpus=False)):
        move_to(cores)
        devices.append(
            Device(
                index=index,
                name=f"{counted(len(cores), 'core')} of {processor}",
                cores=tuple(sorted(cores)),
                multiplies_correctly=probes.multiplies_correctly(cpu),
                seeded_outcomes=tuple(
                    probes.seeded_outcome(cpu, "fp32") for _ in range(_SEEDED_RUNS)
                ),
            )
        )
    return devices


def _gpu(index: int, cores: set[int], plan: Plan) -> Device:
    device, gpu = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    torch.cuda.set_device(device)
    precision = plan.platform.fastest_precision
    outcomes = [probes.seeded_outcome(device, precision) for _ in range(_SEEDED_RUNS)]
    return Device(
        index=index,
        name=gpu.name,
        cores=tuple(sorted(cores)),
        pci_address=pci_address(index),
        seeded_outcomes=tuple(outcomes),
        multiplies_correctly=probes.multiplies_correctly(device),
        # Straight after work, since an idle GPU may narrow its link to save power.
        **GpuHealth(str(gpu.uuid)).readings(),
    )
