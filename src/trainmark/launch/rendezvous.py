"""Where the ranks meet. A roll call names any that do not arrive."""

import os
import socket
import time
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

from trainmark.errors import InputError, RunError, abridge
from trainmark.plan.launcher import Placement

_WAIT_VARIABLE, _DEFAULT_WAIT_S = "TRAINMARK_RENDEZVOUS_S", 180


def wait_s() -> int:
    text = os.environ.get(_WAIT_VARIABLE) or str(_DEFAULT_WAIT_S)
    if not text.isdecimal():
        raise InputError(f"{_WAIT_VARIABLE} is {text}. Set it to a number of seconds.")
    return int(text)


def open_store(placement: Placement) -> dist.Store:
    timeout, address = timedelta(seconds=wait_s()), urlsplit(placement.rendezvous)
    try:
        if address.hostname and address.port:
            is_host = placement.rank == 0
            return dist.TCPStore(
                address.hostname, address.port, None, is_host, timeout, wait_for_workers=False
            )
        meeting = dist.rendezvous(
            placement.rendezvous, placement.rank, placement.world_size, timeout=timeout
        )
        store: dist.Store = next(meeting)[0]
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"Rank {placement.rank} on {socket.gethostname()} could not meet the others at "
            f"{placement.rendezvous}: {str(error).splitlines()[0]} Check that this node can reach "
            "the first, or set MASTER_ADDR and MASTER_PORT."
        ) from None
    return store


def roll_call(store: dist.Store, placement: Placement) -> None:
    store.set(f"here/{placement.rank}", "")
    store.add("here", 1)
    deadline = time.monotonic() + wait_s()
    while store.add("here", 0) < placement.world_size:
        # All give up together, so that none is still calling when rank 0 closes the store.
        if time.monotonic() > deadline or store.check(["given_up"]):
            store.set("given_up", "")
            absent = [r for r in range(placement.world_size) if not store.check([f"here/{r}"])]
            nodes = dict.fromkeys(placement.node_of(rank) for rank in absent)
            raise RunError(
                f"{'Rank' if len(absent) == 1 else 'Ranks'} {abridge(absent)} on {abridge(nodes)} "
                f"did not arrive in {wait_s()} s. Check that every rank started and can reach "
                f"the first node, or raise {_WAIT_VARIABLE}."
            )
        time.sleep(0.05)
