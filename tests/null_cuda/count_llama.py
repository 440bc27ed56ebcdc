"""Under ./run --profile: counts a step of Llama on rank 0 of fake ranks, as JSON.

A case is a table of options. Its `benchmark` may name another sharded language model.
"""

import argparse
import gc
import json
from pathlib import Path

import torch
import torch.distributed as dist
from null_cuda_torch import profiler
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainmark.benchmarks.llama31_8b import weights
from trainmark.hardware.device import claim_device
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure.meter import Meter
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.processes import make_full_collections_rare


def count(case):
    options = json.loads(case)
    plan = resolve(options.pop("benchmark", "llama31_8b"), Options(**options))
    if plan.world_size > 1:
        dist.init_process_group("fake", rank=0, world_size=plan.world_size, store=FakeStore())
    # Only the model sees the other ranks, whose answers would be junk.
    ranks = Ranks(Placement(), *claim_device(plan.replace(devices=1), Placement()))
    torch.cuda.reset_peak_memory_stats()
    meter = Meter(plan, ranks, StopRequest())
    meter.time_steps(2, meter.synthetic.train_batches(0))
    step = json.loads(Path(profiler.path).read_text())
    tokens = plan.recipe.global_batch_size * plan.recipe.max_length / plan.world_size
    if plan.world_size > 1:
        dist.destroy_process_group()
    return step | {
        "case": case,
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "estimated_gib": plan.layout.memory_gb,
        "tokens": tokens,
        "kernels": meter.trainer.kernels.describe(),
    }


make_full_collections_rare()  # as a run does, so that its memory is what is counted
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="+", metavar="OPTIONS", help='such as {"platform": "DGXH100"}')
# The values are junk here anyway, and drawing them takes longer than the steps.
weights.initialise = lambda model, seed: None
counts = []
for case in parser.parse_args().cases:
    counts.append(count(case))
    gc.collect()
    torch.cuda.empty_cache()
print(json.dumps(counts))
