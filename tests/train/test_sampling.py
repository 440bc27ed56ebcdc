import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trainmark.data.sampling import SampleOrder, evaluation_batches

small = st.integers(1, 9)


def stream(samples, batch, world, count, method, *arguments):
    orders = [SampleOrder(samples, batch, rank, world, seed=7) for rank in range(world)]
    numbers = range(-(-count // (batch * world)))
    batches = [getattr(order, method)(n, *arguments) for n in numbers for order in orders]
    assert {len(item) for item in batches} == {batch}
    return np.concatenate(batches)[:count]


@given(st.integers(1, 120), small, small)
def test_each_epoch_is_a_new_permutation_of_the_whole_set(samples, batch, world):
    epochs = stream(samples, batch, world, 3 * samples, "indices").reshape(3, samples)
    assert (np.sort(epochs) == np.arange(samples)).all()
    assert samples < 10 or len({tuple(epoch) for epoch in epochs}) == 3


@given(small, small)
def test_samples_and_their_draws_do_not_depend_on_the_split(batch, world):
    assert (stream(97, batch, world, 200, "indices") == stream(97, 1, 1, 200, "indices")).all()
    draws = stream(97, batch, world, 200, "uniforms", 3)
    assert (draws == stream(97, 1, 1, 200, "uniforms", 3)).all()
    assert len(np.unique(draws)) == 600


@given(st.integers(1, 120), small, small)
def test_evaluation_covers_each_sample_once(samples, batch, world):
    batches = [b for rank in range(world) for b in evaluation_batches(samples, batch, rank, world)]
    assert sorted(np.concatenate(batches)) == list(range(samples))
    assert all(0 < len(item) <= batch for item in batches)
