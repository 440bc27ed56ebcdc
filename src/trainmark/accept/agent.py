"""Carries out the first node's instructions on one node."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from trainmark.accept.evidence import Measurement
from trainmark.accept.jobs import MEASUREMENT_FILE, ORDER_FILE, Order
from trainmark.accept.messages import Instruction, Line, Report
from trainmark.launch.failures import decode_failure
from trainmark.masking import masked
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE, Placement

_MESSAGE_LENGTH = 500


class Crew:
    def __init__(self, order: Order, rendezvous: str, scratch: Path) -> None:
        self._order, self._folder = order, scratch / str(order.number)
        self._folder.mkdir()
        (self._folder / ORDER_FILE).write_text(order.model_dump_json(), encoding="utf-8")
        environment = _environment(order.job.device, scratch)
        environment[JOB_FOLDER_VARIABLE] = str(self._folder)
        self._ranks: list[subprocess.Popen[bytes]] = []
        for rank in range(len(order.cores)):
            command = [sys.executable, "-P", "-m", "trainmark.accept.worker"]
            with self._log(rank).open("wb") as log:
                self._ranks.append(
                    subprocess.Popen(
                        [*command, str(os.getpid()), str(rank), rendezvous],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                    )
                )

    def report(self) -> Report | None:
        """None while it is at work."""
        codes, number = [rank.poll() for rank in self._ranks], self._order.number
        if failed := [(code, rank) for rank, code in enumerate(codes) if code]:
            return Report(number=number, failure=self._failure(*min(failed)))
        if None in codes:
            return None
        if self._order.node_rank:
            return Report(number=number)
        written = (self._folder / MEASUREMENT_FILE).read_bytes()
        return Report(number=number, measurement=Measurement.model_validate_json(written))

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
        for rank in self._ranks:
            # A process that is stuck in a driver does not end.
            with suppress(subprocess.TimeoutExpired):
                rank.wait(1)

    def _log(self, rank: int) -> Path:
        return self._folder / f"log_{rank}"

    def _failure(self, code: int, rank: int) -> str:
        if code < 0:
            return f"its process was killed by {signal.Signals(-code).name}"
        reports = [path.read_bytes() for path in sorted(self._folder.glob("failure_*"))]
        if whole := [report for report in reports if report]:
            text = str(decode_failure(whole[0]))
        else:
            text = masked(self._log(rank).read_text(errors="replace"))
        if "Traceback" in text:
            text = next(line for line in reversed(text.splitlines()) if line.strip())
        return " ".join(text.split())[-_MESSAGE_LENGTH:] or f"its process ended with code {code}"


def _environment(device: int | None, scratch: Path) -> dict[str, str]:
    # Thousands of ranks must not compile into one shared home folder.
    environment = {"TRITON_CACHE_DIR": str(scratch / "triton"), **os.environ}
    environment.pop("SLURM_CPU_BIND", None)
    if device is not None:
        name = (
            "HIP_VISIBLE_DEVICES"
            if "HIP_VISIBLE_DEVICES" in environment
            else "CUDA_VISIBLE_DEVICES"
        )
        visible = environment[name].split(",") if name in environment else range(device + 1)
        environment[name] = str(visible[device]) if device < len(visible) else ""
    return environment


class Agent:
    def __init__(self, store: dist.Store, placement: Placement, scratch: Path) -> None:
        self._store, self._placement, self._scratch = store, placement, scratch
        self._line = Line(store, placement.rank // placement.local_size)
        self._waiting: dict[int, Order] = {}
        self._crews: dict[int, Crew] = {}
        #: Set once the acceptance is over.
        self.exit_code: int | None = None
        # Slurm's name for a node is the one that --exclude needs.
        self._line.announce(os.environ.get("SLURMD_NODENAME") or socket.gethostname())

    def tick(self) -> None:
        self._line.beats(1)
        for text in self._line.instructions.receive():
            self._obey(Instruction.model_validate_json(text))
        for order in list(self._waiting.values()):
            self._try_to_start(order)
        for number, crew in list(self._crews.items()):
            if report := crew.report():
                self._cancel(number)
                self._line.reports.send(report)

    def close(self) -> None:
        for number in list(self._crews):
            self._cancel(number)

    def _obey(self, instruction: Instruction) -> None:
        if instruction.start:
            self._waiting[instruction.start.number] = instruction.start
        elif instruction.cancel is not None:
            self._cancel(instruction.cancel)
        else:
            self.exit_code = instruction.exit_code

    def _cancel(self, number: int) -> None:
        self._waiting.pop(number, None)
        if crew := self._crews.pop(number, None):
            crew.kill()

    def _try_to_start(self, order: Order) -> None:
        try:
            if rendezvous := self._rendezvous(order):
                del self._waiting[order.number]
                self._crews[order.number] = Crew(order, rendezvous, self._scratch)
        except OSError as error:
            self._cancel(order.number)
            self._line.reports.send(Report(number=order.number, failure=f"cannot start: {error}"))

    def _rendezvous(self, order: Order) -> str | None:
        """None until the job's first node has said where."""
        if len(order.job.hosts) == 1:
            return f"file://{self._scratch}/store_{order.number}"
        key = f"meet/{order.number}"
        if order.node_rank == 0:
            self._store.set(key, self._free_address())
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _free_address(self) -> str:
        """On the network over which this node has reached the first."""
        first = urlsplit(self._placement.rendezvous).hostname or os.environ["MASTER_ADDR"]
        family, kind, _, _, address = socket.getaddrinfo(first, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route, socket.socket(family) as listener:
            route.connect(address)  # sends nothing
            listener.bind(("", 0))
            host = route.getsockname()[0] if self._placement.rank else first
            return f"tcp://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
