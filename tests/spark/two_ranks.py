"""Run by torchrun: shared batch norm on two ranks against the ordinary one on the whole batch."""

import sys

import torch
import torch.distributed as dist

from trainmark.benchmarks.spark.batch_norm import SharedBatchNorm
from trainmark.benchmarks.spark.model import Mask
from trainmark.launch.signals import exit_rank

dist.init_process_group("gloo")
torch.set_default_device(sys.argv[1] if sys.argv[1:] else "cpu")
torch.manual_seed(0)
maps, keys = (5 + 3 * torch.randn(6, 4, 8, 8)).requires_grad_(), torch.rand(6, 16)
share = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
weights = torch.randn(6, 5, 4, 2, 2)

ordinary, shared = torch.nn.BatchNorm2d(4), SharedBatchNorm(4)
expected = ordinary(Mask(keys, 5).gather(maps)).view(weights.shape)
found = shared(Mask(keys[share], 5).gather(maps[share])).view(weights[share].shape)
torch.testing.assert_close(found, expected[share])
torch.testing.assert_close(shared.running_var, ordinary.running_var)
(expected_gradient,) = torch.autograd.grad((expected * weights).sum(), maps)
(gradient,) = torch.autograd.grad((found * weights[share]).sum(), maps)
torch.testing.assert_close(gradient[share], expected_gradient[share])
dist.barrier()
exit_rank(0)
