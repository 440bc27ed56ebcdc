"""Official data with other contents: `data check` fails, and no run on it is submittable."""

import hashlib
import os
import shutil
import signal
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from mirror import stand_in_for

from support import TOY, TRAINMARK, execute, log_events
from trainmark.data import checksum_cache, checksums
from trainmark.data.checksums import PublishedFile
from trainmark.data.text.megatron import writing_indexed
from trainmark.train import data_verification

CONTENTS = b"official" * 100
TRAIN, VALIDATION = "c4-train.en_6_text_document", "c4-validation-91205-samples.en_text_document"


def damage(path):
    """Zero the last three quarters, and keep the size and the time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 16 * 4)
        file.write(bytes(before.st_size - file.tell()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def closed_run(cli, tmp_path, monkeypatch):
    """Runs a toy that is submittable on the one published file in `set`."""
    folder = shutil.copytree(TOY, tmp_path / "toy")
    manifest, code = folder / "benchmark.toml", folder / "train.py"
    download = f'url = "http://127.0.0.1/set.bin"\nbytes = {len(CONTENTS)}\n'
    download += f'checksum = "md5:{hashlib.md5(CONTENTS).hexdigest()}"'
    text = manifest.read_text().replace("2.0", "0.01")
    manifest.write_text(f'mlperf_name = "resnet"\n{text}\n[[downloads]]\n{download}\n')
    code.write_text(code.read_text().replace("data.read_text()", '"set"'))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/set.bin").write_bytes(CONTENTS)

    def run(*options):
        monkeypatch.setenv("_TRAINMARK_CACHES_DROPPED", "1")
        return cli("run", folder, "--data=set", "--clear-caches", "--json", *options).json

    return run


@pytest.fixture
def reads(monkeypatch):
    """The files that are read for their checksums. All count as large."""
    paths, is_intact = [], PublishedFile.is_intact

    def recording(file, report):
        paths.append(file.path)
        return is_intact(file, report)

    monkeypatch.setattr(checksum_cache, "LARGE_BYTES", 1)
    monkeypatch.setattr(PublishedFile, "is_intact", recording)
    return paths


def logged(result, key):
    (event,) = log_events(result["run_folder"], key)
    return event


def test_a_run_on_damaged_data_is_open_in_its_result_and_its_log(closed_run, cli, tmp_path):
    intact = closed_run("--out=intact")
    assert intact["submittable"] is True
    assert logged(intact, "submission_division")["value"] == "closed"
    damage(tmp_path / "set/set.bin")
    result = closed_run("--out=damaged")
    (reason,) = result["not_submittable_because"]
    assert result["status"] == "success"
    assert result["submittable"] is False
    assert reason == f"the data is damaged: {tmp_path}/set/set.bin lacks its published checksum"
    assert result["data"]["unofficial_because"] == reason
    assert logged(result, "submission_division")["value"] == "open"
    assert logged(result, "trainmark_departures")["value"] == [reason]
    seconds = (logged(result, "run_stop")["time_ms"] - logged(result, "run_start")["time_ms"]) / 1e3
    assert seconds == pytest.approx(result["time_to_train_s"], abs=0.002)
    logs = [Path(run["run_folder"], "mllog.txt").read_text() for run in (intact, result)]
    assert logs[0].count("\n") == logs[1].count("\n")
    assert "the data is damaged" in cli("score", "damaged").out


def test_a_large_file_is_read_again_only_once_it_has_changed(closed_run, reads, tmp_path):
    closed_run("--max-steps=2")
    assert reads == []
    assert [closed_run()["submittable"] for _ in range(2)] == [True, True]
    assert len(reads) == 1
    damage(tmp_path / "set/set.bin")
    assert [closed_run()["submittable"] for _ in range(2)] == [False, False]


def test_a_signal_while_verifying_keeps_the_time_but_gives_no_pass(closed_run, monkeypatch):
    released = threading.Event()

    def hang(*ignored):
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait(30)

    monkeypatch.setattr(PublishedFile, "is_intact", hang)
    monkeypatch.setattr(data_verification, "_POLL_S", 0.01)
    result = closed_run()
    released.set()
    assert result["time_to_train_s"] > 0
    assert result["submittable"] is False
    assert "a signal came before" in result["not_submittable_because"][0]
    assert logged(result, "submission_division")["value"] == "open"


@pytest.mark.parametrize(("file_system", "readers"), [("lustre", [0]), ("xfs", [0, 2, 4])])
def test_each_copy_is_read_by_one_rank(tmp_path, monkeypatch, file_system, readers):
    (tmp_path / "set.bin").touch()
    files, seen = [PublishedFile(tmp_path / "set.bin", "md5:0")], {}
    monkeypatch.setattr(checksum_cache, "file_system_of", lambda path: file_system)

    def share(rank):
        monkeypatch.setattr(socket, "gethostname", lambda: f"node{rank // 2}")

        def gather(value):
            seen[rank] = value
            return list(seen.values())

        ranks = SimpleNamespace(rank=rank, local_rank=rank % 2, gather=gather)
        return data_verification._share_of(ranks, files)

    assert [rank for rank in range(6) if share(rank)] == readers


@pytest.mark.system
def test_all_ranks_agree_on_the_damage(closed_run, tmp_path):
    damage(tmp_path / "set/set.bin")
    ran = execute([*TRAINMARK, "run", "./toy", "--data=set", "--devices=2", "--json"], timeout=300)
    assert ran.code == 0, ran.err
    assert "the data is damaged" in ran.json["not_submittable_because"][-1]


@pytest.fixture
def llama(tmp_path):
    """A copy of the benchmark, whose official data is the small set in `c4`."""
    (tmp_path / "c4").mkdir()
    for name, count in ((TRAIN, 12), (VALIDATION, 3)):
        with writing_indexed(tmp_path / f"c4/{name}.idx", 256) as writer:
            for number in range(count):
                writer.add(range(number + 1, 200))
    for name in ("LICENSE.txt", "NOTICE.txt"):
        (tmp_path / "c4" / name).write_text(name)
    return stand_in_for("llama31_8b", tmp_path / "c4", tmp_path)


@pytest.mark.parametrize(("name", "renamed"), [(TRAIN, "tokens/train"), (VALIDATION, VALIDATION)])
def test_damaged_tokens_are_found_under_any_name(cli, llama, tmp_path, name, renamed):
    (tmp_path / "c4/tokens").mkdir()
    for suffix in (".bin", ".idx"):
        (tmp_path / f"c4/{name}{suffix}").rename(tmp_path / f"c4/{renamed}{suffix}")
    options = [llama, "--quick", "--data=c4", "--json"]
    intact = cli("data", "check", *options).json
    assert intact["status"] == "success"
    assert intact["unofficial_because"] == ""
    assert len(intact["as_published"]) == 6
    damage(tmp_path / f"c4/{renamed}.bin")
    ran = cli("data", "check", *options)
    (problem,) = ran.json["problems"]
    assert ran.code == 1
    assert ran.json["unofficial_because"] == "the data is damaged"
    assert f"{renamed}.bin is damaged" in problem
    result = cli("run", *options, "--max-steps=1").json
    assert f"{renamed}.bin lacks its published checksum" in result["data"]["unofficial_because"]


def test_data_check_reads_a_file_that_a_run_would_trust(cli, llama, reads, monkeypatch, tmp_path):
    command = ["data", "check", llama, "--quick", "--data=c4"]
    assert cli(*command).code == 0
    assert len(list((tmp_path / "cache/verified").iterdir())) == len(reads) == 4
    # Failing storage changes what is read, and none of a file's times.
    monkeypatch.setattr(checksums, "checksum_of", lambda *ignored: "md5:other")
    assert cli(*command).code == 1
    assert list((tmp_path / "cache/verified").iterdir()) == []
