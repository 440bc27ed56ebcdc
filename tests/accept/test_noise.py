"""How often the real procedure, with its retries, tells a straggler from noise."""

from collections import Counter

import numpy as np
import pytest

from simulated_cluster import SimulatedCluster
from trainmark.accept.checks.stragglers import MOST_ATTEMPTS, standings

STRAGGLER = ("node001", 3)


def outcomes(seeds, nodes, speed=1.0, **simulation):
    """Count how acceptances end, of a cluster with 2% noise and one GPU at this speed."""
    counts = Counter()
    for seed in seeds:
        cluster = SimulatedCluster(nodes, seed=seed, **simulation)
        cluster.speeds[STRAGGLER] = speed
        acceptance = cluster.accept(each=("gpu",))
        named = [(suspect.host, suspect.device) for suspect in acceptance.suspects]
        if not named:
            counts[acceptance.verdict] += 1
        elif speed < 1 and named == [STRAGGLER]:
            counts["found"] += 1
        else:
            counts["blamed a healthy GPU"] += 1
    return counts


@pytest.mark.parametrize(
    ("nodes", "gpus"), [(1, 4), (1, 8), pytest.param(8, 8, marks=pytest.mark.system)]
)
def test_noise_alone_names_no_gpu(nodes, gpus):
    assert outcomes(range(200), nodes, gpus=gpus)["blamed a healthy GPU"] <= 1


@pytest.mark.system
@pytest.mark.parametrize("drift", [0, 0.005], ids=["steady", "drifting"])
def test_among_64_gpus_one_that_is_8_percent_slow_is_found_and_no_other(drift):
    assert outcomes(range(100), 8, drift=drift)["pass"] >= 99
    assert outcomes(range(100, 200), 8, speed=0.92, drift=drift)["found"] >= 99


@pytest.mark.system
def test_heavy_tails_mislead_no_more_often_than_the_docs_say():
    assert outcomes(range(100), 8, heavy_tails=True)["pass"] >= 98
    assert outcomes(range(100, 200), 8, speed=0.92, heavy_tails=True)["found"] >= 98


@pytest.mark.system
def test_the_bar_for_naming_a_gpu_rises_with_their_number():
    # `make perf` has a hundred trials of each.
    assert outcomes(range(2), 512) == {"pass": 2}
    assert outcomes(range(2, 4), 512, speed=0.92) == {"found": 2}


def gpus_not_cleared(speeds, seed):
    """Ask the statistic alone, since 200 whole acceptances of this size take many minutes."""
    random, attempts = np.random.default_rng(seed), []
    while len(attempts) < MOST_ATTEMPTS:
        throughputs = speeds * (1 + 0.02 * random.normal(size=len(speeds)))
        attempts.append(dict(enumerate(throughputs[:, None].tolist())))
        verdicts = {gpu: standing.verdict for gpu, standing in standings(attempts, 0.05).items()}
        if "unsure" not in verdicts.values():
            break
    return {gpu: verdict for gpu, verdict in verdicts.items() if verdict != "fine"}


@pytest.mark.system
def test_among_4096_gpus_the_statistic_finds_one_that_is_8_percent_slow_and_no_other():
    healthy, faulty = np.ones(4096), np.ones(4096)
    faulty[619] = 0.92
    assert sum(gpus_not_cleared(faulty, seed) == {619: "slow"} for seed in range(100)) >= 99
    assert sum(bool(gpus_not_cleared(healthy, seed)) for seed in range(100, 200)) <= 1
