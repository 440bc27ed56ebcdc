"""How often the real procedure, with its retries, tells a straggler from noise."""

from collections import Counter

import pytest

from simulated_cluster import SimulatedCluster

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
