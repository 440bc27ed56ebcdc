"""Carries out the first node's instructions on one node."""

import os
import socket
from pathlib import Path
from urllib.parse import urlsplit

import torch.distributed as dist

from trainmark.accept.jobs import Order
from trainmark.accept.messages import Instruction, Line, Report
from trainmark.accept.processes import Crew
from trainmark.plan.launcher import Placement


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
