import ctypes
import json
import mmap
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import log_events
from trainmark.files import file_system_of
from trainmark.hardware import page_cache
from trainmark.hardware.affinity import parse_cpu_list, share_out
from trainmark.measure.doctor import check_for_stragglers

SOCKETS = [parse_cpu_list("0-19,40-59\n"), parse_cpu_list("20-39,60-79")]


def siblings(core):
    return {core % 40, core % 40 + 40}


def test_a_dgx1s_ranks_get_whole_cores_on_their_gpus_socket():
    shares = share_out(set(range(80)), [SOCKETS[0]] * 4 + [SOCKETS[1]] * 4, siblings)
    assert shares[0] == parse_cpu_list("0-4,40-44")
    assert shares[7] == parse_cpu_list("35-39,75-79")


@given(
    st.sets(st.integers(0, 79), min_size=8),
    st.lists(st.sampled_from(SOCKETS), min_size=1, max_size=8),
)
def test_shares_are_disjoint_and_within_what_the_job_owns(owned, near):
    shares = share_out(owned, near, siblings)
    assert all(share and share <= owned for share in shares)
    assert len(set().union(*shares)) == sum(map(len, shares))


def cached_pages(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        pages = (ctypes.c_ubyte * (len(mapped) // mmap.PAGESIZE))()
        address = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(mapped)), pages) == 0
    return sum(page & 1 for page in pages)


@pytest.fixture
def unprivileged(monkeypatch, tmp_path):
    def no_sudo(*arguments, **keywords):
        raise FileNotFoundError

    monkeypatch.setattr(page_cache, "_KERNEL_SWITCH", tmp_path / "no" / "switch")
    monkeypatch.setattr(subprocess, "run", no_sudo)


def test_without_privileges_the_data_is_evicted_and_the_log_is_truthful(
    toy, tmp_path, unprivileged
):
    if file_system_of(tmp_path) == "tmpfs":
        pytest.skip("the temporary folder lies in RAM")
    (tmp_path / "data").write_bytes(bytes(1 << 20))
    assert cached_pages(tmp_path / "data") > 0
    assert page_cache.clear_caches(tmp_path / "data").is_cold
    assert cached_pages(tmp_path / "data") == 0
    (tmp_path / "data").write_text("small")
    for options, logged in (
        ([], False),
        (["--clear-caches"], False),
        (["--clear-caches", "--data=data"], True),
    ):
        assert log_events(toy(*options).json["run_folder"], "cache_clear")[0]["value"] is logged


def test_the_kernels_switch_is_used_where_permitted(monkeypatch, tmp_path):
    monkeypatch.setattr(page_cache, "_KERNEL_SWITCH", tmp_path / "switch")
    assert page_cache.clear_caches(None) == (True, "dropped the kernel's caches")
    assert (tmp_path / "switch").read_text() == "3\n"


def test_doctor_gives_each_fault_its_fix(cli, monkeypatch):
    ran = cli("doctor", "--out=kept", "--json")
    assert ran.code == 0
    assert json.loads(Path("kept/doctor_0.json").read_text()) == ran.json
    assert any(item["unit"].startswith("TFLOP") and item["values"] for item in ran.json["findings"])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    ran = cli("doctor", "--data=nowhere", "--json")
    fixes = {
        item["check"]: item["fix"] for item in ran.json["findings"] if item["status"] == "failed"
    }
    assert ran.code == 1
    assert list(fixes) == ["shared memory", "data", "disk"]
    assert "--ipc=host" in fixes["shared memory"]
    assert "needs 1 GPU" in cli("doctor", "--platform=P100").err


def test_doctor_wants_room_for_the_benchmarks_real_checkpoints(cli, monkeypatch):
    """Llama has 8.03 billion weights, and a checkpoint 12 bytes for each."""
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=150e9))
    monkeypatch.setattr("trainmark.measure.machine_checks._check_matmul", lambda *_: [])

    def disk(*words):
        ran = cli("doctor", *words, "--loader=torch", "--json")
        (finding,) = [item for item in ran.json["findings"] if item["check"] == "disk"]
        return ran.code, finding["status"], finding["detail"].partition("checkpoints of ")[2]

    assert disk("llama31_8b", "--runs=1") == (1, "failed", "llama31_8b (192.7 GB)")
    assert disk("--precision=bf16") == (0, "warning", "llama31_8b (337.3 GB)")
    assert disk("bert") == (0, "ok", "")


def test_a_straggler_is_named():
    (finding,) = check_for_stragglers("link", {"a": 10, "b": 4, "c": 9.5}, "GB/s", "Mend it.")
    assert finding.status == "warning"
    assert finding.where == "b"
    assert finding.fix == "Mend it."
    assert check_for_stragglers("link", {"a": 10, "b": 9}, "GB/s", "")[0].status == "ok"
