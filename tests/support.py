"""Helpers that the tests share."""

import json
import os
import re
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
QUICK_VOCABULARY = ROOT / "benchmarks/bert/quick/vocab.txt"
TOY = ROOT / "tests" / "toy"
TRAINMARK = [sys.executable, "-m", "trainmark"]


@dataclass
class Ran:
    """The exit code and the output of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def refused(self, *words):
        """Assert that the command refused its input, with a message that has these words."""
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert str(word) in self.err


def execute(command, cwd=None, timeout=1800, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, timeout=timeout, capture_output=True
    )
    return Ran(done.returncode, done.stdout.decode(), done.stderr.decode(errors="replace"))


def settings(**values):
    return [f"--set={key}={json.dumps(value)}" for key, value in values.items()]


def shared_data(relative):
    if "TRAINMARK_TEST_DATA" not in os.environ:
        pytest.skip("TRAINMARK_TEST_DATA does not name the folder of public test data")
    path = Path(os.environ["TRAINMARK_TEST_DATA"]) / relative
    assert path.exists(), f"{path} is missing"
    return path


def metric_lines(run_folder, event="train"):
    lines = map(json.loads, (Path(run_folder) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def losses(run_folder):
    return [line["loss"] for line in metric_lines(run_folder)]


def log_events(run_folder, key):
    lines = (Path(run_folder) / "mllog.txt").read_text().splitlines()
    events = (json.loads(line.removeprefix(":::MLLOG ")) for line in lines)
    return [event for event in events if event["key"] == key]


def final_weights(run_folder):
    from safetensors.torch import load_file

    return load_file(Path(run_folder) / "checkpoints" / "model.safetensors")


def checker_objections(run_folder, scratch, closed=False):
    """Return what the official compliance checker finds wrong with a run's log."""
    log = (Path(run_folder) / "mllog.txt").read_text()
    # The checker knows only MLPerf's benchmarks, so the others borrow a name for their format.
    log = re.sub('"value": "(squad|spark)"', '"value": "bert"', log)
    (scratch / "log.txt").write_text(log.replace('"open"', '"closed"') if closed else log)
    module = [sys.executable, "-m", "mlperf_logging.compliance_checker"]
    ran = execute([*module, "--usage", "training", "--ruleset", "3.1.0", "log.txt"], cwd=scratch)
    report = (scratch / "compliance_checker.log").read_text()
    objections = [line for line in report.splitlines() if line.startswith("WARNING")]
    assert (ran.code == 0) == (not objections), report
    return objections


def in_chromium(page, expression):
    """Return the value of an expression about `page`, which is shown with no network."""
    # The page forbids scripts, so a frame around it reports what loaded.
    probe = page.with_name("probe.html")
    probe.write_text(
        f"""<iframe width=1200 src="{page.name}" onload="const page = this.contentDocument;
        document.body.textContent = JSON.stringify({expression})"></iframe>"""
    )
    browser = ["chromium", "--headless", "--disable-gpu", "--disable-background-networking"]
    browser += ["--disable-component-update", "--no-first-run", "--allow-file-access-from-files"]
    browser += [f"--user-data-dir={page.parent}/profile", "--host-resolver-rules=MAP * ~NOTFOUND"]
    if os.geteuid() == 0:
        browser.append("--no-sandbox")
    shown = execute([*browser, "--dump-dom", probe.as_uri()], timeout=120).out
    return json.loads(re.search("<body>(.*)</body>", shown, re.S)[1])


def write_tfrecord(path, examples):
    """Write a TFRecord file from the protobuf wire format, without the reader under test."""

    def varint(number):
        number %= 2**64
        if number < 128:
            return bytes([number])
        return bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, payload):
        return varint(number << 3 | 2) + varint(len(payload)) + payload

    def feature(values):
        if isinstance(values, bytes):
            return field(1, field(1, values))
        if isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(varint(int(value)) for value in values)))

    with path.open("wb") as file:
        for example in examples:
            entries = (field(1, key.encode()) + field(2, feature(v)) for key, v in example.items())
            record = field(1, b"".join(field(1, entry) for entry in entries))
            file.write(struct.pack("<Q4x", len(record)) + record + bytes(4))
