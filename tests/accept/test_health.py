from types import SimpleNamespace

import pynvml
import pytest

from trainmark.accept.measuring import ErrorWatch
from trainmark.hardware import fabric, health
from trainmark.records.acceptance import Device, Port


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML's C library, below pynvml. It supports only the calls in `answers`."""
    answers = {"nvmlInitWithFlags": None, "nvmlDeviceGetHandleByUUID": None}

    def function(name):
        def call(*arguments):
            if name not in answers:
                return pynvml.NVML_ERROR_NOT_SUPPORTED
            # An argument that is passed by reference has an `_obj`.
            outputs = [given._obj for given in arguments if hasattr(given, "_obj")]
            inputs = [given for given in arguments if not hasattr(given, "_obj")]
            inputs = [getattr(given, "value", given) for given in inputs]
            values = answers[name](*inputs[1:]) if answers[name] else []
            for output, value in zip(outputs, values, strict=False):
                output.value = value
            return pynvml.NVML_SUCCESS

        return call

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", function)
    return answers


def test_each_reading_comes_from_its_own_call(driver):
    driver |= {
        "nvmlDeviceGetTotalEccErrors": lambda kind, _: [{0: 7, 1: 2}[kind]],
        "nvmlDeviceGetRemappedRows": lambda: [3, 1, 1, 0],
        "nvmlDeviceGetEnforcedPowerLimit": lambda: [700_000],
        "nvmlDeviceGetCurrPcieLinkWidth": lambda: [8],
        "nvmlDeviceGetMaxPcieLinkWidth": lambda: [16],
        "nvmlDeviceGetNvLinkState": lambda link: [link < 12],
    }
    readings = health.GpuHealth("1").readings()
    assert {key: value for key, value in readings.items() if value} == {
        "ecc_corrected": 7,
        "ecc_uncorrected": 2,
        "remapped_rows": 4,
        "awaits_remapping": True,
        "pcie_width": 8,
        "pcie_widest": 16,
        "nvlinks_up": 12,
        "power_limit_w": 700,
    }


def test_a_gpu_that_supports_nothing_has_no_reading(driver):
    unread = Device(index=0, name="")
    assert unread.replace(**health.GpuHealth("1").readings()) == unread


def test_ports_and_their_new_errors_are_read_from_sysfs(driver, tmp_path, monkeypatch):
    files = {"fw_ver": "28.39.1002", "ports/1/state": "4: ACTIVE"}
    files |= {"ports/1/rate": "400 Gb/sec (4X NDR)", "ports/1/counters/link_downed": "2"}
    for name, text in files.items():
        (tmp_path / "mlx5_0" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mlx5_0" / name).write_text(f"{text}\n")
    monkeypatch.setattr(fabric, "_ADAPTERS", tmp_path)
    assert fabric.read_ports() == [
        Port(name="mlx5_0:1", state="ACTIVE", gbit_per_s=400, firmware="28.39.1002", link_errors=2)
    ]
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid="1"))
    driver["nvmlDeviceGetTotalEccErrors"] = lambda *_: [0]
    with ErrorWatch(1) as watch:
        (tmp_path / "mlx5_0/ports/1/counters/link_downed").write_text("3\n")
        driver["nvmlDeviceGetTotalEccErrors"] = lambda *_: [1]
    assert [*watch.errors] == [(0, "an uncorrected ECC error"), (None, "a link error on mlx5_0:1")]
