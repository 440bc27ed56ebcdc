"""The shards that a release wrote open on another number of ranks."""

import pytest

import trainmark
from record_release import ARCHIVES, CHECKPOINT_STEP, LAST_STEP, release_name
from support import losses


@pytest.mark.system
@pytest.mark.parametrize("release", ARCHIVES[1:], ids=release_name, indirect=True)
def test_a_releases_shards_are_scored_and_resumed_on_one_rank(release, cli):
    folder = "runs/llama-sharded/run_0"
    checkpoint = f"{folder}/checkpoints/step_{CHECKPOINT_STEP:09}.pt"
    scored = cli("evaluate", "llama31_8b", "--weights", checkpoint, "--json").json
    assert scored["metrics"] == pytest.approx(trainmark.read_result(folder).metrics, rel=1e-4)

    cli("run", "llama31_8b", "--resume", folder, "--devices=1", "--max-steps", LAST_STEP)
    assert trainmark.read_result(folder).world_size == 1
    assert losses(folder) == pytest.approx(release["losses"]["llama-sharded"], rel=1e-4)
