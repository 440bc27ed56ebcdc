"""Runs trainmark and a baseline in turns, and prints medians, spread and ratios.

Usage: python perf/compare.py [--rounds N] [NAME ...]

Each side has its own process, which is frozen while the other runs, loader workers included.
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import inputs
from setting import FLOPS_PER_IMAGE, Setting

from trainmark.cli.command import table
from trainmark.plan.detection import detect_platform, usable_cores


class Comparison(NamedTuple):
    title: str
    unit: str
    #: Batch, and steps in a round.
    cpu: tuple[int, int]
    cuda: tuple[int, int]
    by_cpu_time: bool = False


COMPARISONS = {
    "resnet": Comparison("ResNet-50 training from JPEGs", "images/s", (16, 2), (96, 30)),
    "ceiling": Comparison("The same, and its arithmetic alone", "images/s", (16, 2), (96, 30)),
    "bert": Comparison("BERT-base pretraining", "sequences/s", (4, 4), (12, 24)),
    "bert_rows": Comparison("The same, plain, on rows of 256", "sequences/s", (4, 4), (12, 24)),
    "squad": Comparison("BERT-base on SQuAD", "sequences/s", (8, 3), (16, 24)),
    "maskrcnn": Comparison("Mask R-CNN step", "images/s", (1, 1), (2, 16)),
    "llama": Comparison("Llama of 150 million weights", "sequences/s", (1, 2), (2, 8)),
    "lora": Comparison("LoRA on a Llama 2 of 170 million", "sequences/s", (1, 2), (2, 8)),
    "loading": Comparison("Image loading", "images/CPU s", (32, 32), (128, 48), by_cpu_time=True),
    "scoring": Comparison("COCO scoring", "sets/s", (1, 1), (1, 1)),
    "overhead": Comparison("A tiny step: real loop, bare loop", "steps/s", (1, 300), (1, 300)),
}


def group_cpu_seconds(group: int) -> float:
    ticks = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = stat.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        ticks += (int(fields[11]) + int(fields[12])) * (int(fields[2]) == group)
    return ticks / os.sysconf("SC_CLK_TCK")


def serve(side: str, name: str, setting: Setting, pipe: Connection) -> None:
    os.setpgid(0, 0)
    import torch

    multiprocessing.set_start_method("fork", force=True)
    work = getattr(importlib.import_module(side), name)(setting)
    while pipe.recv():
        cpu_s, started = group_cpu_seconds(os.getpid()), time.perf_counter()
        work()
        if setting.device == "cuda":
            torch.cuda.synchronize()
        pipe.send((time.perf_counter() - started, group_cpu_seconds(os.getpid()) - cpu_s))


class Side:
    def __init__(self, side: str, name: str, setting: Setting) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(side, name, setting, theirs))
        self._process.start()
        theirs.close()

    def round(self) -> tuple[float, float]:
        self.signal(signal.SIGCONT)
        self._pipe.send(True)
        seconds = self._pipe.recv()
        self.signal(signal.SIGSTOP)
        return seconds

    def signal(self, number: int) -> None:
        try:
            os.killpg(self._process.pid, number)
        except ProcessLookupError:
            os.kill(self._process.pid, number)  # it has not made its group yet


def compare(name: str, setting: Setting, rounds: int) -> list[list[float]]:
    """Each side's rate in each round, after one untimed round."""
    sides = []
    try:
        for side in ("ours", "baselines"):
            sides.append(Side(side, name, setting))
            sides[-1].round()
        times = [
            [side.round()[COMPARISONS[name].by_cpu_time] for side in sides] for _ in range(rounds)
        ]
    finally:
        for side in sides:
            side.signal(signal.SIGKILL)
    return [
        [setting.batch * setting.steps / seconds for seconds in side]
        for side in zip(*times, strict=True)
    ]


def summary(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(COMPARISONS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, platform = parser.parse_args(), detect_platform()
    rows, medians = [("work", "unit", "trainmark", "baseline", "ratio")], {}
    with tempfile.TemporaryDirectory() as folder:
        inputs.write_jpegs(Path(folder))
        inputs.write_coco(Path(folder))
        shared = (
            Path(folder),
            platform.accelerator,
            platform.fastest_precision,
            min(16, usable_cores()),
        )
        for name in arguments.names or COMPARISONS:
            comparison = COMPARISONS[name]
            ours, theirs = compare(
                name, Setting(*shared, *getattr(comparison, platform.accelerator)), arguments.rounds
            )
            ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
            rows.append((comparison.title, comparison.unit, *map(summary, (ours, theirs, ratios))))
            medians[name] = (
                statistics.median(theirs),
                statistics.median(
                    1 / one - 1 / other for one, other in zip(ours, theirs, strict=True)
                ),
            )
            print(table(rows[-1:]), file=sys.stderr)
    print(f"{platform.name}, {usable_cores()} cores, {platform.fastest_precision}; median (range)")
    print(table(rows))
    if "ceiling" in medians:
        print(f"Matrix multiply: {medians['ceiling'][0] * FLOPS_PER_IMAGE / 1e9:,.0f} GFLOP/s")
    if "overhead" in medians:
        print(f"Timing, logging and telemetry cost {medians['overhead'][1] * 1000:.2f} ms a step")


if __name__ == "__main__":
    main()
