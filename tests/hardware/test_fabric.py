"""Which network NCCL took. The library is real; the adapters are a fake sysfs."""

import shutil
import sys

import pytest

from support import TOY, TRAINMARK, execute
from trainmark.hardware import fabric
from trainmark.hardware.fabric import network_in
from trainmark.measure.machine_checks import fabric_fault

# The forms of src/init.cc and src/transport/net_ib in NCCL's source.
ADAPTERS = "n1:7:9 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/{0} [1]mlx5_1:1/{0} [RO]; OOB eth0:1\n"
CHOICE = "n1:7:9 [0] NCCL INFO Using network {}\n"
START_NCCL = """
import ctypes, os, torch
from trainmark.hardware.fabric import nccl_log
with nccl_log().capturing():
    ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.create_string_buffer(128))
print("NCCL INFO Bootstrap" in nccl_log().text(), os.environ.get("NCCL_DEBUG"))
"""


@pytest.mark.parametrize(
    ("log", "network"),
    [
        (ADAPTERS.format("IB") + CHOICE.format("IB"), "InfiniBand"),
        (ADAPTERS.format("RoCE") + CHOICE.format("IBext_v8"), "RoCE"),
        (ADAPTERS.format("IB") + CHOICE.format("Socket"), "TCP"),
        (CHOICE.format("AWS Libfabric"), "AWS Libfabric"),
        ("", None),
    ],
)
def test_the_network_is_read_from_the_log(log, network):
    assert network_in(log) == network


@pytest.mark.parametrize(
    ("variables", "is_shown"),
    [
        ({"NCCL_DEBUG": "WARN"}, False),
        ({"NCCL_DEBUG": "INFO"}, True),
        ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "mine.%h.%p"}, False),
    ],
)
def test_the_real_librarys_log_is_read_and_the_user_sees_what_was_asked_for(
    tmp_path, variables, is_shown
):
    ran = execute(
        [sys.executable, "-c", START_NCCL], tmp_path, NCCL_SOCKET_IFNAME="lo", **variables
    )
    assert ran.out.split()[-2:] == ["True", variables["NCCL_DEBUG"]], ran.err
    assert ("NCCL INFO Bootstrap" in ran.err) == is_shown
    assert len(list(tmp_path.iterdir())) == (1 if "NCCL_DEBUG_FILE" in variables else 0)


def test_tcp_beside_an_active_port_fails_doctor(tmp_path, monkeypatch):
    port = tmp_path / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "link_layer").write_text("InfiniBand\n")
    (port / "state").write_text("1: DOWN\n")
    monkeypatch.setattr(fabric, "_ADAPTERS", tmp_path)
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert fabric_fault("TCP") is None
    (port / "state").write_text("4: ACTIVE\n")
    finding = fabric_fault("TCP")
    assert finding.status == "failed"
    assert "mlx5_0:1 (InfiniBand)" in finding.detail
    assert finding.fix.startswith("NCCL_IB_DISABLE is 1")
    assert fabric_fault("InfiniBand") is None
    assert fabric_fault(None).status == "warning"
    monkeypatch.setenv("TRAINMARK_ALLOW_TCP", "1")
    assert fabric_fault("TCP").status == "warning"


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI")
def test_mpirun_gives_one_run(tmp_path):
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    command = [*mpirun, *TRAINMARK, "run", TOY, "--platform=CPU", "--set=targets={}", "--json"]
    result = execute(command, tmp_path).json
    assert result["world_size"] == 2
    assert result["transport"] == "Gloo within one node"
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["run_0"]
