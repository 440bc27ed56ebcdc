"""The `doctor` task: checks each node, then compares the ranks and their links."""

import io
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainmark.data.dali import run_graph
from trainmark.errors import abridge
from trainmark.files import file_system_of
from trainmark.hardware import fabric, toolchain
from trainmark.hardware.system import versions
from trainmark.launch.inventory import describe_transport
from trainmark.launch.ranks import Ranks
from trainmark.measure import probes
from trainmark.measure.doctor import Finding, laggards
from trainmark.plan.plan import Plan
from trainmark.plan.resolve import dali_is_installed
from trainmark.wording import format_bytes

_GIB = 2**30
_SHARED_MEMORY = Path("/dev/shm")
_CORES_PER_GPU = 4
# What a quick run writes.
_LEAST_DISK_BYTES = 200_000_000
_LEAST_SHARED_GIB = 0.1


def examine(plan: Plan, ranks: Ranks, needs: dict[str, int], are_planned: bool) -> list[Finding]:
    own = [*_check_node(plan, ranks)] if ranks.local_rank == 0 else []
    if ranks.is_main:
        own.append(_check_disk(plan.options.out, needs, are_planned))
    findings = [finding for node in ranks.gather(own) for finding in node]
    hosts = ranks.gather(socket.gethostname())
    findings += _check_arithmetic(plan, ranks, hosts)
    if ranks.world_size > 1:
        findings += _check_network(plan, ranks, hosts)
    return findings


def _check_node(plan: Plan, ranks: Ranks) -> Iterator[Finding]:
    host, on_gpu, found = socket.gethostname(), ranks.device.type == "cuda", versions()

    def judge(check: str, detail: str, fix: str, warn: bool = False, fail: bool = False) -> Finding:
        status = "failed" if fail else "warning" if warn else "ok"
        return Finding(check, status, host, detail, fix if warn or fail else "")

    device = torch.cuda.get_device_name(ranks.device) if on_gpu else "the CPU"
    driver = f", driver {found['driver']}" if "driver" in found else ""
    yield judge("torch", f"{found['torch']} runs on {device}{driver}", "")
    if plan.loader == "dali":
        fault = _dali_fault(ranks.device)
        fix = "Reinstall nvidia-dali-cuda120, or use --loader torch."
        yield judge("dali", fault or "decodes a JPEG correctly", fix, fail=bool(fault))
    elif not dali_is_installed():
        yield judge(
            "dali", "not installed", "Install nvidia-dali-cuda120 for GPU decoding.", warn=True
        )

    if toolchain.runs_triton(ranks.device):
        lack = toolchain.missing()
        fix = f"Training is slower without the tuned kernels. {toolchain.FIX}"
        detail = lack or "Triton, a C compiler and Python.h are there"
        yield judge("compiler", detail, fix, warn=bool(lack))

    if _SHARED_MEMORY.exists():
        free = shutil.disk_usage(_SHARED_MEMORY).free / _GIB
        fix = f"Give /dev/shm {plan.devices} GiB or more: docker run --ipc=host, or remount it."
        yield judge(
            "shared memory",
            f"{free:,.1f} GiB free",
            fix,
            free < plan.devices,
            free < _LEAST_SHARED_GIB,
        )
    if plan.data:
        if not os.access(plan.data, os.R_OK):
            yield judge("data", f"{plan.data} cannot be read", "Mount it on this node.", fail=True)
        else:
            kind = file_system_of(plan.data)
            fix = "The rules want data on durable storage: move it to a disk."
            yield judge("data", f"{plan.data} is on {kind}", fix, warn=kind in ("tmpfs", "ramfs"))
    fix = f"Ask for {_CORES_PER_GPU} or more for each GPU, or the loader will starve it."
    yield judge(
        "cores", f"{ranks.cores} for each device", fix, on_gpu and ranks.cores < _CORES_PER_GPU
    )


def _check_disk(out: Path, needs: dict[str, int], are_planned: bool) -> Finding:
    host, folder = socket.gethostname(), next(p for p in (out, *out.parents) if p.exists())
    if not os.access(folder, os.W_OK):
        return Finding("disk", "failed", host, f"{folder} is not writable", "Choose another --out.")
    free = shutil.disk_usage(folder).free
    detail = f"{format_bytes(free)} free in {folder}"
    short = [f"{name} ({format_bytes(size)})" for name, size in needs.items() if size > free]
    if not short and free >= _LEAST_DISK_BYTES:
        return Finding("disk", "ok", host, detail)
    if short:
        detail += f", too little for the checkpoints of {abridge(short)}"
    status = "failed" if are_planned or free < _LEAST_DISK_BYTES else "warning"
    return Finding("disk", status, host, detail, "Free space there, or choose another --out.")


def _dali_fault(device: torch.device) -> str:
    def graph(encoded: Any) -> list[Any]:
        from nvidia.dali import fn

        return [fn.decoders.image(encoded, device="mixed" if device.type == "cuda" else "cpu")]

    jpeg, grey = io.BytesIO(), 120
    Image.new("RGB", (64, 64), (grey,) * 3).save(jpeg, "JPEG")
    files = [[np.frombuffer(bytearray(jpeg.getvalue()), np.uint8)]]
    try:
        ((_, (pixels,)),) = run_graph(graph, files, lambda batch: [batch], 1, 1, device, threads=1)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        return str(error).strip()[:300]
    return "" if abs(pixels.float().mean().item() - grey) < 2 else "decodes a JPEG to wrong values"


def _check_arithmetic(plan: Plan, ranks: Ranks, hosts: list[str]) -> list[Finding]:
    ranks.barrier()
    rates = ranks.gather(probes.matmul_flops(ranks.device, plan.precision) / 1e12)
    is_right = ranks.gather(probes.multiplies_correctly(ranks.device))
    names = [f"{host}, rank {rank}" for rank, host in enumerate(hosts)]
    wrong = [
        Finding("matrix multiply", "failed", name, "gives wrong products", "Replace the device.")
        for name, right in zip(names, is_right, strict=True)
        if not right
    ]
    fix = "Look for other jobs, throttling (nvidia-smi -q -d PERFORMANCE) or a lower power limit."
    unit = f"TFLOP/s in {plan.base_precision}"
    return wrong + laggards("matrix multiply", dict(zip(names, rates, strict=True)), unit, fix)


def check_fabric(plan: Plan, ranks: Ranks) -> list[Finding]:
    transport = describe_transport(ranks, plan.nodes)
    has_need = plan.nodes > 1 and ranks.device.type == "cuda" and ranks.local_rank == 0
    own = fabric_fault(fabric.network_in_use()) if has_need else None
    faults = [finding for finding in ranks.gather(own) if finding]
    return faults or [Finding("transport", "ok", "all", str(transport))]


def fabric_fault(network: str | None) -> Finding | None:
    host = socket.gethostname()
    if network is None:
        fix = "Include INIT in NCCL_DEBUG_SUBSYS, or unset it."
        return Finding("transport", "warning", host, "not checked: NCCL's log does not say", fix)
    if network != "TCP" or not (ports := fabric.active_ports()):
        return None
    status = "warning" if os.environ.get("TRAINMARK_ALLOW_TCP") == "1" else "failed"
    fix = f"{fabric.why_unused()} To measure over TCP all the same, set TRAINMARK_ALLOW_TCP=1."
    return Finding("transport", status, host, f"TCP, though {abridge(ports)} could be used", fix)


def _check_network(plan: Plan, ranks: Ranks, hosts: list[str]) -> list[Finding]:
    bandwidth = probes.all_reduce_bandwidth(ranks) / 1e9
    detail = f"{bandwidth:.3g} GB/s bus bandwidth over {ranks.world_size} ranks"
    findings = [
        Finding("all-reduce", "ok", "all", detail, "", {"all": bandwidth}, "GB/s"),
        *check_fabric(plan, ranks),
    ]
    if plan.nodes > 2:
        links = ranks.gather(probes.best_link_bandwidth(ranks, plan.devices) / 1e9)
        by_node = {f"{hosts[r]}, rank {r}": links[r] for r in range(0, len(links), plan.devices)}
        fix = "Check that node's cable, link speed, and NCCL_SOCKET_IFNAME or NCCL_IB_HCA."
        findings += laggards("link", by_node, "GB/s", fix)
    return findings
