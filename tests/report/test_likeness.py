"""Only like is averaged with like, and only the same work is compared by its time."""

import csv
import json
import re
import shutil

import pytest

from support import checker_objections, execute, log_events, settings
from trainmark.files import safe_name

DAY_MS = 86_400_000


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def edit_log(path, change):
    """Replace each event with what `change` returns for it, and drop it if that is false."""
    events = [json.loads(line.removeprefix(":::MLLOG ")) for line in path.read_text().splitlines()]
    kept = filter(None, map(change, events))
    path.write_text("".join(f":::MLLOG {json.dumps(event)}\n" for event in kept))


def change_value(path, key, change):
    edit_log(
        path,
        lambda event: event | {"value": change(event["value"])} if event["key"] == key else event,
    )


def bare_logs(runs):
    (runs.parent / "logs").mkdir()
    return [
        shutil.copy(run / "mllog.txt", runs.parent / f"logs/{run.name}.txt")
        for run in sorted(runs.iterdir())
    ]


def scores(cli, *arguments):
    return cli("score", *arguments, "--json").json["scores"]


def other_torch(run):
    edit(run / "system.json", lambda system: system["versions"].update(torch="1.0"))


def other_host(run):
    edit(run / "system.json", lambda system: system["nodes"][0].update(host="n9"))


def other_date(run):
    edit_log(run / "mllog.txt", lambda event: event | {"time_ms": event["time_ms"] - 40 * DAY_MS})


def other_workers(run):
    edit(run / "config.json", lambda config: config["options"].update(workers=7))


CHANGES = {"torch": other_torch, "hosts": other_host, "date": other_date, "workers": other_workers}


@pytest.mark.parametrize("what", CHANGES)
def test_runs_that_differ_are_shown_apart_with_what_differs(cli, runs, tmp_path, what):
    for name in ("run_1", "run_3"):
        CHANGES[what](runs / name)
    sets = scores(cli, runs)
    assert [len(score["runs"]) for score in sets] == [3, 2]
    for score in sets:
        assert list(score["differs"]) == [what]
        assert not score["valid"]
    assert len(scores(cli, runs, "--pool")) == (1 if what in ("hosts", "date") else 2)
    cli("package", runs, "--org=A", "--out=made", "--division=open").refused(what)
    cli("report", runs, "--out=report.md")
    assert f"| {what} |" in (tmp_path / "report.md").read_text().partition("that differ")[2]


@pytest.mark.parametrize(
    ("options", "basis"),
    [
        (["--max-steps=2"], "throughput; other work"),
        (["--set=steps=10"], "throughput; other work"),
        (["--batch-size=6"], "time to train"),
    ],
)
def test_only_the_same_work_is_compared_by_time(toy, cli, tmp_path, options, basis):
    toy("--set=targets={}")
    toy("--set=targets={}", *options)
    cli("report", "results", "--out=report.md")
    report = (tmp_path / "report.md").read_text()
    assert re.findall(r"x \| ([^|]+) \|", report)[1] == basis
    assert "| trainmark run " in report


@pytest.mark.parametrize(
    "stored",
    [
        {"not_submittable_because": ["the run starts from trained weights"]},
        {"not_submittable_because": ["any words"], "not_submittable_codes": ["trained_weights"]},
    ],
    ids=["as release 0.1.0 stored it", "by its code"],
)
def test_trained_weights_give_no_valid_score(cli, runs, stored):
    def store(result):
        del result["not_submittable_codes"]
        result.update(stored)

    for run in runs.iterdir():
        edit(run / "config.json", lambda config: config["options"].update(weights="/trained"))
        edit(run / "result.json", store)
    assert scores(cli, runs)[0]["problems"] == ["the runs start from trained weights"]


def test_runs_with_and_without_codes_or_in_other_words_are_one_valid_set(cli, runs):
    (before,) = scores(cli, runs)
    edit(runs / "run_0/result.json", lambda result: result.pop("not_submittable_codes"))
    edit(
        runs / "run_1/result.json",
        lambda result: result.update(
            not_submittable_because=["reworded" for _ in result["not_submittable_codes"]]
        ),
    )
    (after,) = scores(cli, runs)
    assert after["valid"]
    assert after == before | {"departures": [*before["departures"], "reworded"]}


def test_a_lowered_target_is_not_valid_anywhere(cli, runs, tmp_path):
    for run in runs.iterdir():
        edit(run / "config.json", lambda config: config["recipe"].update(targets={"top1": 1e-6}))
        log = run / "mllog.txt"
        # As earlier releases logged it.
        log.write_text(log.read_text().replace('"top1 0.9"', "\"{'top1': 1e-06}\""))
    problem = "the target is easier than the recipe's top1 0.75"
    for paths in ([runs], bare_logs(runs)):
        (score,) = scores(cli, *paths)
        assert score["problems"] == [problem]
        assert not score["valid"]
    assert re.search(f"not valid +{problem}", cli("score", runs).out)
    cli("report", runs, "--out=report.csv")
    with (tmp_path / "report.csv").open(newline="") as file:
        rows = {(row["valid"], row["not_valid_because"]) for row in csv.DictReader(file)}
    assert rows == {("False", problem)}
    cli("report", runs, "--out=report.md")
    assert "Reached a lowered target in" in (tmp_path / "report.md").read_text()
    cli("package", runs, "--org=A", "--out=made", "--division=open").refused(problem)


@pytest.mark.parametrize(
    ("benchmark", "targets", "is_lowered"),
    [
        ("llama31_8b", {"loss": 3.4}, True),
        ("llama31_8b", {"loss": 3.2}, False),
        ("maskrcnn", {"box_ap": 0.5}, True),
        ("maskrcnn", {"box_ap": 0.5, "mask_ap": 0.338}, True),
        ("maskrcnn", {"box_ap": 0.377, "mask_ap": 0.339}, False),
    ],
)
def test_each_metric_is_held_to_its_target_in_its_direction(
    cli, tmp_path, benchmark, targets, is_lowered
):
    traits = {"work": {"targets": targets}, "settings": {}, "system": {}}
    events = {"submission_benchmark": benchmark, "trainmark_traits": traits}
    lines = ({"time_ms": 1, "key": key, "value": events[key], "metadata": {}} for key in events)
    (tmp_path / "a.log").write_text("".join(f":::MLLOG {json.dumps(line)}\n" for line in lines))
    assert ("target is easier" in cli("score", "a.log").out) == is_lowered


def test_a_log_says_what_its_result_says(cli, tmp_path):
    command = ["run", "bert", "--quick", "--json", "--org=x :::MLLOG y global_batch_size"]
    command += settings(duplicates=1)
    first = cli(*command, "--max-steps=1").json["run_folder"]
    changed = [f"--weights={first}", "--set=targets.masked_lm_accuracy=0.99"]
    second = cli(*command, *changed, "--max-steps=1").json["run_folder"]
    result = cli("run", "bert", "--resume", second, "--max-steps=2", "--json").json
    (logged,) = (event["value"] for event in log_events(second, "trainmark_departures"))
    assert logged == result["not_submittable_because"][:-1]
    (codes,) = (event["value"] for event in log_events(second, "trainmark_departure_codes"))
    assert result["not_submittable_codes"] == [*codes, "unsuccessful"]
    for code, words in [
        ("changed_recipe", "targets is"),
        ("max_steps", "--max-steps"),
        ("trained_weights", "trained weights"),
        ("resumed", "resumed"),
    ]:
        (index,) = (index for index, sentence in enumerate(logged) if words in sentence)
        assert codes[index] == code
    assert log_events(second, "submission_org")[0]["value"] == "x :::MLLOG y global_batch_size"
    assert (tmp_path / second / "mllog.txt").read_text().count("global_batch_size") == 1
    assert checker_objections(second, tmp_path) == []
    assert scores(cli, second)[0]["runs"][0]["objections"] == []


def test_bare_logs_are_grouped_and_judged_like_their_folders(cli, runs):
    logs = bare_logs(runs)
    assert scores(cli, *logs)[0]["valid"]
    change_value(logs[0], "trainmark_departures", lambda sentences: [*sentences, "any words"])
    change_value(logs[0], "trainmark_departure_codes", lambda codes: [*codes, "resumed"])
    assert "run_0.txt resumed" in scores(cli, *logs)[0]["problems"][0]
    change_value(
        logs[1],
        "trainmark_traits",
        lambda traits: traits | {"settings": traits["settings"] | {"devices": "2"}},
    )
    differs = [score["differs"] for score in scores(cli, *logs)]
    assert differs == [{"devices": "1"}, {"devices": "2"}]


def test_a_bare_log_without_codes_is_known_as_resumed_by_its_sentence(cli, runs):
    logs = bare_logs(runs)
    edit_log(logs[0], lambda event: event["key"] != "trainmark_departure_codes" and event)
    resumed = "the run was resumed from a checkpoint"
    change_value(logs[0], "trainmark_departures", lambda sentences: [*sentences, resumed])
    assert "run_0.txt resumed" in scores(cli, *logs)[0]["problems"][0]


def test_bare_logs_of_the_first_release_are_judged_by_what_they_show(cli, runs):
    logs = bare_logs(runs)
    for log in logs:
        edit_log(log, lambda event: not event["key"].startswith("trainmark") and event)
    assert scores(cli, *logs)[0]["valid"]
    later = ("block_start", "eval_start", "eval_stop", "eval_accuracy", "block_stop", "run_stop")

    def delayed(event):
        return event | {"time_ms": event["time_ms"] + 600_000} if event["key"] in later else event

    edit_log(logs[0], delayed)
    assert "seems to have been resumed" in scores(cli, *logs)[0]["problems"][0]
    change_value(logs[1], "model_bn_span", lambda _: 2)
    assert [len(score["runs"]) for score in scores(cli, *logs)] == [4, 1]


def test_a_set_that_lacks_a_result_is_not_valid(cli, runs):
    (runs / "run_0/result.json").unlink()
    assert scores(cli, runs)[0]["problems"] == ["result.json is missing from run_0"]
    cli("package", runs, "--org=A", "--out=made", "--division=open").refused("result.json")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("北京大学", "北京大学"),
        ("Socie\u0301té Générale", "Société_Générale"),
        ("../हिंदी*", "हिंदी"),
    ],
)
def test_names_in_any_script_survive(name, kept):
    assert safe_name(name) == kept


def test_a_package_takes_any_name_a_published_description_and_relative_folders(cli, runs, tmp_path):
    extras = {"framework_name": "PyTorch", "power_supplies": [{"kw": 3}], "system_type": ""}
    given = {"other_software_stack": {"cuda": "12.2", "nccl": 2}, "cooling": None}
    (tmp_path / "system.json").write_text(json.dumps(given | extras), encoding="utf-16")
    options = ["--org=北京大学", "--out=made", "--division=open", "--system=system.json"]
    assert cli("package", runs, *options).code == 0
    (described,) = tmp_path.glob("made/北京大学/systems/*.json")
    assert json.loads(described.read_text())["other_software_stack"] == "cuda 12.2, nccl 2"
    assert "targets is top1 0.9, not top1 0.75" in json.loads(described.read_text())["sw_notes"]
    assert json.loads(described.read_text()).items() >= (extras | {"cooling": ""}).items()
    (script,) = tmp_path.glob("made/*/benchmarks/*/implementations/*/init_datasets.sh")
    python = script.with_name(".venv") / "bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to("/bin/echo")
    assert execute([script], cwd=tmp_path, DATADIR="runs").out.split()[-1] == str(runs)
