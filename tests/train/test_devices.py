"""The GPU's decisions, against stand-ins for the absent hardware."""

import pytest
import torch

from trainmark.hardware.device import has_code_for
from trainmark.train.clock import Clock

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.mark.parametrize(
    ("build", "gpu", "runs"),
    [
        (CUDA_13, (6, 0), False),
        (CUDA_13, (7, 0), False),
        (CUDA_13, (8, 9), True),
        (CUDA_13, (13, 0), True),
        (CUDA_12_6, (6, 1), True),
        (CUDA_12_6, (10, 0), False),
        (["sm_90a"], (9, 0), True),
    ],
)
def test_which_builds_run_on_which_gpus(build, gpu, runs):
    assert has_code_for(build, *gpu) == runs


@pytest.fixture
def one_p100(monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "Tesla P100",
        "get_device_capability": (6, 0),
        "get_arch_list": CUDA_13,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)


def test_a_build_without_the_gpus_code_is_refused(cli, one_p100):
    cli("run", "resnet50", "--quick", "--platform=P100").refused("sm_60", "cu126")


def test_precision_is_checked_against_the_real_gpu(cli, one_p100, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_12_6)
    arguments = ["--quick", "--platform=DGXH100", "--devices=1", "--precision=bf16"]
    cli("run", "resnet50", *arguments).refused("Tesla P100 has no bf16", "--precision fp32")


def test_too_few_gpus_are_refused(cli):
    cli("run", "resnet50", "--quick", "--platform=DGX2").refused("needs 16 GPUs", "sees 0")


def test_gpu_phases_follow_the_stream_and_never_wait_for_it(monkeypatch):
    stream = {"queued_until_ms": 0, "passed_ms": 0}

    class Event:
        def __init__(self, enable_timing):
            self.at = stream["queued_until_ms"]

        def record(self):
            pass

        def query(self):
            return self.at <= stream["passed_ms"]

        def elapsed_time(self, end):
            assert end.query()
            return end.at - self.at

    def synchronize(device):
        stream["passed_ms"] = stream["queued_until_ms"]

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    clock = Clock(torch.device("cuda", 0))
    clock.start()
    for phase, milliseconds in [("data_wait", 10), ("compute", 90)] * 3:
        with clock.phase(phase):
            stream["queued_until_ms"] += milliseconds
    assert stream["passed_ms"] == 0
    clock.stop()
    assert clock.phases_s["data_wait"] == pytest.approx(0.03)
    assert clock.phases_s["compute"] == pytest.approx(0.27)
