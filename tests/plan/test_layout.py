"""Every plan has a layout, and a benchmark from outside gets one by public names alone."""

import pickle
import shutil

import pytest

from support import TOY
from trainmark import Layout
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

# Its state takes 64 GiB. One sample keeps 1 GiB in each layer, and 4 more without checkpointing.
SHARDED_RECIPE = """
from trainmark import ActivationBytes, ShardedRecipe, ShardingSpec


class ShardedToyRecipe(ToyRecipe, ShardedRecipe):
    def describe_sharding(self):
        return ShardingSpec(
            layers=10,
            parameters=2**32,
            largest_block=0,
            activations=lambda batch, *_: ActivationBytes(batch * 2**30, batch * 2**32),
        )
"""


def copy_of_toy(tmp_path):
    return shutil.copytree(TOY, tmp_path / "toy")


def test_a_model_that_is_not_sharded_has_a_layout_too():
    plan = resolve(TOY, Options(platform="CPU", devices=3))
    assert plan.layout == Layout(
        is_shardable=False,
        is_sharded=False,
        shard_size=1,
        context_parallel_size=1,
        data_parallel_size=3,
        checkpointed_layers=0,
        reduce_precision="fp32",
        memory_gb=None,
    )


@pytest.mark.parametrize(
    ("platform", "nodes", "shard_size", "checkpointed_layers", "memory_gb"),
    [
        # The state, the activations, and 3 GiB of overhead. 95% of the memory may be used.
        ("DGXH100", 1, 8, 0, 8 + 50 + 3),
        ("DGXH100", 2, 8, 0, 8 + 50 + 3),
        # Four layers are whole: three without checkpointing, and the one that is being recomputed.
        ("DGXA100", 1, 8, 7, 8 + (10 + 4 * 4) + 3),
        ("DGXA100", 2, 16, 6, 4 + (10 + 5 * 4) + 3),
    ],
)
def test_an_outside_model_gets_the_least_checkpointing_and_then_the_fewest_shards(
    tmp_path, platform, nodes, shard_size, checkpointed_layers, memory_gb
):
    folder = copy_of_toy(tmp_path)
    recipe, manifest = folder / "recipe.py", folder / "benchmark.toml"
    recipe.write_text(recipe.read_text() + SHARDED_RECIPE)
    manifest.write_text(manifest.read_text().replace(":ToyRecipe", ":ShardedToyRecipe"))
    layout = resolve(folder, Options(platform=platform, nodes=nodes)).layout
    assert layout.is_sharded
    assert layout.shard_size == shard_size
    assert layout.checkpointed_layers == checkpointed_layers
    assert layout.memory_gb == memory_gb


def test_the_ranks_get_the_layout_that_was_asked_for():
    settings = {"context_parallelism": 2, "shard_devices": 16, "narrow_exchange": True}
    plan = resolve("llama31_8b", Options(platform="DGXH100", nodes=4, settings=settings))
    layout = pickle.loads(pickle.dumps(plan)).layout
    assert layout.shard_size == 16
    assert layout.context_parallel_size == 2
    assert layout.data_parallel_size == 16
    assert layout.reduce_precision == "bf16"


def test_a_recipes_own_keys_do_not_shard_it_by_their_names(cli, tmp_path):
    recipe = copy_of_toy(tmp_path) / "recipe.py"
    keys = ["context_parallelism", "shard_devices", "tokens_per_sample", "flops_per_sample"]
    fields = "".join(f"    {key}: int = 2\n" for key in keys)
    recipe.write_text(recipe.read_text().replace("    steps: int\n", f"    steps: int\n{fields}"))
    layout = resolve(recipe.parent, Options(platform="CPU", devices=2)).layout
    assert not layout.is_shardable
    assert layout.data_parallel_size == 2
    result = cli("run", recipe.parent, "--max-steps=1", "--json").json
    assert result["steps"] == 1
    assert result["tokens_per_s"] is None
