"""Under tests/null_cuda/run: prints each case's estimated and allocated memory, as JSON.

A case is a benchmark and its options, and runs as rank 0 of fake ranks.
"""

import gc
import json
import sys

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainmark.hardware.device import claim_device
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure.meter import Meter
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve


def count(benchmark, **options):
    plan = resolve(benchmark, Options(scaling="rescale", kernels="plain", **options))
    if plan.world_size > 1:
        dist.init_process_group("fake", rank=0, world_size=plan.world_size, store=FakeStore())
    # Only the model sees the other ranks, whose answers would be junk.
    ranks = Ranks(Placement(), *claim_device(plan.replace(devices=1), Placement()))
    torch.cuda.reset_peak_memory_stats()
    meter = Meter(plan, ranks, StopRequest())
    for number in range(2):
        meter.trainer.accumulate(meter.workload.synthetic_batch(plan.batch_size, number), True)
        meter.trainer.update()
    if plan.world_size > 1:
        dist.destroy_process_group()
    return {
        "model": plan.recipe.model,
        "batch_size": plan.batch_size,
        "checkpointed_layers": plan.layout.checkpointed_layers,
        "estimated_gib": plan.layout.memory_gb,
        "allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
    }


for case in sys.argv[1:]:
    print(json.dumps(count(**json.loads(case))), flush=True)
    gc.collect()
    torch.cuda.empty_cache()
