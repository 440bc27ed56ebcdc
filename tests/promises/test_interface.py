"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

import trainmark
from record_release import interface
from support import losses

#: A value other than the default for each `engine.*` setting, and what it needs beside it.
NO_TARGET = "--set=targets={}"
ENGINE_SETTINGS = {
    "synthetic_samples": (80, NO_TARGET),
    "evaluate": (False, NO_TARGET),
    "epoch_checkpoints": (True,),
    "start_from": ("runs/line/run_0/checkpoints/step_000000002.pt",),
    "zero": (True,),
    "data_parallel": (1,),
    "always_distribute": (True,),
    "find_unused_parameters": (True, "--set=engine.always_distribute=true"),
    "backend": ("gloo", "--set=engine.always_distribute=true"),
    "half_weights": (True, "--precision=fp16"),
    "report_every": (1,),
    "telemetry_interval_ms": (50,),
}


@pytest.fixture
def upgraded_line(release):
    """Take the changelog's upgrade step, which the first release's `line` needs."""
    manifest = Path("line/benchmark.toml")
    if "better" not in manifest.read_text():
        manifest.write_text('better = { loss = "less" }\n' + manifest.read_text())


def assert_takes_the_same_calls(now, then, where):
    """Parameters are (name, kind, is required). New ones must come last, with a default."""
    assert [parameter[:2] for parameter in now[: len(then)]] == [
        parameter[:2] for parameter in then
    ], where
    was_required = {name for name, _, is_required in then if is_required}
    assert {name for name, _, is_required in now if is_required} <= was_required, where


def test_public_names_take_the_same_calls(release):
    now = interface()
    assert set(release["names"]) <= set(now["names"])
    for name, parameters in release["signatures"].items():
        assert_takes_the_same_calls(now["signatures"][name], parameters, name)
    for owner, methods in release["methods"].items():
        for name, parameters in methods.items():
            assert_takes_the_same_calls(now["methods"][owner][name], parameters, name)
    assert now["abstract"] == release["abstract"]


def test_keys_are_still_known_and_no_more_are_required(release):
    for record, keys in interface()["keys"].items():
        then = release["keys"][record]
        assert then.keys() <= keys.keys(), record
        assert [key for key, is_required in keys.items() if is_required and not then.get(key)] == []


def test_commands_keep_their_options_and_choices(release):
    now = interface()["options"]
    for command, options in release["options"].items():
        for flag, choices in options.items():
            assert set(choices) <= set(now[command][flag]), (command, flag)


def test_every_recipe_key_can_still_be_set(release, cli):
    for name, then in release["plans"].items():
        benchmark, platform = name.split()
        settings = [f"--set={key}={json.dumps(value)}" for key, value in then["recipe"].items()]
        now = cli("plan", benchmark, f"--platform={platform}", *settings, "--json").json
        assert then.keys() <= now.keys(), name
        kept = {key: now["recipe"][key] for key in then["recipe"]}
        kept["engine"] = {key: kept["engine"][key] for key in then["recipe"]["engine"]}
        assert kept == then["recipe"], name
        for key in ("warmup_steps", "decay_steps", "max_steps"):
            assert now[key] == then[key], (name, key)


@pytest.mark.parametrize("key", ENGINE_SETTINGS)
@pytest.mark.usefixtures("upgraded_line")
def test_each_engine_setting_still_trains(release, cli, key):
    # `cuda_graphs` needs a GPU; tests/gpu trains with it.
    assert {*ENGINE_SETTINGS, "cuda_graphs"} >= set(
        release["plans"]["bert CPU"]["recipe"]["engine"]
    )
    value, *needed = ENGINE_SETTINGS[key]
    setting = f"--set=engine.{key}={json.dumps(value)}"
    result = cli("run", "./line", setting, *needed, "--seed=1", "--max-steps=8", "--json").json
    first, *_, last = losses(result["run_folder"])
    assert (result["steps"], last < first) == (8, True)


@pytest.mark.usefixtures("upgraded_line")
def test_the_benchmark_from_the_releases_manual_reaches_its_target(release):
    (result,) = trainmark.run("./line", seed=1)
    assert (result.status, result.eval_samples) == ("success", 100)
    assert result.metrics["loss"] <= 0.001
    assert losses(result.run_folder)[:4] == pytest.approx(release["losses"]["line"], rel=1e-4)
