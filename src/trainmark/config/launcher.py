"""This process's place in a job that torchrun, srun or trainmark itself started."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainmark.errors import InputError

#: Set by trainmark's own launcher: a private folder for rendezvous and the outcome.
JOB_FOLDER_VARIABLE = "_TRAINMARK_JOB_FOLDER"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    #: A `torch.distributed` init method.
    rendezvous: str = ""
    #: In rank order, where the launcher tells.
    hosts: tuple[str, ...] = ()

    def node_of(self, rank: int) -> str:
        node = rank // self.local_size
        return self.hosts[node] if node < len(self.hosts) else f"node {node}"

    @property
    def nodes(self) -> int:
        return self.world_size // self.local_size


def launched_placement(environment: Mapping[str, str] = os.environ) -> Placement | None:
    """`None` unless a launcher started this process as one of several ranks, or by torchrun."""
    try:
        # torchrun comes first: under srun, its workers share one SLURM_PROCID.
        if "RANK" in environment and "WORLD_SIZE" in environment:
            placement = _from_torchrun(environment)
        elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            placement = _from_slurm(environment)
        else:
            return None
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The launcher's variables are incomplete or malformed ({error}). "
            "Start ranks with torchrun or srun, or unset RANK and WORLD_SIZE."
        ) from None
    if placement.local_size < 1 or placement.world_size % placement.local_size:
        raise InputError(
            f"{placement.world_size} ranks are spread unevenly over the nodes. "
            "Start the same number on each."
        )
    return placement


def _from_torchrun(environment: Mapping[str, str]) -> Placement:
    rank, world_size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    if "LOCAL_WORLD_SIZE" in environment or "SLURM_STEP_TASKS_PER_NODE" not in environment:
        local_size = int(environment.get("LOCAL_WORLD_SIZE", world_size))
    else:
        local_size = _tasks_per_node(environment)
    if JOB_FOLDER_VARIABLE in environment:
        rendezvous = f"file://{environment[JOB_FOLDER_VARIABLE]}/store"
    else:
        rendezvous = "env://"
        if world_size > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
            raise KeyError("MASTER_ADDR and MASTER_PORT")
    local_rank = int(environment.get("LOCAL_RANK", rank % max(local_size, 1)))
    return Placement(rank, world_size, local_rank, local_size, rendezvous)


def _from_slurm(environment: Mapping[str, str]) -> Placement:
    hosts = expand_hosts(environment["SLURM_STEP_NODELIST"])
    host = environment.get("MASTER_ADDR") or hosts[0]
    # Differs between jobs and steps that share a node, and stays below the ephemeral ports.
    job, step = int(environment["SLURM_JOB_ID"]), int(environment.get("SLURM_STEP_ID", 0))
    port = int(environment.get("MASTER_PORT", 20000 + (job * 61 + step) % 12007))
    return Placement(
        rank=int(environment["SLURM_PROCID"]),
        world_size=int(environment["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(environment["SLURM_LOCALID"]),
        local_size=_tasks_per_node(environment),
        rendezvous=f"tcp://{host}:{port}",
        hosts=tuple(hosts),
    )


def _tasks_per_node(environment: Mapping[str, str]) -> int:
    """From a list such as `8(x4)`; 0 when the nodes differ."""
    groups = environment["SLURM_STEP_TASKS_PER_NODE"].split(",")
    counts = {int(group.partition("(")[0]) for group in groups}
    return counts.pop() if len(counts) == 1 else 0


def expand_hosts(node_list: str) -> list[str]:
    """The names in a Slurm host list; containers have no `scontrol` to ask."""
    hosts: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = (_numbers(part) if place % 2 else [part] for place, part in enumerate(parts))
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(spans: str) -> list[str]:
    bounds = (span.partition("-") for span in spans.split(","))
    return [
        str(number).zfill(len(low))
        for low, _, high in bounds
        for number in range(int(low), int(high or low) + 1)
    ]
