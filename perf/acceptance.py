"""Accepts simulated clusters of 512 nodes: how long judging takes, and how often it is right."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from simulated_cluster import SimulatedCluster
from trainmark.accept.report import write_acceptance
from trainmark.accept.verdict import judge

NODES, LIMIT_S, SLOW_GPU = 512, 30, ("node077", 3)


def seconds_to_judge_and_report() -> float:
    cluster = SimulatedCluster(NODES)
    cluster.speeds[SLOW_GPU] = 0.92
    cluster.accept(("bert", "resnet50", "maskrcnn"))
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        write_acceptance(judge(cluster.evidence), Path(out))
    return time.perf_counter() - started


def names_a_slow_majority(seed: int) -> bool:
    cluster = SimulatedCluster(NODES, seed=seed)
    slow = cluster.hosts[: 5 * NODES // 8]
    cluster.speeds = {(host, index): 0.92 for host in slow for index in range(cluster.gpus)}
    return {suspect.host for suspect in cluster.accept(each=("gpu",)).suspects} == set(slow)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials, seconds = parser.parse_args().trials, seconds_to_judge_and_report()
    print(f"Judging and reporting {8 * NODES:,} GPUs: {seconds:.1f} s", flush=True)
    found = rejected = majorities = 0
    for seed in range(trials):
        rejected += SimulatedCluster(NODES, seed=seed).accept().verdict != "pass"
        faulty = SimulatedCluster(NODES, seed=trials + seed)
        faulty.speeds[SLOW_GPU] = 0.92
        named = [(suspect.host, suspect.device) for suspect in faulty.accept().suspects]
        found += named == [SLOW_GPU]
        majorities += names_a_slow_majority(2 * trials + seed)
    print(f"Of {trials} trials, {found} named just the slow GPU, and {rejected} a healthy cluster.")
    print(f"{majorities} failed a slow majority, and named none of the other nodes.")
    is_unreliable = min(found, majorities) < 0.99 * trials or rejected > 0.01 * trials
    return int(seconds > LIMIT_S or is_unreliable)


if __name__ == "__main__":
    sys.exit(main())
