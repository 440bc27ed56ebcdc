"""The messages between the first node and the others. They are JSON, in a `torch` store."""

import os
from dataclasses import replace

import torch.distributed as dist

from trainmark.accept.evidence import Measurement
from trainmark.accept.jobs import Order
from trainmark.launch.ranks import open_store
from trainmark.plan.frozen import Record
from trainmark.plan.launcher import Placement

TICK_S = 0.1


class Instruction(Record):
    start: Order | None = None
    #: The number of an order.
    cancel: int | None = None
    #: The acceptance is over.
    exit_code: int | None = None


class Report(Record):
    """A node has ended its part of an order. Only a job's first node has a measurement."""

    number: int
    failure: str = ""
    measurement: Measurement | None = None


def connect(placement: Placement) -> dist.Store:
    if placement.nodes == 1:
        return dist.HashStore()
    if placement.rendezvous == "env://" and os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # By itself, torch would wait for every node, even a dead one.
        address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        placement = replace(placement, rendezvous=address)
    return dist.PrefixStore("accept", open_store(placement))


class Channel:
    """Messages in one direction, in their order."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store, self._name = store, name
        self._sent = self._received = 0

    def send(self, message: Record) -> None:
        self._store.set(f"{self._name}/{self._sent}", message.model_dump_json())
        self._sent += 1

    @property
    def is_unread(self) -> bool:
        """Whether the last message is still waiting."""
        return self._store.check([f"{self._name}/{self._sent - 1}"])

    def receive(self) -> list[bytes]:
        messages = []
        while self._store.check([key := f"{self._name}/{self._received}"]):
            messages.append(self._store.get(key))
            self._store.delete_key(key)
            self._received += 1
        return messages


class Line:
    """All that passes between the first node and one node."""

    def __init__(self, store: dist.Store, node: int) -> None:
        self._store, self._node = store, node
        self.instructions = Channel(store, f"to/{node}")
        self.reports = Channel(store, f"from/{node}")

    def announce(self, name: str) -> None:
        self._store.set(f"name/{self._node}", name)

    def announced_name(self) -> str | None:
        key = f"name/{self._node}"
        return self._store.get(key).decode() if self._store.check([key]) else None

    def beats(self, more: int = 0) -> int:
        return self._store.add(f"beats/{self._node}", more)
