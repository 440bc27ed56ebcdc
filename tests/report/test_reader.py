"""One reader opens stored files, upgrades old ones, and refuses those of a newer release."""

import json
import re
import shutil

import pytest

import trainmark
from support import ROOT, TOY
from trainmark.plan.departures import DepartureCode
from trainmark.records.reader import read_config, read_system
from trainmark.records.upgrades import upgrade_departures


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


@pytest.mark.parametrize("name", ["result.json", "config.json", "system.json"])
def test_a_newer_or_damaged_file_of_a_run_is_refused(cli, runs, name):
    path = runs / "run_0" / name
    edit(path, lambda values: values | {"format_version": 2})
    cli("score", runs).refused(name, "newer trainmark")
    path.write_text("[]")
    cli("score", runs).refused(name, "Restore it")


@pytest.mark.parametrize("name", ["accept.json", "throughput_0.json"])
def test_a_newer_acceptance_or_measurement_is_refused(cli, tmp_path, name):
    (tmp_path / name).write_text('{"format_version": 2}')
    cli("compare", name, name).refused(name, "newer trainmark")


def test_a_run_is_read_without_importing_its_benchmark(cli, runs):
    for path in runs.glob("*/config.json"):
        edit(path, lambda config: config | {"locator": "/a/folder/that/is/gone"})
    assert cli("score", runs, "--json").json["scores"][0]["valid"]


def test_the_system_record_holds_exactly_what_the_file_does(runs):
    stored = json.loads((runs / "run_0/system.json").read_text())
    assert read_system(runs / "run_0").describe() == stored


def test_a_config_of_the_first_release_gets_its_ruleset_and_plain_kernels(runs):
    def as_then(config):
        return without(config, "ruleset") | {"options": without(config["options"], "kernels")}

    edit(runs / "run_0/config.json", as_then)
    config = read_config(runs / "run_0")
    assert config.ruleset == "3.1.0"
    assert config.options.kernels == "plain"


def test_a_result_without_codes_gets_those_that_it_would_have_had(runs):
    stored = trainmark.read_result(runs / "run_0")
    assert {"quick_recipe", "changed_recipe", "unofficial_data"} <= {*stored.not_submittable_codes}
    edit(runs / "run_0/result.json", lambda result: without(result, "not_submittable_codes"))
    assert trainmark.read_result(runs / "run_0") == stored


@pytest.mark.parametrize(
    ("sentence", "code"),
    [
        ("squad is not an MLPerf benchmark", "not_mlperf"),
        ("the seed was chosen (--seed), and the rules want it from entropy", "chosen_seed"),
        ("the page cache could not be cleared on every node", "caches_not_cleared"),
        ("the run does not start from MLPerf's checkpoint", "unofficial_weights"),
        ("the run ended as diverged", "unsuccessful"),
        ("my model was resumed from a checkpoint", "other"),
    ],
)
def test_a_sentence_of_release_0_1_gets_its_code(sentence, code):
    assert upgrade_departures(None, [sentence]) == ((code, sentence),)


def test_a_benchmarks_plain_sentence_is_stored_with_the_code_other(cli, tmp_path):
    ours = shutil.copytree(TOY, tmp_path / "ours")
    start = "    def build_model(self):\n"
    departure = '        self.departures.append("it uses our tokenizer")\n'
    (ours / "train.py").write_text((TOY / "train.py").read_text().replace(start, start + departure))
    result = trainmark.read_result(cli("run", ours, "--json").json["run_folder"])
    assert ("other", "it uses our tokenizer") in result.departures
    assert "it uses our tokenizer" in cli("score", "results").out


def test_the_manual_lists_every_code():
    manual = (ROOT / "docs/run-folder.md").read_text()
    section = manual.partition("## Reasons against submitting")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)`", section, re.M)) == set(DepartureCode)
