"""What `--platform` takes, such as `8xH100-PCIe`, and the plans and layouts that follow."""

import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark import InputError
from trainmark.plan.benchmarks import builtin_folders, find_benchmark
from trainmark.plan.catalogue import gpu_kinds
from trainmark.plan.launcher import Placement
from trainmark.plan.options import Options
from trainmark.plan.platform_names import counted_gpus, hint_for
from trainmark.plan.platforms import find_platform, named_systems
from trainmark.plan.resolve import resolve
from trainmark.plan.resume import resolve_resumed

SYSTEMS = {system.name: system.gpu for system in named_systems()}
KINDS = st.sampled_from(gpu_kinds())


def plan(benchmark, platform, **options):
    return resolve(benchmark, Options(platform=platform, **options))


def suggestions(name):
    question = re.match(r"Did you mean (.*)\? ", hint_for(name, SYSTEMS))
    return question[1].split(" or ") if question else []


@pytest.mark.parametrize(
    ("name", "gpu", "nodes", "devices"),
    [
        ("8xH100-PCIe", "H100-PCIe", 1, 8),
        ("1xRTX5090", "RTX5090", 1, 1),
        ("10xL40S", "L40S", 1, 10),
        ("64xH100", "H100-SXM", 8, 8),
        ("4xGB200", "GB200", 1, 4),
        ("72xGB300", "GB300", 18, 4),
        ("8xH100-SXM5-80GB", "H100-SXM", 1, 8),
        ("4xH100-PCIe-80GB", "H100-PCIe", 1, 4),
        ("4xA100-PCIe-80GB", "A100-PCIe-80GB", 1, 4),
        ("2 x NVIDIA GeForce RTX 4090", "RTX4090", 1, 2),
    ],
)
def test_a_count_and_a_kind_give_nodes_and_gpus(name, gpu, nodes, devices):
    planned = plan("resnet50", name)
    assert (planned.platform.gpu.name, planned.nodes, planned.devices) == (gpu, nodes, devices)


@given(
    kind=KINDS,
    count=st.integers(1, 20) | st.integers(1, 2048).map(lambda nodes: 8 * nodes),
    times=st.sampled_from(["x", "X", " x ", "*", "\N{MULTIPLICATION SIGN}", "x-"]),
    separator=st.sampled_from(["-", "_", " ", ""]),
    case=st.sampled_from([str, str.lower, str.upper]),
)
def test_any_spelling_keeps_the_count_and_the_kind(kind, count, times, separator, case):
    name = f"{count}{times}{case(kind.name).replace('-', separator)}"
    if count > kind.most_per_node and count % kind.gpus_per_node:
        with pytest.raises(InputError, match="add --nodes"):
            counted_gpus(name)
        return
    gpus = counted_gpus(name)
    assert (gpus.kind, gpus.nodes * gpus.devices) == (kind, count)
    assert counted_gpus(gpus.node_name) == (kind, 1, gpus.devices)


@given(st.text() | st.from_regex(r"[0-9]{0,12}[x*]?[ADGHX0-9 .-]{0,12}", fullmatch=True))
def test_any_other_text_is_a_platform_or_an_input_error(name):
    with suppress(InputError):
        platform, _ = find_platform(name, find_benchmark("resnet50"))
        assert platform.gpu or platform.name == "CPU"


@given(KINDS, st.data())
def test_what_is_suggested_for_a_name_that_lacks_a_letter_is_accepted(kind, data):
    at = data.draw(st.integers(0, len(kind.name) - 1))
    for meant in suggestions(f"4x{kind.name[:at]}{kind.name[at + 1 :]}"):
        assert find_platform(meant.partition(" ")[0], find_benchmark("resnet50"))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("H100", ["DGXH100", "8xH100-SXM"]),
        ("A100", ["DGXA100", "8xA100-SXM-40GB"]),
        ("V100", ["DGX1", "8xV100-SXM-16GB"]),
        ("HGX-B300", ["B300", "8xB300"]),
        ("MI300", ["MI300X", "8xMI300X"]),
        ("DGXH10", ["DGXH100"]),
        ("4090", ["8xRTX4090"]),
        ("8xH100-PCI", ["8xH100-PCIe"]),
        ("8xH100-PCEi", ["8xH100-PCIe"]),
        ("8xA100-80", ["8xA100-SXM-80GB"]),
        ("H100x4", ["4xH100-SXM"]),
        ("4L40S", ["4xL40S"]),
        ("GB200-NVL72", ["72xGB200"]),
        ("2xDGXH100", ["DGXH100 --nodes 2"]),
        # These are other GPUs, for which a namesake's figures would be wrong.
        ("8xH20", []),
        ("8xH800", []),
        ("4xA10G", []),
        ("4xV100S", []),
        ("1xRTX3090Ti", []),
        ("1xRTX4090-Laptop", []),
        ("1xH100-MIG", []),
    ],
)
def test_a_mistyped_name_gets_a_hint_and_another_gpu_gets_none(name, meant):
    assert suggestions(name) == meant
    with pytest.raises(InputError, match="`trainmark platforms` lists"):
        plan("resnet50", name)


@pytest.mark.parametrize(
    ("name", "words"),
    [("0xH100", "Give 1 to"), ("20xH100", "8xH100-SXM, and add"), ("6xGB200", "4xGB200, and add")],
)
def test_a_count_that_no_nodes_have_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        plan("resnet50", name)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('gpu = "H100-PCI"', "Did you mean H100-PCIe?"),
        ('gpu = "H100"\ncompute_capability = 9.0', "Remove one"),
    ],
)
def test_a_wrong_gpu_in_a_platform_file_is_explained(cli, tmp_path, text, words):
    (tmp_path / "box.toml").write_text(text)
    cli("plan", "resnet50", "--platform=box.toml").refused("box.toml", words)


def test_amp_is_explained_in_our_precisions(cli):
    for command in ("plan", "throughput"):
        cli(command, "resnet50", "--precision=amp").refused("bf16", "fp16")


def test_the_gpus_of_a_named_system_get_its_config():
    counted, named = plan("resnet50", "64xH100"), plan("resnet50", "DGXH100", nodes=8)
    assert (counted.recipe, counted.source) == (named.recipe, "published")
    assert plan("resnet50", "64xH100-PCIe").source == "derived"


def test_other_nodes_than_the_count_means_are_noted():
    assert any("means 8 nodes" in note for note in plan("bert", "64xH100", nodes=2).notes)
    assert not any("means" in note for note in plan("bert", "8xH100", nodes=2).notes)


@pytest.mark.parametrize("placement", [None, Placement(world_size=64, local_size=8)])
@pytest.mark.parametrize("benchmark", ["resnet50", "llama31_8b"])
def test_a_run_on_counted_gpus_resumes_as_it_was(benchmark, placement, tmp_path):
    stored = plan(benchmark, "64xH100")
    resumed = resolve_resumed(benchmark, Options(), stored, tmp_path, 1, placement)
    assert (resumed.recipe, resumed.layout) == (stored.recipe, stored.layout)
    assert (resumed.platform, resumed.nodes) == (stored.platform, 8)


# The Llamas fit only the larger GPUs; their own tests have what they say on the others.
@pytest.mark.parametrize("benchmark", [name for name in builtin_folders() if "llama" not in name])
def test_every_kind_has_a_plan_that_fits(benchmark):
    for kind in gpu_kinds():
        planned = plan(benchmark, f"1x{kind.name}")
        assert planned.layout.memory_gb <= kind.usable_memory_gb, kind.name


@pytest.mark.parametrize(
    ("platform", "nodes", "shard_size"),
    [
        ("GB200", 1, 4),
        ("GB200", 16, 64),
        ("GB300", 18, 72),
        ("GB200", 36, 72),
        ("GB200", 24, 24),
        ("GH200", 16, 4),
        ("B300", 16, 8),
        ("MI355X", 16, 8),
    ],
)
def test_shards_span_the_nvlink_domain(platform, nodes, shard_size):
    planned = plan("llama31_8b", platform, nodes=nodes)
    assert planned.layout.shard_size == shard_size
    assert any("--segment" in note for note in planned.notes) == (shard_size > planned.devices)


@given(st.integers(1, 64))
def test_no_group_of_shards_lies_in_two_racks(nodes):
    planned = plan("llama31_8b", "GB200", nodes=nodes)
    size = planned.layout.shard_size
    assert planned.world_size % size == 0
    for first in range(0, planned.world_size, size):
        assert first // 72 == (first + size - 1) // 72
    assert planned.layout.memory_gb < planned.platform.memory_gb


def test_a_platform_file_says_how_far_nvlink_reaches_and_shards_go_beyond_if_they_must(tmp_path):
    def shard_size(keys):
        (tmp_path / "box.toml").write_text(f'gpu = "GB200"\n{keys}')
        return plan("llama31_8b", str(tmp_path / "box.toml"), nodes=8).layout.shard_size

    assert shard_size("devices = 4\nnvlink_nodes = 1") == 4
    assert shard_size("devices = 4\nnvlink_nodes = 2") == 8
    assert shard_size("devices = 1\nnvlink_nodes = 2\nmemory_gb = 60") > 2


@pytest.mark.parametrize(
    ("name", "listed"), [("8xH10", "H100-SXM"), ("8xL4OS", "L40S"), ("1xRTX590", "RTX5090")]
)
def test_a_mistyped_number_lists_like_names_without_claiming_one(name, listed):
    hint = hint_for(name, SYSTEMS)
    assert listed in hint.partition(". ")[0]
    assert "Did you mean" not in hint
