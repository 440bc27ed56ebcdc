"""The processes of one order on one node. Each job gets new ones, so that no fault carries over."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from trainmark.accept.evidence import Measurement
from trainmark.accept.jobs import MEASUREMENT_FILE, ORDER_FILE, Order
from trainmark.accept.messages import Report
from trainmark.launch.failures import decode_failure
from trainmark.masking import masked
from trainmark.plan.launcher import JOB_FOLDER_VARIABLE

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
