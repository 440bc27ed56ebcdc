"""The judgements on throughputs, on seeded random inputs whose truth is known."""

import random

import pytest

from trainmark.records.statistics import (
    find_stragglers,
    ratios_to_peers,
    scaling_efficiency,
    slowdown,
    spread,
)


@pytest.fixture
def draws():
    """Two hundred seeded generators, each for one case."""
    return [random.Random(seed) for seed in range(200)]


def noisy(draw, level, count):
    return [level * draw.uniform(0.99, 1.01) for _ in range(count)]


def test_scaling_efficiency_is_the_throughput_that_each_device_keeps(draws):
    for draw in draws:
        few, many = sorted(draw.sample(range(1, 4096), 2))
        per_device, kept = draw.uniform(1, 1e4), draw.uniform(0.1, 1.2)
        speed_up = (many * per_device * kept) / (few * per_device)
        assert scaling_efficiency(speed_up, many, few) == pytest.approx(kept)


def test_up_to_half_of_the_ranks_are_found_as_stragglers_and_no_others(draws):
    for draw in draws:
        count = draw.randint(2, 64)
        throughputs = dict(enumerate(noisy(draw, 10 ** draw.uniform(-3, 6), count)))
        slowed = draw.sample(range(count), draw.randint(0, count // 2))
        factor = draw.uniform(0.05, 0.8)
        for rank in slowed:
            throughputs[rank] *= factor
        expected = dict.fromkeys(slowed, factor)
        assert find_stragglers(throughputs) == pytest.approx(expected, rel=0.021)


def test_one_fast_rank_among_three_makes_no_stragglers_of_the_others():
    assert find_stragglers({"a": 100, "b": 200, "c": 100}) == {}


def test_the_tolerance_decides_what_a_straggler_is():
    assert find_stragglers({"a": 100, "b": 90}) == {}
    assert find_stragglers({"a": 100, "b": 90}, tolerance=0.05) == {"b": 0.9}


def test_ranks_that_all_took_no_step_are_level():
    assert ratios_to_peers({0: 0, 1: 0}) == {0: 1, 1: 1}


def test_a_drop_that_lasts_is_a_slowdown_of_its_size_even_if_it_passes(draws):
    for draw in draws:
        drop = draw.uniform(0.05, 0.9)
        before, after = noisy(draw, 100, draw.randint(4, 30)), noisy(draw, 100, draw.randint(0, 9))
        during = noisy(draw, 100 * (1 - drop), draw.randint(2, 30))
        assert slowdown(before + during + after) == pytest.approx(drop, abs=0.02)


def test_one_hiccup_is_no_slowdown(draws):
    for draw in draws:
        repeats = noisy(draw, 100, draw.randint(6, 60))
        repeats[draw.randrange(len(repeats))] *= draw.choice([0.01, 0.5, 3])
        assert 0 <= slowdown(repeats) < 0.02


def test_too_few_repeats_give_no_figure():
    assert slowdown([100, 100, 100, 50, 50]) is None
    assert spread([100]) is None
    assert spread([90, 100, 120]) == pytest.approx(0.3)
