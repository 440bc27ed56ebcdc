"""`selftest` in real processes, on a benchmark that has a fault on demand."""

import json
import shutil
import socket
import time
from pathlib import Path

import pytest

from support import TOY, TRAINMARK, execute
from trainmark.launch.job import execute as execute_here
from trainmark.measure import selftest
from trainmark.measure.selftest import plan_rows, without_secrets
from trainmark.plan import detection
from trainmark.plan.detection import Gpu
from trainmark.plan.options import Options
from trainmark.records.selftest_report import MachineOutcome

SECRET = "hf_0123456789secret"
WITH_A_FAULT = """

import ctypes, json, pathlib

class Faulty(Toy):
    def build_model(self):
        variant = "compiled" if self.plan.compile else self.plan.kernels
        self.fault = json.loads(os.environ["FAULTS"]).get(variant)
        shutil.copy(self.plan.options.out, f"seen_by_{variant}.json")
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "exception":
            raise ValueError(f"no entry with {os.environ['HF_TOKEN']}")
        if self.fault == "hang":
            time.sleep(600)
        return super().build_model()

    def compile(self, model):
        factor = 3 if self.fault == "wrong" else 1

        def forward(inputs, eager=model.forward):
            return eager(inputs) * (factor if torch.compiler.is_compiling() else 1)

        model.forward = torch.compile(forward, backend="eager")

    def loss(self, model, batch):
        return super().loss(model, (*batch[:2], self.fault))
"""


@pytest.fixture
def with_faults(cli, tmp_path, monkeypatch):
    folder = shutil.copytree(TOY, tmp_path / "toy")
    manifest, code = folder / "benchmark.toml", folder / "train.py"
    manifest.write_text(manifest.read_text().replace("train:Toy", "train:Faulty"))
    code.write_text(f"import shutil\n{code.read_text()}{WITH_A_FAULT}")
    monkeypatch.setenv("HF_TOKEN", SECRET)

    def run(minutes=5, **faults):
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        options = ["--quick", "--benchmarks=./toy", "--out=new/self.json", "--json"]
        ran = cli("selftest", *options, "--minutes", minutes)
        assert ran.json == json.loads(Path("new/self.json").read_text())
        return ran, {row["variant"]: row for row in ran.json["rows"]}

    return run


@pytest.mark.system
def test_a_crash_loses_one_row_and_leaves_its_traceback_without_secrets(with_faults):
    ran, rows = with_faults(auto="segfault", plain="exception")
    assert ran.code == 1
    assert ran.json["status"] == "failed"
    assert "SIGSEGV" in rows["auto"]["error"]
    assert "build_model" in rows["auto"]["traceback"]
    assert "ValueError: no entry with $HF_TOKEN" in rows["plain"]["error"]
    assert rows["compiled"]["samples_per_s"] > 0
    assert rows["compiled"]["wrong"] == []
    assert "aten::addmm" in [kernel["name"] for kernel in rows["compiled"]["costliest_kernels"]]
    assert {"torch", "source_digest"} <= ran.json["machine"]["versions"].keys()
    assert SECRET not in ran.out
    assert f'"{socket.gethostname()}"' not in ran.out
    so_far = json.loads(Path("seen_by_plain.json").read_text())
    assert [row["status"] for row in so_far["rows"]] == ["failed", "not run", "not run"]


@pytest.mark.system
def test_wrong_values_exit_with_1_and_get_no_throughput(with_faults):
    ran, rows = with_faults(plain="nan", compiled="wrong")
    assert ran.code == 1
    assert "Values are wrong" in ran.err
    assert [row["wrong"] for row in rows.values()] == [[], ["the loss"], ["compiled"]]
    assert ["samples_per_s" in row for row in rows.values()] == [True, False, False]


@pytest.mark.system
def test_a_hang_loses_one_row_and_shows_where_it_was(with_faults, monkeypatch):
    monkeypatch.setattr(selftest, "_LONGEST_ROW_S", 40)
    ran, rows = with_faults(plain="hang")
    assert [row["status"] for row in rows.values()] == ["measured", "timed out", "measured"]
    assert "time.sleep(600)" in rows["plain"]["traceback"]
    assert ran.code == 0
    assert ran.json["status"] == "incomplete"
    assert "unchecked" in ran.err


@pytest.fixture
def only_auto_in_this_process(monkeypatch):
    def why_impossible(plan):
        return "" if (plan.kernels, plan.precision) == ("auto", "fp32") else "not wanted"

    monkeypatch.setattr(selftest, "spawn", lambda task, plan, deadline: execute_here(task, plan))
    monkeypatch.setattr(selftest, "_why_impossible", why_impossible)
    # It would take pytest's own handler of crashes away.
    monkeypatch.setattr("faulthandler.enable", lambda *arguments, **keywords: None)


@pytest.mark.usefixtures("only_auto_in_this_process")
def test_code_that_went_unchecked_for_lack_of_time_is_no_success(cli, monkeypatch):
    monkeypatch.setattr("trainmark.measure.selftest_jobs._FRACTION_FOR_TUNING", 0)
    ran = cli("selftest", "--quick", "--benchmarks=bert", "--json")
    assert ran.json["status"] == "incomplete"
    assert ran.json["rows"][0]["unchecked"] == ["linear"]
    assert "went unchecked in bert auto" in ran.err


@pytest.mark.usefixtures("only_auto_in_this_process")
def test_a_wrong_operator_is_reported_although_its_row_is_lost_later(cli, monkeypatch):
    def lost(*arguments):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr("trainmark.kernels.self_check.error_of", lambda *arguments: 7.0)
    monkeypatch.setattr("trainmark.train.tuning.whole_step.WholeStep.release_memory", lost)
    ran = cli("selftest", "--quick", "--benchmarks=bert", "--json")
    row = ran.json["rows"][0]
    assert ran.code == 1
    assert row["status"] == "wrong"
    assert row["wrong"] == ["linear"]
    assert "illegal memory access" in row["error"]


def test_with_no_time_for_any_row_it_does_not_pass(cli):
    ran = cli("selftest", "--quick", "--minutes=0.01", "--out=self.json")
    rows = json.loads(Path("self.json").read_text())["rows"]
    assert ran.code == 1
    assert len(rows) == 15
    assert {row["status"] for row in rows} == {"not run"}
    assert cli("selftest", "--quick", "--minutes=0.01", "--out=self.json").code == 1


def test_a_machine_whose_gpu_is_not_seen_does_not_pass(cli, monkeypatch):
    measurement = cli("throughput", TOY, "--steps=1", "--json").json

    def run_job(job_class, outcome_class, plan, limit_s):
        if outcome_class is MachineOutcome:
            return MachineOutcome(status="measured")
        return outcome_class(status="measured", measurement=measurement)

    monkeypatch.setattr(selftest, "_run_job", run_job)
    assert cli("selftest", "--quick").code == 0
    ran = cli("selftest")
    assert ran.code == 1
    assert "No GPU was found" in ran.err


@pytest.mark.parametrize("minutes", [0.2, 1, 4, 30, 600])
def test_rows_that_all_hang_still_end_within_the_minutes(minutes, monkeypatch):
    now, limits = [0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for later_rows in reversed(range(15)):
        limits.append(selftest._limit_s(60 * minutes, later_rows))
        now[0] += limits[-1]
    assert now[0] < 60 * minutes
    assert minutes < 1 or min(limits[:2]) > 10, "the first hang must leave time for the next row"


@pytest.mark.parametrize("content", ["my notes", '{"rows": []}'])
def test_a_file_of_the_users_is_not_replaced(cli, content):
    Path("mine.json").write_text(content)
    cli("selftest", "--out=mine.json").refused("mine.json exists")
    assert Path("mine.json").read_text() == content


@pytest.mark.parametrize(
    ("option", "words"),
    [
        *((f"--minutes={text}", "a number above 0") for text in ("0", "nan", "inf", "5m")),
        ("--benchmarks=resnet5", "Did you mean resnet50?"),
        ("--out=.", "Give --out a new file name"),
        ("--precision=fp8", "no fp8"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(cli, option, words):
    cli("selftest", option).refused(words)
    assert list(Path().glob("*.json")) == []


def test_an_h100_gets_the_batches_of_real_runs_and_the_most_valuable_rows_first(monkeypatch):
    monkeypatch.setattr(detection, "visible_gpus", lambda: [Gpu("NVIDIA H100", 79.6, 9.0)] * 8)
    rows = plan_rows(None, Options())
    assert [(row.plan.benchmark.name, row.variant, row.plan.batch_size) for row in rows[:6]] == [
        (benchmark, variant, batch)
        for benchmark, batch in (("resnet50", 400), ("bert", 96), ("maskrcnn", 12))
        for variant in ("auto", "plain")
    ]
    in_fp8 = [row.plan.benchmark.name for row in rows if row.plan.precision == "fp8"]
    assert in_fp8 == ["bert", "llama2_70b_lora", "llama31_8b"]
    assert [row.variant for row in rows[-5:]] == ["compiled"] * 5
    assert not any(row.plan.options.quick for row in rows)


def test_passwords_in_addresses_are_masked():
    entry = {"rows": [{"error": "cannot reach https://me:p4ss@proxy.example:3128/x"}]}
    assert (
        without_secrets(entry)["rows"][0]["error"]
        == "cannot reach https://***@proxy.example:3128/x"
    )


@pytest.mark.system
@pytest.mark.minutes(2)
def test_quick_bert_is_measured_in_every_variant(tmp_path):
    command = [*TRAINMARK, "selftest", "--quick", "--benchmarks=bert", "--out=self.json"]
    ran = execute(command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    report = json.loads((tmp_path / "self.json").read_text())
    assert ran.code == 0, ran.err
    assert report["status"] == "success"
    assert [row["variant"] for row in report["rows"] if row["samples_per_s"] > 0] == [
        "auto",
        "plain",
        "compiled",
    ]
    losses = [row["first_loss"] for row in report["rows"]]
    assert losses == pytest.approx([losses[1]] * 3, rel=1e-4)
    assert "sequences/s" in ran.out
