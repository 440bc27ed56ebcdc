"""Options, platforms and detection, resolved into ResNet-50's plan."""

import json
from importlib import resources

import pynvml
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainmark import InputError
from trainmark.plan import detection
from trainmark.plan.batching import choose_batching
from trainmark.plan.options import Options, parse_settings

PLATFORM = 'device_name = "L4"\ndevices = 2\nmemory_gb = 24\ncompute_capability = 8.9\n'


@pytest.fixture
def plan(cli):
    return lambda *arguments: cli("plan", "resnet50", "--json", *arguments)


def batching(values):
    return values["batch_size"], values["accumulation"], values["global_batch_size"]


@pytest.mark.parametrize(
    ("platform", "split", "learning_rate", "source"),
    [
        ("DGX1", (208, 1, 1664), 7.4, "published"),
        ("dgx-2", (208, 1, 3328), 10.5 * (3328 / 3264) ** 0.5, "derived"),
        ("DgxA100", (408, 1, 3264), 10.5, "published"),
        ("dgxh100", (400, 1, 3200), 11, "published"),
        ("p100", (102, 4, 408), 3.0, "derived"),
        ("cpu", (32, 51, 1632), 7.4, "derived"),
    ],
)
def test_platform_configs(plan, platform, split, learning_rate, source):
    values = plan("--platform", platform).json
    assert batching(values) == split
    assert values["source"] == source
    assert values["learning_rate"] == pytest.approx(learning_rate, rel=1e-5)


def test_keep_batch_accumulates_and_rescale_moves_learning_rate_and_schedule_together(plan):
    full = plan("--platform=DGX1").json
    kept = plan("--platform=DGX1", "--devices=1", "--scaling=keep-batch").json
    rescaled = plan("--platform=DGX1", "--devices=1", "--scaling=rescale").json
    assert batching(kept) == (208, 8, 1664)
    assert batching(rescaled) == (208, 1, 208)
    assert rescaled["source"] == "derived"
    assert rescaled["learning_rate"] == pytest.approx(3.0 * (208 / 408) ** 0.5, rel=1e-5)
    for key in ("warmup_steps", "decay_steps"):
        assert kept[key] == full[key]
        assert rescaled[key] == pytest.approx(8 * full[key], rel=1e-3)


def test_rescaling_follows_the_official_convergence_points(plan):
    points = resources.files("mlperf_logging") / "rcp_checker/training_3.1.0/rcps_resnet.json"
    for point in json.loads(points.read_text()).values():
        recipe = plan("--platform=DGX1", "--global-batch-size", point["BS"]).json["recipe"]
        official = point["Hyperparams"]
        assert recipe["learning_rate"] == official["opt_base_learning_rate"]
        assert recipe["weight_decay"] == official["opt_weight_decay"]
        assert recipe["momentum"] == official["opt_momentum"]
        assert recipe["warmup_epochs"] == official["opt_learning_rate_warmup_epochs"]
        assert recipe["epochs"] >= max(point["Epochs to converge"]) - 2


def test_decay_steps_are_logged_as_the_reference_logs_them(plan):
    assert plan("--platform=CPU").json["decay_steps"] == pytest.approx(27476, abs=1)


@given(
    world=st.integers(1, 300),
    fits=st.integers(1, 500),
    recipe=st.integers(1, 5000),
    batch=st.none() | st.integers(1, 64),
    total=st.none() | st.integers(1, 4096),
    scaling=st.sampled_from([None, "keep-batch", "rescale"]),
)
def test_a_pinned_batch_is_honoured_or_refused(world, fits, recipe, batch, total, scaling):
    options = Options(batch_size=batch, global_batch_size=total, scaling=scaling)
    pinned = total or (recipe if scaling == "keep-batch" else None)
    if pinned and pinned % (world * (batch or 1)):
        with pytest.raises(InputError, match="does not divide"):
            choose_batching(options, world, fits, recipe, None)
        return
    chosen = choose_batching(options, world, fits, recipe, None)
    assert chosen.batch_size * chosen.accumulation * world == chosen.global_batch_size
    if batch:
        assert chosen.batch_size == batch
    else:
        assert 1 <= chosen.batch_size <= fits
    assert pinned in (None, chosen.global_batch_size)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--devcies=2"], "Did you mean --devices?"),
        (["--set=learning_rat=1"], "Did you mean learning_rate?"),
        (["--set=learning_rate=nan"], "finite"),
        (["--set=learning_rate"], "KEY=VALUE"),
        (["--set=targets.top5=0.9"], "no metric top5"),
        (["--devices=0"], "greater than 0"),
        (["--data="], "--data is empty"),
        (["--platform=DGX3"], "neither a known platform nor a file"),
        (["--platform=DGX1", "--global-batch-size=100"], "--global-batch-size 96"),
        (["--platform=DGX1", "--precision=bf16"], "--precision fp16"),
        (["--platform=CPU", "--precision=tf32"], "CPU has no tf32"),
        (["--platform=P100", "--set=engine.cuda_graphs=true"], "no gradient accumulation"),
        (["--platform=P100", "--compile"], "Leave out --compile"),
    ],
)
def test_bad_options_get_cause_and_fix(plan, arguments, words):
    plan(*arguments).refused(words)


def test_missing_data_and_unknown_benchmarks_are_refused(cli):
    cli("run", "resnet50").refused("--data", "--quick")
    cli("run", "resnet50", "--data=nowhere").refused("nowhere does not exist")
    cli("run", "resnet").refused("Did you mean resnet50?")
    cli("run", "resnet50", "--quick", "--nodes=2").refused("srun, torchrun or mpirun")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_platform_file_as_windows_saves_it(plan, tmp_path, encoding):
    text = PLATFORM + "[benchmarks.resnet50]\nbatch_size = 204\nrecipe.learning_rate = 7\n"
    (tmp_path / "my box.toml").write_text(text, encoding=encoding, newline="\r\n")
    values = plan("--platform", "my box.toml").json
    assert batching(values) == (204, 4, 1632)
    assert values["learning_rate"] == 7
    assert values["platform"]["name"] == "my box"
    assert values["precision"] == "bf16"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLATFORM + "node = 2", "Did you mean nodes?"),
        (PLATFORM + "[benchmarks.resnet]", "Did you mean resnet50?"),
        ("devices = 2", "memory_gb is missing"),
        ("devices = ", "not valid TOML"),
        ("a = " + "[\n" * 5000, "box.toml"),
        ("#\n" * 40000, "limit"),
    ],
    ids=range(6),
)
def test_a_bad_platform_file_is_explained(plan, tmp_path, text, words):
    (tmp_path / "box.toml").write_text(text)
    plan("--platform=box.toml").refused(words)


def test_detection_derives_a_config_for_the_visible_gpus(plan, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(detection, "_ask_nvml", lambda: [detection.Gpu("Tesla T4", 15, 7.5)] * 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    values = plan().json
    assert values["platform"]["name"] == "2x Tesla T4"
    assert values["precision"] == "fp16"
    assert batching(values) == (204, 4, 1632)
    assert values["source"] == "derived"


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ("--set=learning_rate=8", None),
        ("--set=engine.zero=true", None),
        ("--set=engine.telemetry_interval_ms=100", None),
        ("--set=engine.half_weights=true", "engine.half_weights is true"),
        ("--set=targets.top1=0.7", "targets is"),
        ("--set=image_size=160", "image_size is 160, not 224"),
        ("--set=weight_decay=3e-4", "power of two"),
        ("--model=resnet18", "model is resnet18"),
        ("--max-steps=5", "--max-steps"),
        ("--seed=0", "entropy"),
        ("--quick", "quick"),
    ],
)
def test_departures_from_the_rules_are_named(plan, extra, reason):
    reasons = plan("--platform=DGX1", "--clear-caches", extra).json["not_submittable_because"]
    if reason:
        (given,) = reasons
        assert reason in given
    else:
        assert reasons == []


def test_a_cpu_is_never_counted_as_several_devices(plan):
    plan("--platform=CPU", "--set=engine.data_parallel=2").refused("needs GPUs")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("null", None),
        ("{box_ap=0.377}", {"box_ap": 0.377}),
        ('{"top1": 0.7}', {"top1": 0.7}),
        ("(12000, 16000)", [12000, 16000]),
        ("(12000,)", [12000]),
        ("(old) copy (2)", "(old) copy (2)"),
        ('"2.0"', "2.0"),
    ],
)
def test_a_setting_is_toml_json_or_text(text, value):
    assert parse_settings([f"key={text}"]) == {"key": value}


@given(st.text(max_size=30))
def test_any_text_is_a_setting(text):
    assert list(parse_settings([f"key={text}"])) == ["key"]
