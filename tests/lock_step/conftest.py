"""Replays steps that MLPerf's references took. Each set's SOURCE.md gives its form and limits."""

import json
import zlib

import numpy as np
import pytest
import torch

from support import shared_data
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.workload import make_workload

#: The references' schedules are calculated in float32.
LEARNING_RATE_LIMIT = 1e-5


class Replay:
    def __init__(self, benchmark):
        self.benchmark, self.folder = benchmark, shared_data(f"lock-step/{benchmark}")
        self.answer = json.loads((self.folder / "answer.json").read_text())
        self.steps = len(self.answer["losses"])

    def arrays(self, name):
        with np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def noise(self, name, shape):
        random = np.random.RandomState([self.answer["seed"], zlib.crc32(name.encode())])
        return torch.from_numpy(random.standard_normal(tuple(shape)).astype(np.float32))

    def start(self, batch_size, initial_value=None, settings=None, **options):
        """A warmed-up trainer. `initial_value(name, shape)` replaces the workload's weights."""
        options = Options(
            platform="CPU",
            loader="torch",
            workers=0,
            kernels="plain",
            batch_size=batch_size,
            global_batch_size=self.answer.get("global_batch_size", batch_size),
            settings={**(settings or {}), **self.answer["settings"]},
            **options,
        )
        self.plan = resolve(self.benchmark, options)
        ranks = Ranks(Placement(), torch.device("cpu"))
        self.trainer = Trainer(make_workload(self.plan, ranks, seed=0))
        if initial_value:
            for name, tensor in self._tensors().items():
                tensor.copy_(initial_value(name, tensor.shape))
        # Taken before the warm-up, which must leave no trace.
        self._initial = {name: tensor.clone() for name, tensor in self._tensors().items()}
        self.trainer.warm_up()
        return self.trainer

    def _tensors(self):
        tensors = self.trainer.model.state_dict().items()
        return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}

    def train(self, micro_batches):
        """Takes the steps as the loop does, checks any learning rates, and returns the losses."""
        trainer, accumulation = self.trainer, self.plan.accumulation
        schedule = self.plan.schedule(self.plan.recipe.train_samples)
        losses, learning_rates = [], []
        for step in range(self.steps):
            learning_rate = trainer.workload.adjust_optimizer(trainer.optimizer, step, schedule)
            shares = [
                trainer.accumulate(next(micro_batches), is_last=number == accumulation)
                for number in range(1, accumulation + 1)
            ]
            trainer.update()
            learning_rates.append(learning_rate)
            losses.append(sum(shares).item())
        if "rates" in self.answer:
            self.check("rates", learning_rates, self.answer["rates"], LEARNING_RATE_LIMIT)
        return losses

    def loss_after(self, micro_batches):
        """The mean loss of the next global batch, without an update."""
        passes = range(self.plan.accumulation)
        return sum(self.trainer.forward(next(micro_batches), is_last=True).item() for _ in passes)

    def changes(self, at_most=None):
        """Final minus initial, flattened, at a stride that leaves `at_most` values of each."""
        changes = {}
        for name, final in self._tensors().items():
            change = (final.double() - self._initial[name].double()).flatten().numpy()
            changes[name] = change[:: -(-len(change) // at_most)] if at_most else change
        return changes

    def parameter_names(self):
        return {name for name, _ in self.trainer.model.named_parameters()}

    def check(self, what, found, expected, limit):
        """Each value is within the relative `limit`."""
        found, expected = np.atleast_1d(found), np.atleast_1d(expected)
        np.testing.assert_allclose(found, expected, limit, equal_nan=False, err_msg=what)
        print(f"{self.benchmark}, {what}: {max(map(relative_error, found, expected)):.1e}")

    def check_tensors(self, what, found, expected, limit):
        """Each of the expected tensors is within the relative `limit`, by norm."""
        errors = {name: relative_error(found[name], change) for name, change in expected.items()}
        beyond = {name: error for name, error in errors.items() if not error <= limit}
        assert not beyond, f"{what} beyond {limit}: {beyond}"
        print(f"{self.benchmark}, {what}: {max(errors.values()):.1e}")


def relative_error(found, expected):
    """What the reference leaves at zero, such as the change of a frozen layer, must be zero."""
    assert found.size == expected.size
    distance, norm = np.linalg.norm(found - expected.flatten()), np.linalg.norm(expected)
    if norm == 0:
        return 0.0 if distance == 0 else np.inf
    return float(distance / norm)


@pytest.fixture
def replay_of():
    """With `pytest -s`, a replay shows its worst error of each kind."""
    return Replay
