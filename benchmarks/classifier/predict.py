"""Classifies one picture."""

from pathlib import Path

import numpy as np
import torch
import torchvision

from trainmark.benchmarks.classifier.train import Classifier
from trainmark.data.images.imagenet import imagenet_synsets
from trainmark.data.images.loader import read_decoded
from trainmark.data.images.sets import FileSet
from trainmark.data.images.transform import DEVIATION, MEAN, Transform
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan
from trainmark.train.workload import make_workload


def predict(plan: Plan, picture: Path) -> tuple[str, float]:
    """Return the picture's likeliest class and its probability, calculated on the CPU."""
    workload = make_workload(plan, Ranks(Placement(), torch.device("cpu")), 0, purpose="evaluate")
    assert isinstance(workload, Classifier)
    model, recipe = workload.build_model().eval(), workload.recipe
    transform = Transform(recipe.image_size, recipe.eval_resize, recipe.min_crop_area)
    images = FileSet(picture.parent, [picture.name], [0])
    pixels = read_decoded(images, transform, np.array([0]), None).pixels
    normalised = (pixels - torch.tensor(MEAN)) / torch.tensor(DEVIATION)
    with torch.no_grad():
        (logits,) = model(normalised.permute(0, 3, 1, 2))
    names = workload.trained_classes
    if len(logits) == len(imagenet_synsets()) and names in ((), imagenet_synsets()):
        names = torchvision.models.ResNet50_Weights.DEFAULT.meta["categories"]
    if names:
        logits = logits[: len(names)]  # the model may have more outputs than classes
    probabilities = logits.softmax(dim=0)
    label = int(probabilities.argmax())
    return names[label] if names else str(label), float(probabilities[label])
