"""Under ./run: races each benchmark's implementations, and prints the outcome as JSON.

The mock's values are junk, so all code is taken as right, and each operator as twice as fast.
"""

import argparse
import json

import torch

from trainmark.hardware.device import claim_device
from trainmark.kernels import self_check
from trainmark.kernels.self_check import KernelTimes, OperatorComparison
from trainmark.launch.ranks import Ranks
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.train.trainer import Trainer
from trainmark.train.tuning import whole_step
from trainmark.train.workload import make_workload


def race(case):
    options = json.loads(case)
    benchmark = options.pop("benchmark")
    plan = resolve(benchmark, Options(devices=1, scaling="rescale", loader="torch", **options))
    trainer = Trainer(make_workload(plan, Ranks(Placement(), *claim_device(plan, Placement())), 1))
    trainer.warm_up()
    return trainer.kernels.describe_checks() | {"kernels": trainer.kernels.describe()}


def judged(examine):
    """Compiled code is made to win, so that the warm-up trains through it."""

    def with_set_time(self, name, build):
        check = examine(self, name, build)
        check.error, check.times = 0, {"": KernelTimes(fused_s=1 if "compiled" in name else 2)}
        return check

    return with_set_time


self_check.compare = lambda operator, context, arguments: OperatorComparison(0, KernelTimes(2, 1))
whole_step.WholeStep.examine = judged(whole_step.WholeStep.examine)
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", metavar="OPTIONS", help='such as {"benchmark": "bert"}')
results = []
for case in parser.parse_args().cases:
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = race(case)
    results.append(
        found | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"] - before}
    )
print(json.dumps(results))
