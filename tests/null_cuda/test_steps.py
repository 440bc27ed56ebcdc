"""torch's real CUDA host code and Triton's real compiler, on a GPU whose kernels do nothing."""

import json
import sys
from pathlib import Path

import pytest

from support import TRAINMARK, execute
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve

HERE = Path(__file__).parent
pytestmark = [pytest.mark.system, pytest.mark.minutes(2)]

# For each GPU: its platform and memory, then each step's most launches, host syncs and GiB.
LIMITS = {
    90: (
        "DGXH100",
        80,
        {
            "resnet50": (900, 0, 12),
            "bert": (1050, 0, 25),
            "bert:fp8": (1400, 0, 22),
            "squad": (1000, 0, 10),
            "maskrcnn": (1250, 1, 7),
            "spark": (1100, 0, 21),
            # The fake process group's copies account for 4,288 of these.
            "spark::64": (6100, 0, 21),
        },
    ),
    80: (
        "DGXA100",
        40,
        {"resnet50": (900, 0, 13), "bert": (1050, 0, 18), "maskrcnn": (1250, 1, 7)},
    ),
    70: (
        "DGX1",
        16,
        {
            "resnet50": (750, 0, 10),
            "bert": (3000, 0, 8),
            "squad": (2400, 0, 7),
            "maskrcnn": (1900, 8, 4),
            "spark": (1100, 0, 6),
        },
    ),
    60: (
        "P100",
        16,
        {
            "resnet50": (620, 0, 10),
            "bert": (2700, 0, 9),
            "squad": (2400, 0, 8),
            "maskrcnn": (1450, 4, 3),
            "spark": (1100, 0, 6),
        },
    ),
}
#: Each with its generation and whole GiB. The mock is no AMD GPU, and runs eager code for one.
NEWER_SYSTEMS = [
    ("GH200", 90, 95),
    ("B300", 103, 268),
    ("GB200", 100, 185),
    ("GB300", 103, 277),
    ("MI355X", 90, 288),
]
#: The TFLOP of a step on the H100, and the GB that it moves through memory. The mock's times
#: are about a quarter too good, so no test looks at them.
COUNTS = {
    "resnet50": (10.45, 96.2),
    "bert": (44.7, 160),
    "bert:fp8": (48.5, 159),
    "squad": (9.56, 52.4),
    "maskrcnn": (13.9, 73.0),
    "spark": (11.6, 182),
    "spark::64": (11.6, 188),
}


@pytest.mark.parametrize("name", ["resnet50", "bert", "squad", "maskrcnn", "spark"])
def test_a_recipe_declares_the_flops_that_the_mock_counts(name):
    plan = resolve(name, Options(platform="DGXH100"))
    declared = plan.recipe.describe_work().flops * plan.batch_size
    assert declared / 1e12 == pytest.approx(COUNTS[name][0], rel=0.1)


def on_mock(options, command, tmp_path, code=0, **variables):
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    ran = execute(
        [HERE / "run", *options, "--", *command],
        cwd=tmp_path,
        PATH=path,
        TRITON_INTERPRET=0,
        CUDA_VISIBLE_DEVICES=0,
        **variables,
    )
    assert ran.code == code, ran.err
    return ran


@pytest.mark.parametrize("sm", LIMITS)
def test_a_step_stays_within_its_limits(sm, tmp_path):
    platform, memory_gb, limits = LIMITS[sm]
    options = ["--sm", sm, "--memory-gb", memory_gb, "--profile", "profile.json"]
    command = [sys.executable, HERE / "count_steps.py", platform, *limits]
    # Old GPUs have only eager code, which must not need a compiler.
    variables = {"CC": "no-such-compiler"} if sm < 80 else {}
    if sm == 90:
        command.append("--warm-up")
    counts = on_mock(options, command, tmp_path, **variables).json
    for name, (launches, syncs, memory_gib) in limits.items():
        step = counts[name]
        assert step["launches"]["total"] <= launches, name
        assert step["syncs"] <= syncs, (name, step["sync_sources"])
        assert step["peak_allocated_gib"] <= memory_gib, name
        assert {kernel["chosen"] for kernel in step["kernels"]} == {
            "tuned" if sm >= 80 else "plain"
        }
        assert (step["launches"]["triton"] > 0) == (sm >= 80), name
        if sm == 90:
            assert step["compiled_late"] == [], name
            tflop, moved_gb = COUNTS[name]
            assert step["tflop"] == pytest.approx(tflop, rel=0.02), name
            assert step["moved_gb"] == pytest.approx(moved_gb, rel=0.02), name


@pytest.mark.long
@pytest.mark.parametrize(("platform", "sm", "memory_gb"), NEWER_SYSTEMS)
def test_a_newer_systems_configs_fit_and_take_their_steps(platform, sm, memory_gb, tmp_path):
    kernels = "plain" if platform.startswith("MI") else "tuned"
    names = ("resnet50", "bert", "squad", "maskrcnn", "spark")
    options = ["--sm", sm, "--memory-gb", memory_gb, "--profile", "profile.json"]
    command = [sys.executable, HERE / "count_steps.py", platform, *names, f"--kernels={kernels}"]
    counts = on_mock(options, command, tmp_path).json
    for name in names:
        assert counts[name]["peak_allocated_gib"] + 3 <= memory_gb, name
        assert {kernel["chosen"] for kernel in counts[name]["kernels"]} == {kernels}, name


def test_a_run_on_a_counted_gpu_has_its_mfu_and_resumes(tmp_path):
    gpu = ["--sm", 120, "--memory-gb", 31, "--name", "NVIDIA GeForce RTX 5090"]
    run = [*TRAINMARK, "run", "classifier", "--json"]
    options = ["--quick", "--model=resnet18", "--platform=1xRTX5090", "--loader=torch"]
    options += ["--kernels=plain", "--no-compile", "--checkpoint-every=1", "--out=runs"]
    first = on_mock(gpu, [*run, *options, "--max-steps=1"], tmp_path, code=3).json
    assert first["share_of_peak"] > 0
    on_mock(gpu, [*run, "--resume=runs/run_0", "--max-steps=2"], tmp_path, code=3)
    stored = json.loads((tmp_path / "runs/run_0/result.json").read_text())
    assert (stored["steps"], stored["platform"]) == (2, "1xRTX5090")


def count_llama(sm, memory_gb, cases, tmp_path):
    options = ["--sm", sm, "--memory-gb", memory_gb, "--profile", "profile.json"]
    command = [sys.executable, HERE / "count_llama.py", *map(json.dumps, cases)]
    steps = on_mock(options, command, tmp_path).json
    for step in steps:
        assert step["syncs"] == 0, step["sync_sources"]
        # The allocator does not count what CUDA and NCCL take for themselves.
        assert step["peak_allocated_gib"] + 3 <= step["estimated_gib"] <= memory_gb, step["case"]
    return steps


def test_llama_fits_h100s_and_does_no_more_work_than_it_must(tmp_path):
    cases = [{"platform": "DGXH100", "kernels": "tuned", "precision": "fp8"}]
    cases += [{"platform": "DGXH100", "kernels": "plain", "nodes": 64}]
    step = count_llama(90, 80, cases, tmp_path)[0]
    # 6 for each of the 7.5 billion weights in matmuls, and half of attention's square.
    flops_per_token = 6 * 7.505e9 + 6 * 32 * 4096 * 8192
    assert step["tflop"] * 1e12 == pytest.approx(flops_per_token * step["tokens"], rel=0.02)
    assert step["moved_gb"] == pytest.approx(1363, rel=0.02)
    assert step["launches"]["total"] <= 8_400


def test_llama_fits_the_smallest_gpus_that_have_a_config(tmp_path):
    (step,) = count_llama(80, 40, [{"platform": "DGXA100", "kernels": "plain"}], tmp_path)
    assert step["peak_allocated_gib"] > 25, (
        "it checkpoints more activations than its memory demands"
    )


on_each_config = pytest.mark.parametrize(
    ("platform", "sm", "memory_gb"),
    # The mock is no AMD GPU, but its allocator counts the same.
    [
        ("DGXA100", 80, 40),
        ("DGXH100", 90, 80),
        ("DGXH200", 90, 141),
        ("DGXB200", 100, 180),
        ("MI300X", 90, 192),
        *NEWER_SYSTEMS,
    ],
)


@pytest.mark.long
@on_each_config
def test_llama_fits_each_config_in_eager_code(platform, sm, memory_gb, tmp_path):
    cases = [{"platform": platform, "kernels": "plain", "nodes": 2**power} for power in range(7)]
    assert len(count_llama(sm, memory_gb, cases, tmp_path)) == 7


LORA = {"benchmark": "llama2_70b_lora"}


def test_lora_fits_h100s_and_does_no_more_work_than_it_must(tmp_path):
    (step,) = count_llama(90, 80, [LORA | {"platform": "DGXH100", "kernels": "tuned"}], tmp_path)
    assert step["peak_allocated_gib"] > 65, "it checkpoints more than its memory demands"
    assert {kernel["chosen"] for kernel in step["kernels"] if "compiled" in kernel["name"]} == {
        "tuned"
    }
    # 4 for each frozen weight in a matmul, and half of attention's square. 62 layers repeat their
    # forward pass, but for attention and the last matmul.
    flops_per_token = 4 * 68.71e9 + 6 * 80 * 8192 * 8192 + 62 * 2 * 620.8e6
    assert step["tflop"] * 1e12 == pytest.approx(flops_per_token * step["tokens"], rel=0.02)
    assert step["moved_gb"] == pytest.approx(3145, rel=0.02)
    assert step["launches"]["total"] <= 9_800


@pytest.mark.long
@on_each_config
def test_lora_fits_each_config_in_eager_code(platform, sm, memory_gb, tmp_path):
    sizes = [{"nodes": nodes} for nodes in (1, 2, 4, 18)]
    if platform not in ("DGXA100", "GH200", "GB200", "GB300"):
        sizes += [{"devices": 4}, {"devices": 2}]
    cases = [LORA | {"platform": platform, "kernels": "plain"} | size for size in sizes]
    assert len(count_llama(sm, memory_gb, cases, tmp_path)) == len(sizes)


def test_defaults_that_fail_give_way_with_a_note(tmp_path):
    """Capturing a CUDA graph fails here."""
    command = [*TRAINMARK, "throughput", "classifier", "--quick", "--model=resnet18", "--json"]
    command += ["--precision=fp32", "--set=optimizer=lamb", "--steps=1", "--warmup-steps=0"]
    ran = on_mock([], command, tmp_path)
    why = {
        kernel["name"]: kernel["why"]
        for kernel in ran.json["kernels"]
        if kernel["chosen"] == "plain"
    }
    assert why["cuda_graphs"].startswith("it failed with")
    assert "Training without the tuned cuda_graphs" in ran.err
    assert {"channels_first", "lamb"} < {kernel["name"] for kernel in ran.json["kernels"]}


def raced(cases, tmp_path):
    """Return for each case the steps' verdicts, the choices, and the number of compiled graphs."""
    command = [sys.executable, HERE / "race_steps.py", *map(json.dumps, cases)]
    return [
        (
            {step["name"]: step["verdict"] for step in found["implementations"]},
            [entry["name"] for entry in found["kernels"] if entry["chosen"] == "tuned"],
            found["graphs"],
        )
        for found in on_mock([], command, tmp_path).json
    ]


def test_berts_compiled_layers_race_the_fused_ones_around_the_winning_attention(tmp_path):
    case = {"benchmark": "bert", "model": "bert-quick", "batch_size": 8}
    ((verdicts, tuned, graphs),) = raced([case], tmp_path)
    assert verdicts == dict.fromkeys(["eager", "fused", "compiled"], "right")
    assert sorted(tuned) == ["attention", "compile", "lamb"]
    assert graphs <= 3


@pytest.mark.long
def test_resnet_and_mask_rcnn_race_at_full_size_and_compile_each_part_once(tmp_path):
    cases = [{"benchmark": name, "platform": "DGXH100"} for name in ("resnet50", "maskrcnn")]
    resnet, maskrcnn = raced(cases, tmp_path)
    steps = ["eager", "fused", "compiled"]
    steps += [f"compiled around the fused {part}" for part in ("stem", "bottleneck")]
    verdicts, tuned, graphs = resnet
    assert [name for name, verdict in verdicts.items() if verdict == "right"] == steps
    others = [name for name in verdicts if name not in steps]
    assert others == [f"{name} in CUDA graphs" for name in steps]
    assert tuned == ["compile"]
    assert graphs == 2

    verdicts, tuned, graphs = maskrcnn
    assert verdicts == dict.fromkeys(steps[:3], "right")
    assert "compile" in tuned
    assert graphs <= 2


def selftest_on_mock(tmp_path, *options):
    """No kernel computes anything here, so the check must call the fused ones wrong."""
    command = [*TRAINMARK, "selftest", "--minutes=29", "--out=self.json", "--json", *options]
    report = on_mock([], command, tmp_path, code=1).json
    assert report["machine"]["device"]["compute_capability"] == "9.0"
    assert {row["status"] for row in report["rows"]} == {"measured", "wrong"}
    for row in report["rows"]:
        assert row["variant"] == "compiled" or row["samples_per_s"] > 0
        assert row["variant"] != "auto" or row["wrong"]
    return [(row["benchmark"], row["variant"], row["precision"]) for row in report["rows"]]


def test_selftest_runs_through_and_finds_that_the_mock_computes_nothing(tmp_path):
    rows = selftest_on_mock(tmp_path, "--quick", "--benchmarks=bert", "--precision=bf16")
    assert rows == [("bert", variant, "bf16") for variant in ("auto", "plain", "compiled")]


@pytest.mark.long
def test_the_whole_selftest_runs_through(tmp_path):
    assert len(selftest_on_mock(tmp_path)) == 18


def test_data_parallel_trains_through_its_wrapper(tmp_path):
    script = """if True:
        import torch, trainmark
        calls, forward = [], torch.nn.DataParallel.forward
        torch.nn.DataParallel.forward = lambda *all: calls.append(1) or forward(*all)
        settings = {"engine.data_parallel": 1, "engine.synthetic_samples": 8, "targets": {}}
        options = {"quick": True, "model": "resnet18", "batch_size": 4, "max_steps": 1}
        (result,) = trainmark.run("classifier", settings=settings, precision="fp32", **options)
        print(result.steps, result.device_count, bool(calls))
    """
    assert on_mock([], [sys.executable, "-c", script], tmp_path).out.split() == ["1", "1", "True"]


def without_a_home(words, tmp_path, code=0, **variables):
    """Run a command as a container does, and without the caches that the mock would choose."""
    unset = [f"--unset={name}" for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]
    chosen = {"HOME": "/proc/no-home", "TMPDIR": tmp_path, **variables}
    environment = ["env", *unset, *(f"{name}={value}" for name, value in chosen.items())]
    options = ["--platform=DGXH100", "--devices=1", "--loader=torch", "--json"]
    return on_mock([], [*environment, *TRAINMARK, *words, *options], tmp_path, code)


QUICK_STEPS = ["throughput", "resnet50", "--quick", "--steps=1"]


def test_without_a_home_the_tuned_kernels_are_built_on_the_node(tmp_path):
    measured = without_a_home([*QUICK_STEPS, "--kernels=tuned"], tmp_path).json
    chosen = {kernel["name"]: kernel["chosen"] for kernel in measured["kernels"]}
    assert chosen == {"stem": "tuned", "bottleneck": "tuned"}
    assert len(list(tmp_path.glob("trainmark-kernels-*/triton/*/*.cubin"))) > 5


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"TRITON_CACHE_DIR": "/proc/cache"}, "/proc/cache"), ({"CC": "false"}, "CalledProcessError")],
)
def test_a_node_that_cannot_build_kernels_fails_doctor_and_times_nothing(
    tmp_path, variables, cause
):
    findings = without_a_home(["doctor"], tmp_path, 1, **variables).json["findings"]
    (failed,) = [check for check in findings if check["status"] == "failed"]
    assert failed["check"] == "compiler"
    assert cause in failed["detail"]
    refusal = without_a_home(["run", "resnet50", "--quick"], tmp_path, 2, **variables)
    refusal.refused("The tuned stem, bottleneck cannot be built", cause, "--kernels plain")
    assert not list(tmp_path.glob("results/*"))


def test_eager_code_needs_no_compiler(tmp_path):
    without_a_home(["doctor", "--kernels=plain"], tmp_path, CC="false")
    assert (
        without_a_home([*QUICK_STEPS, "--kernels=plain"], tmp_path, CC="false").json["status"]
        == "success"
    )
