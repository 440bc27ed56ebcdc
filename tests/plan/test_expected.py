"""The expected time of a plan, and the wall time that follows from it."""

import itertools
import re
import sys

import pytest

from support import execute
from trainmark.plan.benchmarks import builtin_folders
from trainmark.plan.catalogue import gpu_kinds
from trainmark.plan.options import Options
from trainmark.plan.resolve import resolve
from trainmark.plan.yardsticks.expected import expect, forecast_minutes, no_yardstick

UNKNOWN = 'device_name = "Acme Z9"\ndevices = 2\nmemory_gb = 48\n'


def plan_of(benchmark, platform, **options):
    return resolve(benchmark, Options(platform=platform, **options))


def minutes_of(benchmark, platform, **options):
    return expect(plan_of(benchmark, platform, **options)).minutes


@pytest.mark.parametrize("benchmark", builtin_folders())
def test_every_gpu_that_fits_has_a_range_at_most_fourfold_wide(benchmark):
    unfit = []
    for kind, count in zip(gpu_kinds(), itertools.cycle((1, 8, 64))):
        plan = plan_of(benchmark, f"{count}x{kind.name}")
        if not plan.should_fit(plan.batch_size):
            unfit.append((count, kind.memory_gb))
            assert "does not fit" in no_yardstick(plan)
            continue
        expected = expect(plan)
        least, greatest = expected.minutes
        assert 0 < 1.2 * least < greatest <= 4 * least, plan.platform.name
        assert f"{count} x {kind.name}" in expected.basis
    assert all(count * memory_gb < 400 or memory_gb <= 24 for count, memory_gb in unfit)
    assert bool(unfit) == (benchmark in ("llama31_8b", "llama2_70b_lora"))


def test_a_plan_with_its_yardsticks_imports_no_torch():
    script = f"""
import sys
from trainmark.cli.main import invoke
for name in {list(builtin_folders())}:
    assert invoke(lambda: ["plan", name, "--platform=8xH100-SXM"]) == 0
assert "torch" not in sys.modules
"""
    ran = execute([sys.executable, "-c", script])
    assert ran.code == 0, ran.err
    assert ran.out.count("expected time  an estimated") == len(builtin_folders())


@pytest.mark.parametrize(
    ("benchmark", "platform", "options", "published_minutes"),
    [
        # MLPerf Training 3.1, and the run of SparK's authors.
        ("resnet50", "DGXH100", {}, 13.6),
        ("resnet50", "8xH100-PCIe", {}, 21),
        ("maskrcnn", "DGXH100", {}, 19.2),
        ("spark", "DGXA100", {"nodes": 4}, 48 * 60),
    ],
)
def test_well_known_times_lie_in_the_range(benchmark, platform, options, published_minutes):
    least, greatest = minutes_of(benchmark, platform, **options)
    assert least <= published_minutes <= greatest


def test_spark_on_four_nodes_asks_for_its_48_hours(cli):
    options = ["spark", "--platform=DGXA100", "--nodes=4"]
    minutes = cli("plan", *options, "--json").json["walltime_minutes"]
    assert minutes >= 48 * 60
    assert f"--time={minutes} " in cli("plan", *options, "--emit=sbatch").out
    assert "requeues itself" in cli("plan", *options).out


def test_a_file_that_names_only_a_model_is_told_how_to_name_its_kind(cli, tmp_path):
    file = tmp_path / "box.toml"
    file.write_text('device_name = "H100"\ndevices = 8\nmemory_gb = 80\ncompute_capability = 9.0')
    text = " ".join(cli("plan", "resnet50", f"--platform={file}").out.split())
    assert 'If it is the H100-SXM, write gpu = "H100-SXM"' in text


def test_a_long_mlperf_job_is_told_what_a_requeue_costs(cli):
    text = " ".join(cli("plan", "llama31_8b", "--platform=DGX2").out.split())
    assert "requeues itself. A trial that is cut off resumes, but cannot be submitted." in text


@pytest.mark.parametrize("platform", ["DGX1", "DGXA100", "DGXH100", "GB300", "MI355X"])
def test_fp32_for_90_epochs_asks_for_over_twice_the_time(cli, platform):
    def minutes(*options):
        planned = cli("plan", "resnet50", f"--platform={platform}", *options, "--json").json
        return planned["walltime_minutes"]

    assert minutes("--precision=fp32", "--set=epochs=90") > 2 * minutes()


@pytest.mark.parametrize(
    ("options", "least_factor", "greatest_factor"),
    [
        ({"settings": {"epochs": 90}}, 2.2, 2.6),
        ({"precision": "fp32"}, 2, 12),
        ({"devices": 1}, 6, 9),
        ({"nodes": 4}, 0.25, 0.6),
        ({"model": "resnet152"}, 1.8, 3.5),
        ({"settings": {"image_size": 448, "eval_resize": 512}}, 2.5, 4.5),
        ({"max_steps": 100}, 0.002, 0.02),
    ],
)
def test_the_time_follows_the_work(options, least_factor, greatest_factor):
    usual = minutes_of("resnet50", "DGXA100")
    for changed, before in zip(minutes_of("resnet50", "DGXA100", **options), usual, strict=True):
        assert least_factor < changed / before < greatest_factor


@pytest.mark.parametrize("benchmark", ["resnet50", "bert", "maskrcnn", "llama31_8b"])
def test_a_faster_gpu_expects_less_time(benchmark):
    kinds = ["A100-PCIe-80GB", "H100-PCIe", "H100-SXM", "B200"]
    for times in zip(*(minutes_of(benchmark, f"8x{kind}") for kind in kinds), strict=True):
        assert list(times) == sorted(times, reverse=True)


def test_a_forecast_counts_the_epochs_of_the_reference_and_its_evaluations():
    plan = plan_of("resnet50", "DGXA100", global_batch_size=3264)
    # The reference converges after 35 epochs, at its ninth evaluation.
    images = 35 * 1_281_167 + 9 * 50_000 / 2
    assert forecast_minutes(plan, 1000) == pytest.approx(images / 1000 / 60, rel=0.01)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["resnet50"], "for a CPU"),
        (["resnet50", "--platform=DGXH100", "--quick"], "for a quick recipe"),
        (["llama31_8b", "--platform=1xL4"], "does not fit"),
    ],
)
def test_what_cannot_be_known_is_null(cli, options, reason):
    planned = cli("plan", *options, "--json").json
    assert planned["expected"] is None
    assert reason in planned["no_yardstick"]
    assert "no estimate" in cli("plan", *options).out


@pytest.mark.parametrize(
    ("capability", "stand_in"),
    [(9.0, "H100-PCIe"), (8.9, "L4"), (8.7, "A10"), (None, "A30"), (7.5, "T4"), (5.2, "P100-PCIe")],
)
def test_an_unknown_gpu_has_no_yardstick_and_a_guessed_walltime(
    cli, tmp_path, capability, stand_in
):
    generation = f"compute_capability = {capability}" if capability else ""
    (tmp_path / "box.toml").write_text(UNKNOWN + generation)
    assert cli("plan", "resnet50", "--platform=box.toml", "--json").json["expected"] is None
    text = " ".join(cli("plan", "resnet50", "--platform=box.toml").out.split())
    assert "no yardstick for Acme Z9" in text
    assert re.search(rf"a guess, as if the GPUs were {stand_in}\b", text)


def test_walltime_covers_all_trials(cli):
    def minutes(*options):
        planned = cli("plan", "resnet50", "--platform=DGXH100", "--json", *options).json
        return planned["walltime_minutes"]

    assert minutes() == 5 * minutes("--runs=1")


def test_a_users_allowance_is_kept_and_scaled_and_warned_of_if_short(cli, tmp_path):
    def planned(allowance, *options):
        config = f"[benchmarks.resnet50]\nwalltime_minutes = {allowance}"
        (tmp_path / "box.toml").write_text(f'gpu = "H100-SXM"\ndevices = 8\n{config}')
        return cli("plan", "resnet50", "--platform=box.toml", "--runs=1", "--json", *options).json

    assert planned(600)["walltime_minutes"] == 600
    assert planned(600, "--devices=4")["walltime_minutes"] == pytest.approx(1200, rel=0.1)
    assert not any("walltime_minutes" in note for note in planned(600)["notes"])
    assert any("give a trial 10 minutes" in note for note in planned(10)["notes"])


def test_plan_prints_the_decision_before_the_details(cli):
    text = cli("plan", "resnet50", "--platform=2xL4", "--batch-size=4000").out
    assert text.startswith("ResNet-50 on 2 x L4\n  fits           no: ")
    assert text.index("expected time") < text.index("Warning") < text.index("\nWork\n")


@pytest.mark.parametrize(
    ("benchmark", "eager", "fused"),
    [
        ("resnet50", 3900, 7400),
        ("bert", 500, 740),
        ("maskrcnn", 105, 205),
        ("llama31_8b", 6300 / 8192, 8600 / 8192),
        ("squad", 550, 900),
    ],
)
def test_the_estimates_from_the_mock_gpu_lie_in_the_range(benchmark, eager, fused):
    """docs/performance.md derives these throughputs of one H100 by another method."""
    least, greatest = expect(plan_of(benchmark, "DGXH100")).samples_per_s
    assert least < 8 * eager
    assert 8 * fused < greatest
