import itertools
import math

import numpy as np
import torch
from torch.nn import functional

from trainmark.data.images.loader import Batch

COARSE_SIDE = 5


def test_resnet50_trains_in_lock_step_with_the_reference(replay_of):
    replay = replay_of("resnet50")
    answer, size = replay.answer, replay.answer["batch_size"]

    def initial_value(name, shape):
        if "running" in name:
            return torch.full(shape, float(name.endswith("running_var")))
        noise = replay.noise(name, shape)
        if len(shape) > 1:
            return noise * math.sqrt(2 / math.prod(shape[1:]))
        if name.endswith("bias"):
            return noise * 0.1
        return (1 + noise * 0.1) * (0.1 if "bn3" in name else 1)

    def micro_batch(number):
        side = replay.plan.recipe.image_size
        coarse = replay.noise(f"coarse{number}", (size, 3, COARSE_SIDE, COARSE_SIDE))
        fine = replay.noise(f"fine{number}", (size, 3, side, side))
        images = functional.interpolate(coarse, (side, side)) + 0.3 * fine
        labels = np.random.RandomState([answer["seed"], number]).randint(0, 10, size) * 100
        return Batch(images.double(), torch.from_numpy(labels))

    model = replay.start(size, initial_value).model
    # In float32, rounding flips ReLUs, and the reference differs even from itself.
    model.double()
    batches = map(micro_batch, itertools.count())

    losses = replay.train(batches)
    replay.check("losses", losses, answer["losses"], 1e-4)
    replay.check("first loss in float32", losses[0], answer["losses_in_float32"][0], 1e-4)

    found, changes = replay.changes(at_most=128), replay.arrays("changes")
    assert changes.keys() == found.keys()
    variances = {name: changes.pop(name) for name in found if name.endswith("running_var")}
    replay.check_tensors("changes", found, changes, 0.01)
    replay.check_tensors("running_var", found, variances, 0.02)

    images, labels = next(batches)
    with torch.no_grad():
        loss = functional.cross_entropy(model.eval()(images), labels).item()
    replay.check("evaluation_loss", loss, answer["evaluation_loss"], 0.01)
