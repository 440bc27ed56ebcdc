"""Under ./run --profile: counts a step of each benchmark at a platform's config, as JSON."""

import argparse
import gc
import json
from pathlib import Path

import torch
import torch.distributed as dist
import triton
from null_cuda_torch import profiler
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainmark.benchmarks.maskrcnn import heads
from trainmark.hardware.device import claim_device
from trainmark.launch.ranks import Ranks
from trainmark.launch.signals import StopRequest
from trainmark.measure.meter import Meter
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.processes import make_full_collections_rare

# The mock's overlaps are junk. A test on the CPU shows that synthetic data gives about this many.
POSITIVES_PER_IMAGE = 70
PADDED_COUNT = heads.padded_count


def count(arguments, benchmark, precision="", ranks=""):
    options = Options(
        platform=arguments.platform,
        devices=1,
        scaling="rescale",
        loader="torch",
        compile=False,
        kernels=arguments.kernels,
        precision=precision or None,
    )
    plan = resolve(benchmark, options)
    positives = POSITIVES_PER_IMAGE * plan.batch_size
    heads.padded_count = lambda regions, device: PADDED_COUNT(positives, device)
    meter = Meter(plan, Ranks(Placement(), *claim_device(plan, Placement())), StopRequest())
    if ranks:  # only the layers see these ranks; DDP cannot work with fake ones
        dist.init_process_group("fake", rank=0, world_size=int(ranks), store=FakeStore())
    if arguments.warm_up:
        meter.trainer.warm_up()
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda repr, **_: compiled.append(repr)
    batches = [meter.workload.synthetic_batch(plan.batch_size, seed) for seed in (11, 12)]
    meter.time_steps(len(batches), iter(batches))
    if ranks:
        dist.destroy_process_group()
    found = json.loads(Path(profiler.path).read_text())
    return found | {"compiled_late": list(compiled), "kernels": meter.trainer.kernels.describe()}


make_full_collections_rare()  # as a run does, so that its memory is what is counted
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("platform")
parser.add_argument("names", nargs="+", metavar="BENCH[:PRECISION[:RANKS]]")
parser.add_argument("--kernels", default="tuned")
parser.add_argument("--warm-up", action="store_true", help="as a run does")
arguments, counts = parser.parse_args(), {}
for name in arguments.names:
    counts[name] = count(arguments, *name.split(":"))
    gc.collect()
    torch.cuda.empty_cache()
print(json.dumps(counts))
