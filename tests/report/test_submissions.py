"""Logs as submitters file them get the figure that the official summarizer gives."""

import json
import shutil

import pytest
from mlperf_logging.result_summarizer import result_summarizer as summarizer

RESNET, WEAK = "Acme/results/box/resnet", "Acme/results/box/weak/deepcam"


def write_log(path, minutes, benchmark="resnet", start_minute=0, **changes):
    values = {"submission_org": "Acme", "submission_platform": "box", "submission_status": "onprem"}
    values |= {"submission_division": "open", "submission_benchmark": benchmark, "seed": path.stem}
    values |= {"cache_clear": True, "global_batch_size": 256, "gradient_accumulation_steps": 1}
    values |= {"train_samples": 100, "eval_samples": 10}
    values |= {"number_of_nodes": 1, "accelerators_per_node": 8} | changes
    opening = [*values.items(), *dict.fromkeys(["init_start", "init_stop", "run_start"]).items()]
    closing = [("block_stop", None), ("eval_accuracy", 0.9), ("run_stop", None)]
    metadata = {"first_epoch_num": 1, "epoch_count": 1, "epoch_num": 1, "status": "success"}
    lines = [
        {"time_ms": int(60e3 * minute), "key": key, "value": value, "metadata": metadata}
        for minute, events in (
            (start_minute, [*opening, ("block_start", None)]),
            (start_minute + minutes, closing),
        )
        for key, value in events
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f":::MLLOG {json.dumps(line)}\n" for line in lines))


@pytest.fixture
def logs(tmp_path):
    for number in range(5):
        write_log(tmp_path / RESNET / f"result_{number}.txt", 8 + number)
    return tmp_path / RESNET


@pytest.fixture
def score(cli):
    def call(path=".", ruleset="4.0"):
        (only,) = cli("score", path, "--ruleset", ruleset, "--json").json["scores"]
        return only

    return call


def official_minutes(folder, ruleset="4.0.0"):
    arguments = ("resnet", "box", False, str(folder), "training", ruleset)
    return summarizer._compute_strong_score_standalone(*arguments)[0]


def damage(path, key):
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(f"{line[:-40]}\n" if f'"{key}"' in line else line for line in lines))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_scaling_file_is_applied(cli, score, logs, tmp_path, encoding):
    (logs / "scaling.json").write_text('{"scaling_factor": 1.05}')
    official = official_minutes(logs)
    (logs / "scaling.json").write_text('{"scaling_factor": 1.05}\r\n', encoding=encoding)
    assert score()["minutes"] == official == 10.5
    assert "scaling.json scales the mean by 1.05" in cli("score", ".", "--ruleset=4.0").out
    cli("report", ".", "--ruleset=4.0", "--out=report.md")
    assert "in 10.5 min" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("factor", ['"1.05"', "0", "-1", "true", "NaN", "1e999", "null", "1,05"])
def test_a_scaling_file_without_a_factor_is_refused(cli, logs, factor):
    (logs / "scaling.json").write_text(f'{{"scaling_factor": {factor}}}')
    cli("score", ".").refused("scaling.json")


def test_a_scaling_file_that_the_convergence_check_disputes_is_named(score, nvidia):
    nvidia[0].with_name("scaling.json").write_text('{"scaling_factor": 1.1}')
    scored = score(nvidia[0].parent, "3.1")
    assert scored["minutes"] == pytest.approx(13.5220 * 1.1, abs=1e-4)
    assert "although the convergence check gives 1.004" in scored["remarks"][0]


@pytest.mark.parametrize("key", ["global_batch_size", "submission_benchmark", "seed", "run_stop"])
def test_a_damaged_log_counts_as_the_slowest_of_its_set(score, logs, tmp_path, key):
    damage(logs / "result_0.txt", key)
    official = official_minutes(logs)
    for folder in (logs, shutil.copytree(logs, tmp_path / "any name")):
        scored = score(folder)
        assert scored["minutes"] == 11
        assert scored["valid"] is True
        assert official == 11


def test_a_damaged_log_does_not_fail_the_convergence_check(score, nvidia):
    damage(nvidia[2], "global_batch_size")
    scored = score(nvidia[0].parent, "3.1")
    assert round(scored["minutes"], 4) == 13.5791
    assert scored["valid"] is True


def test_each_folder_is_one_set_with_a_remark_on_what_differs(cli, score, logs, tmp_path):
    write_log(logs / "result_0.txt", 8, submission_org="YOUR_NAME", global_batch_size=512)
    scored = score()
    assert scored["minutes"] == official_minutes(logs)
    assert scored["valid"] is True
    assert sorted(scored["remarks"]) == [
        "the logs differ in global_batch_size: 512, 256",
        "the logs differ in organisation: YOUR_NAME, Acme",
    ]
    shutil.copytree(tmp_path / "Acme", tmp_path / "next round")
    assert [len(each["runs"]) for each in cli("score", ".", "--json").json["scores"]] == [5, 5]


def test_our_own_unlike_runs_in_one_folder_are_not_valid(cli, runs, tmp_path):
    (tmp_path / RESNET).mkdir(parents=True)
    for number, log in enumerate(sorted(runs.glob("*/mllog.txt"))):
        text = log.read_text().replace('"devices": "1"', f'"devices": "{1 + number % 2}"')
        (tmp_path / RESNET / f"result_{number}.txt").write_text(text)
    (scored,) = cli("score", "Acme", "--json").json["scores"]
    assert scored["problems"] == ["the runs are not alike in devices"]


def test_hpc_logs_are_judged_by_the_hpc_rules(cli, score, tmp_path):
    weak = tmp_path / WEAK
    for number in range(6):
        write_log(weak / f"result_{number}.txt", 8 + number, "deepcam", start_minute=number)
    damage(weak / "result_5.txt", "train_samples")
    arguments = ("deepcam", "box", False, str(weak), "hpc", "3.0.0")
    official, _ = summarizer._compute_weak_score_standalone(*arguments)
    scored = score(ruleset="hpc_3.0.0")
    assert scored["system"] == "box"
    assert scored["valid"] is True
    assert scored["minutes"] == official["deepcam:time_to_train_all"] == 16
    assert scored["models"] == official["deepcam:number_of_models"] == 5
    assert "MLPerf HPC scores weak scaling" in cli("score", ".").out

    (weak / "result_5.txt").unlink()
    weak.parent.rename(weak.parent.with_name("strong"))
    (scored,) = cli("score", ".", "--json").json["scores"]
    assert scored["ruleset"] == "hpc_3.0.0"
    assert scored["minutes"] == 10
    assert scored["valid"] is True
    cli("plan", "resnet50", "--ruleset=hpc_3.0.0").refused("cannot be run under")
