"""`data check`: decodes every image that a run would read, and names all that are bad."""

from typing import Any

import torch

from trainmark.benchmarks.resnet50.train import ResNet
from trainmark.data.images.damage import check_dataset
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.plan import Plan


def check_data(plan: Plan) -> dict[str, Any]:
    workload = ResNet(plan, Ranks(Placement(), torch.device("cpu")), seed=0)
    return check_dataset(workload.find_data(), plan.options.workers)
