"""No `--out` and no `--resume` costs a user a file."""

from pathlib import Path

import pytest

from support import TOY, final_weights
from trainmark.plan.benchmarks import find_benchmark
from trainmark.train.workload import Workload


@pytest.fixture
def predicting(monkeypatch):
    """The toy writes a file whenever it closes, as benchmarks write their predictions."""

    def close(workload):
        if workload.output_folder:
            (workload.output_folder / "predictions.json").write_text(f"seed {workload.seed}")

    monkeypatch.setattr(Workload, "output_file_names", ("predictions.json",))
    monkeypatch.setattr(Workload, "close", close)


def test_evaluate_replaces_only_what_it_wrote_itself(cli, toy, predicting):
    command = ["evaluate", TOY, "--weights", toy().json["run_folder"], "--out=scored"]
    predictions = Path("scored/predictions.json")
    for seed in (1, 2):
        assert cli(*command, f"--seed={seed}").code == 0
        assert predictions.read_text() == f"seed {seed}"
    predictions.write_text("mine")
    cli(*command).refused(predictions, "did not write")
    assert predictions.read_text() == "mine"


@pytest.mark.system
@pytest.mark.parametrize("benchmark", ["squad", "maskrcnn", "spark"])
def test_each_benchmark_declares_what_it_writes(cli, benchmark):
    small = ["--quick", "--max-steps=1", "--global-batch-size=2", "--json"]
    if benchmark == "spark":
        small.append("--set=held_out=4")
    folder = Path(cli("run", benchmark, *small).json["run_folder"])
    manifest = find_benchmark(benchmark).manifest
    declared = set(find_benchmark(benchmark).load(manifest.workload_class).output_file_names)
    usual = {"config.json", "system.json", "mllog.txt", "metrics.jsonl", "result.json"}
    written = {path.name for path in folder.iterdir() if path.is_file()} - usual
    assert written
    assert written <= declared


def test_a_resume_keeps_what_it_will_write_again(toy, predicting):
    folder = Path(toy("--max-steps=2").json["run_folder"])
    names = ["predictions.json", "checkpoints/model.safetensors", "checkpoints/config.json"]
    for name in names:
        (folder / name).write_text("mine")
    for steps in (4, 6):
        assert toy("--resume", folder, f"--max-steps={steps}").code == 3
    assert {(folder / "attempt_0" / name).read_text() for name in names} == {"mine"}
    assert final_weights(folder)
    assert not (folder / "attempt_1/checkpoints/model.safetensors").exists()


def test_a_measurement_takes_free_names(cli):
    Path("out").mkdir()
    Path("out/trace.json").write_text("mine")
    Path("out/throughput_0.json").symlink_to("on an unmounted disk")
    ran = cli("throughput", TOY, "--steps=5", "--repeats=1", "--profile", "--out=out")
    assert "trace_1.json" in ran.err
    assert Path("out/trace.json").read_text() == "mine"
    assert Path("out/throughput_0.json").is_symlink()
    assert Path("out/throughput_1.json").is_file()
