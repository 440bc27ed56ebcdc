"""A release's shards have no labels, and are still told from those of another step."""

from pathlib import Path

import pytest
import torch

from record_release import ARCHIVES, CHECKPOINT_STEP, release_name


@pytest.mark.system
@pytest.mark.parametrize("release", ARCHIVES[1:2], ids=release_name, indirect=True)
def test_a_releases_shard_of_another_step_is_not_trained_on(release, cli):
    folder = Path("runs/llama-sharded/run_0")
    path = folder / f"checkpoints/step_{CHECKPOINT_STEP:09}.shards/1.pt"
    shard = torch.load(path)
    for tensors in shard.values():
        tensors["step"] -= 1
    torch.save(shard, path)
    cli("run", "llama31_8b", "--resume", folder).refused("from another step", "no whole checkpoint")
