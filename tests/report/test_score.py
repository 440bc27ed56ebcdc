import json
import tracemalloc
from pathlib import Path

import pytest

from support import shared_data
from trainmark.records.reader import read_log


@pytest.fixture
def score(cli):
    def call(*paths):
        (only,) = cli("score", *paths, "--json").json["scores"]
        return only

    return call


def rewrite(paths, change):
    for path in paths:
        path.write_bytes(change(path.read_bytes()))


def test_the_real_logs_get_their_official_scores_and_nothing_is_written(cli, tmp_path):
    scores = cli("score", shared_data("mlperf-logs"), "--json").json["scores"]
    by_name = {score["benchmark"]: score for score in scores}
    assert by_name.keys() == {"resnet", "bert", "maskrcnn"}
    for benchmark, minutes, unscaled_minutes, aborted in [
        ("resnet", 13.5791, 13.5220, ["result_2.txt"]),
        ("bert", 5.4688, 5.4688, []),
        ("maskrcnn", 19.1798, 19.1798, ["result_2.txt"]),
    ]:
        score = by_name[benchmark]
        assert round(score["minutes"], 4) == minutes
        assert round(score["unscaled_minutes"], 4) == unscaled_minutes
        failed = [Path(run["path"]).name for run in score["runs"] if run["status"] == "aborted"]
        assert failed == aborted
        assert score["valid"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "mangle",
    [
        lambda log: log.replace(b"\n", b"\r\n"),
        lambda log: log.replace(b":::MLLOG", b"[node3] \xff\x00 7: :::MLLOG"),
        lambda log: log.replace(b"}}\n", b"}}another rank {wrote} here"),
        lambda log: log.decode(errors="replace").encode("utf-16"),
        lambda log: log.replace(b"\n", b"x" * 997) + b"y" * 3_000_000,
    ],
    ids=["crlf", "prefix and stray bytes", "interleaved", "utf-16", "one endless line"],
)
def test_mangled_logs_score_the_same(score, nvidia, mangle):
    rewrite(nvidia, mangle)
    before = [path.read_bytes() for path in nvidia]
    scored = score(nvidia[0].parent)
    assert round(scored["minutes"], 4) == 13.5791
    assert scored["valid"] is True
    assert scored["dropped"] == [str(nvidia[0]), str(nvidia[2])]
    assert [path.read_bytes() for path in nvidia] == before


def test_a_cut_off_run_is_failed_and_its_line_is_named(cli, score, nvidia):
    rewrite(nvidia[:1], lambda log: log[: log.index(b'"run_stop"') + 15])
    scored, line = score(*nvidia), nvidia[0].read_bytes().count(b"\n") + 1
    assert scored["runs"][0]["status"] == "unfinished"
    assert f"line {line} cannot be read" in scored["runs"][0]["objections"]
    assert scored["minutes"] is None
    assert scored["valid"] is False
    assert "too many runs failed" in scored["problems"][0]
    assert cli("score", "--check", *nvidia).code == 1


def test_what_keeps_a_set_from_being_valid_is_named(score, nvidia):
    assert score(*nvidia[:4])["problems"] == ["the rules want exactly 5 runs, not 4"]
    rewrite(nvidia, lambda log: log.replace(b'"epoch_num": 35', b'"epoch_num": 20'))
    assert "converged faster than the reference allows" in score(*nvidia)["problems"][0]
    nvidia[1].write_bytes(nvidia[0].read_bytes())
    assert "seeds are repeated" in score(*nvidia)["problems"][0]
    rewrite(nvidia[:1], lambda log: log + nvidia[3].read_bytes())
    assert "several runs in one file" in score(*nvidia)["runs"][0]["status"]


def test_a_log_cannot_choose_the_rule_file(score, nvidia):
    rewrite(nvidia, lambda log: log.replace(b'"value": "lars"', b'"value": "../x"'))
    assert "opt_name is not a plain name" in score(*nvidia)["runs"][0]["objections"][0]


def test_run_folders_score_what_their_results_say(score, runs):
    times = sorted(
        json.loads(path.read_text())["time_to_train_s"] for path in runs.glob("*/result.json")
    )
    scored = score(runs)
    assert scored["minutes"] * 60 == pytest.approx(sum(times[1:4]) / 3, abs=1e-3)
    assert scored["division"] == "open"
    assert scored["valid"] is True


def test_a_run_that_died_while_starting_still_counts_as_failed(score, runs):
    for file in (runs / "run_3").glob("*.*"):
        file.unlink()
    scored = score(runs)
    assert [run["status"] for run in scored["runs"]] == ["success"] * 4 + ["unfinished"]
    assert str(runs / "run_3") in scored["dropped"]


def test_paths_without_runs_are_refused(cli, tmp_path):
    cli("score", "nowhere").refused("does not exist")
    (tmp_path / "notes.txt").write_text("hello")
    cli("score", ".").refused("holds no run")


def test_a_large_log_is_read_in_bounded_memory(tmp_path):
    noise = ':::MLLOG {"key": "tracked_stats", "value": "%s"}\n' % ("x" * 1000)
    with (tmp_path / "big.log").open("w") as file:
        file.writelines([noise] * 50_000 + ["y" * 1_000_000] * 50)
    tracemalloc.start()
    read_log(tmp_path / "big.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def as_round_0_6(log):
    events = (
        json.loads(line.partition(b":::MLLOG ")[2])
        for line in log.splitlines()
        if b":::MLLOG" in line
    )
    lines = (
        f":::MLL {event['time_ms'] / 1000:.3f} {event['key']}: "
        + json.dumps({"value": event["value"], "metadata": event["metadata"]})
        for event in events
    )
    return "\n".join(lines).encode()


def test_logs_in_the_form_of_round_0_6_score_the_same(score, nvidia):
    rewrite(nvidia, as_round_0_6)
    assert round(score(nvidia[0].parent)["minutes"], 4) == 13.5791


def test_finished_runs_under_other_rules_get_their_mean_and_are_not_valid(score, nvidia):
    rewrite(nvidia, lambda log: log.replace(b"lars_epsilon", b"another_key"))
    scored = score(nvidia[0].parent)
    assert round(scored["minutes"], 4) == 13.5220
    assert scored["valid"] is False
    assert "not compliant with the MLPerf 3.1 rules" in scored["problems"][0]


def test_the_first_rounds_format_is_named(cli, tmp_path):
    (tmp_path / "result_0.txt").write_text(":::MLPv0.5.0 resnet 1541635651.95 (a.py:1) run_start")
    cli("score", ".").refused("MLPerf 0.5")
