import math
from contextlib import closing

import numpy as np
import torch

#: The reference's name for each part of the loss.
REFERENCE_NAMES = {
    "class": "loss_classifier",
    "box": "loss_box_reg",
    "mask": "loss_mask",
    "objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
}
#: These jump when one proposal crosses a threshold, so later steps are judged by the whole loss.
SUMS_OVER_PROPOSALS = ("loss_classifier", "loss_box_reg")


def fixed_keys(shape, device):
    """Stands in for `torch.rand`, so that the same anchors are sampled as in the reference."""
    return (torch.arange(shape[-1], device=device) * 40503 % 65537 / 65537).expand(shape)


def test_maskrcnn_trains_in_lock_step_with_the_reference(replay_of, monkeypatch):
    replay = replay_of("maskrcnn")
    answer, size = replay.answer, len(replay.answer["batches"][0]["images"])

    def initial_value(name, shape):
        noise = replay.noise(name, shape)
        if len(shape) > 1:
            return noise / math.sqrt(math.prod(shape[1:])) / (5 if "bbox_pred" in name else 1)
        if name.endswith(("bias", "running_mean")):
            return noise * 0.1
        if name == "backbone.bn1.weight":
            return (1 + 0.1 * noise) / 32
        return (1 + 0.1 * noise) * (0.5 if name.endswith("bn3.weight") else 1)

    def images_and_flips(step):
        batch = answer["batches"][step]
        return np.array(batch["images"]), np.array(batch["flips"], np.int32)

    trainer = replay.start(size, initial_value, data=replay.folder / "coco")
    workload, parts = trainer.workload, []
    workload.open_data()
    loader = workload.loader(workload.data.train)
    trainer.model.register_forward_hook(
        lambda model, inputs, losses: parts.append(
            {REFERENCE_NAMES[name]: loss.item() for name, loss in losses.items()}
        )
    )
    monkeypatch.setattr(torch, "rand", fixed_keys)
    with closing(loader.load(images_and_flips, range(replay.steps), size)) as batches:
        losses = replay.train(batches)

    # The wide limits allow for the mask targets, which are sampled from a canvas.
    replay.check("losses", losses, answer["losses"], 0.02)
    assert parts[0].keys() == answer["parts"][0].keys()
    for name in parts[0]:
        found, expected = ([step[name] for step in steps] for steps in (parts, answer["parts"]))
        replay.check(f"first {name}", found[0], expected[0], 2e-3 if name == "loss_mask" else 2e-5)
        if name in SUMS_OVER_PROPOSALS:
            shifted = np.add(answer["losses"], found) - expected
            replay.check(f"{name}, as a share of the loss", shifted, answer["losses"], 0.02)
        else:
            replay.check(name, found, expected, 0.02)
    changes = replay.arrays("changes")
    assert changes.keys() == replay.parameter_names()
    replay.check_tensors("changes", replay.changes(at_most=251), changes, 0.1)
