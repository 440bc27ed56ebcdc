import json
import signal
import subprocess

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import TOY, TRAINMARK, settings
from trainmark.benchmarks.resnet50.model import build_classifier
from trainmark.cli.throughput_text import describe_sweep
from trainmark.measure.sweep import Sweep, SweepRow
from trainmark.measure.throughput import largest_fitting
from trainmark.plan.published import published_throughputs
from trainmark.records.measurement import Measurement

ONE_STEP = ["--steps=1", "--warmup-steps=0", "--json"]


def test_warm_up_is_extra_and_throughput_is_samples_over_wall_time(cli):
    options = ["--steps=10", "--warmup-steps=7", "--repeats=2", "--batch-size=5", "--json"]
    result = cli("throughput", TOY, *options, *settings(compute_s=0.02)).json
    assert (result["steps"], result["samples_trained"], result["accumulation"]) == (20, 100, 1)
    assert result["samples_per_s"] == pytest.approx(100 / result["wall_s"])
    assert 0.02 <= result["step_time_s"]["p50"] <= result["step_time_s"]["max"] < result["wall_s"]
    assert (len(result["repeat_samples_per_s"]), result["time_to_train_s"]) == (2, None)
    # Two matmuls forward; backward, one for the first layer and two for the second.
    assert result["flops_per_s"] / result["samples_per_s"] == pytest.approx(2 * (2 * 32 + 3 * 16))


def test_data_parallel_is_described_by_its_devices_and_not_its_one_rank(cli):
    result = cli("throughput", TOY, "--batch-size=8", *ONE_STEP).json
    measurement = Measurement(**result | {"device_count": 4})
    assert "4 x CPU, batch 2 each" in describe_sweep(Sweep([SweepRow(measurement)]))


def test_lists_sweep_with_speed_up_and_efficiency(cli):
    options = ["--devices=1,2", "--precision=fp32,bf16", "--batch-size=2,4", "--json"]
    runs = cli("throughput", TOY, *options).json["runs"]
    assert [run["global_batch_size"] for run in runs] == [2, 4, 2, 4, 4, 8, 4, 8]
    one, two = runs[3], runs[7]
    assert two["scaling_efficiency"] == pytest.approx(
        two["samples_per_s"] / one["samples_per_s"] / 2
    )
    assert two["speed_up"] == pytest.approx(two["samples_per_s"] / runs[0]["samples_per_s"])
    cli("throughput", TOY, "--precision=fp32,fp8").refused("fp8")


def test_only_a_global_batch_brings_accumulation(cli):
    assert (
        cli("throughput", TOY, "--batch-size=2", "--global-batch-size=8", *ONE_STEP).json[
            "accumulation"
        ]
        == 4
    )


@given(st.integers(0, 5000))
def test_the_search_finds_nearly_the_largest_batch_that_fits(limit):
    assert limit * 29 / 30 - 1 < largest_fitting(lambda size: size <= limit) <= limit


def test_auto_on_a_cpu_follows_the_free_memory(cli, monkeypatch):
    monkeypatch.setattr("trainmark.measure.throughput.proc_bytes", lambda *key: 100 << 20)
    result = cli("throughput", "classifier", "--quick", "--batch-size=auto", *ONE_STEP).json
    assert 40 < result["batch_size"] == result["global_batch_size"] < 200


def test_stress_runs_until_stopped():
    command = [*TRAINMARK, "throughput", TOY, "--platform=cpu", "--stress", "--steps=3", "--json"]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    lines = [job.stderr.readline() for _ in range(8)]
    job.send_signal(signal.SIGINT)
    result = json.loads(job.communicate()[0])
    assert "samples/s total" in lines[-1]
    assert (result["status"], result["slowdown"] >= 0) == ("success", True)
    assert job.returncode == (result["slowdown"] > 0.15)


@pytest.mark.parametrize("benchmark", ["resnet50", "bert", "squad", "maskrcnn", "spark"])
def test_every_benchmark_is_measured_without_data_or_downloads(cli, benchmark):
    result = cli("throughput", benchmark, "--quick", "--batch-size=2", *ONE_STEP).json
    assert (result["status"], result["loader"], result["submittable"]) == (
        "success",
        "synthetic",
        False,
    )
    assert min(result["flops_per_s"], result["peak_memory_gb"]) > 0


def test_resnet50s_arithmetic_is_the_published_4_1_billion_multiply_adds(cli):
    result = cli("throughput", "resnet50", "--batch-size=2", *ONE_STEP).json
    assert result["flops_per_s"] / result["samples_per_s"] == pytest.approx(
        3 * 2 * 4.089e9, rel=0.015
    )


def test_real_data_goes_through_the_loader(cli):
    cli("data", "prepare", "maskrcnn", "--quick", "--out=set")
    result = cli("throughput", "maskrcnn", "--quick", "--data=set", *ONE_STEP).json
    assert (result["loader"], result["data"]["train_samples"]) == ("dali", 800)


CLASSIFIERS = [
    "resnet101",
    "resnet152",
    "vgg16",
    "vgg19",
    *(f"efficientnet_b{n}" for n in range(6)),
]
CLASSIFIERS += ["densenet121", "densenet169", "densenet201"]


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_torchvisions_classifiers_build(name):
    with torch.device("meta"):
        assert build_classifier(name, 7)(torch.empty(2, 3, 224, 224)).shape == (2, 7)


@pytest.mark.system
@pytest.mark.parametrize(
    ("benchmark", "model"),
    [
        *(("resnet50", name) for name in CLASSIFIERS),
        ("bert", "bert-base-cased"),
        pytest.param("bert", "bert-base-uncased", marks=pytest.mark.long),
        pytest.param("squad", "bert-large-cased", marks=pytest.mark.long),
    ],
)
def test_other_models_take_a_step(cli, benchmark, model):
    small = settings(image_size=64) if benchmark == "resnet50" else settings(max_length=96)
    result = cli(
        "throughput", benchmark, "--model", model, "--batch-size=2", *small, *ONE_STEP
    ).json
    assert (result["status"], result["model"]) == ("success", model)


def test_published_figures_need_the_same_gpu_count_model_and_precision():
    ours = {"benchmark": "resnet50", "model": "resnet50", "precision": "bf16", "device_count": 8}
    ours["device_name"] = "NVIDIA A100-SXM4-80GB"
    assert [entry.samples_per_s for entry in published_throughputs(**ours)] == [16621]
    for other in (
        {"device_name": "RTX A1000"},
        {"precision": "fp32"},
        {"device_count": 2},
        {"model": "vgg16"},
    ):
        assert published_throughputs(**ours | other) == []


def test_each_row_of_a_compiled_sweep_gets_code_for_its_own_shape(cli, monkeypatch):
    sizes, compile = [], torch.nn.Module.compile

    def note_sizes(graph, inputs):
        sizes.extend(own for own in inputs if isinstance(own, torch.SymInt))
        sizes.append("compiled")
        return graph

    monkeypatch.setattr(
        torch.nn.Module, "compile", lambda own, mode: compile(own, backend=note_sizes)
    )
    ran = cli("throughput", TOY, "--compile", "--batch-size=4,8", "--steps=1", "--warmup-steps=1")
    assert (ran.code, sizes) == (0, ["compiled"] * 2)


def test_a_stress_test_ends_after_its_duration_and_fails_on_a_slowdown(cli, monkeypatch):
    options = ["throughput", TOY, "--duration=0.2s", "--steps=2", "--json"]
    monkeypatch.setattr("trainmark.measure.throughput.slowdown", lambda rates: 0.41)
    ran = cli(*options)
    assert (ran.code, ran.json["status"], ran.json["repeat_ends_s"][-1] >= 0.2) == (
        1,
        "success",
        True,
    )
    assert "Throughput fell by 41%" in ran.err
    assert cli(*options, "--tolerance=50%").code == 0
    cli("throughput", TOY, "--nodes=1,2").refused("accept.sub")
