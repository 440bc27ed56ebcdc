"""Against a stand-in with NVML's documented units: milliwatts, millijoules and bytes."""

import json
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from support import TOY, settings
from trainmark.hardware.sensors import Track, amdsmi_sensor, nvml_sensor
from trainmark.train.observers import telemetry

WATTS = {"GPU-a": 100, "GPU-b": 250}


def unsupported(*arguments):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def nvml(monkeypatch):
    def by_uuid(uuid):
        if uuid not in WATTS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    answers = {
        "Init": lambda: None,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=97, memory=40),
        "DeviceGetMemoryInfo": lambda gpu: SimpleNamespace(used=3 << 30),
        "DeviceGetPowerUsage": lambda gpu: WATTS[gpu] * 1000,
        "DeviceGetTotalEnergyConsumption": lambda gpu: int(time.perf_counter() * WATTS[gpu] * 1000),
        "DeviceGetTemperature": lambda gpu, sensor: 71,
        "DeviceGetFanSpeed": unsupported,
        "DeviceGetClockInfo": lambda gpu, kind: {pynvml.NVML_CLOCK_SM: 1410}.get(kind, 877),
        "DeviceGetCurrentClocksThrottleReasons": lambda gpu: (
            pynvml.nvmlClocksEventReasonSwPowerCap | pynvml.nvmlClocksEventReasonGpuIdle
        ),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)


def test_the_gpu_is_found_by_uuid_whatever_its_index(nvml, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="b")
    )
    ranks = SimpleNamespace(
        device=torch.device("cuda", 0), rank=0, local_rank=0, gather=lambda value: [value]
    )
    plan = SimpleNamespace(devices=1, devices_per_rank=1)
    (sensor,) = telemetry.node_sensors(plan, ranks)
    reading = sensor()
    assert reading["power_w"] == 250
    assert reading["memory_gb"] == 3
    assert reading["clock_mhz"] == 1410
    assert reading["fan_percent"] is None
    assert reading["throttled_by"] == ["power cap"]
    assert nvml_sensor("of a MIG slice") is None


@pytest.mark.parametrize("has_counter", [True, False])
def test_a_run_reports_its_energy_and_shows_its_gpu(toy, nvml, monkeypatch, tmp_path, has_counter):
    monkeypatch.setattr(telemetry, "node_sensors", lambda plan, ranks: [nvml_sensor("b")])
    if not has_counter:
        monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    ran = toy("--platform=CPU", "--set=engine.telemetry_interval_ms=50", *settings(compute_s=0.05))
    assert ran.json["energy_j"] == pytest.approx(250 * ran.json["wall_s"], rel=0.1)
    assert ran.json["samples_per_joule"] == pytest.approx(240 / ran.json["energy_j"])
    assert "GPU 0   97%  3.0 GiB  250 W  1410 MHz  71 C" in ran.err
    assert len(json.loads((tmp_path / "results/run_0/telemetry.json").read_text())["ranks"][0]) > 5
    assert toy("--platform=CPU", "--no-telemetry").json["energy_j"] is None


def test_a_measurement_holds_each_gpus_typical_readings(cli, nvml, monkeypatch):
    monkeypatch.setattr(telemetry, "node_sensors", lambda plan, ranks: [nvml_sensor("b")])
    measured = cli("throughput", TOY, "--platform=CPU", "--steps=2", "--json").json
    assert measured["typical_readings"] == [
        {"clock_mhz": 1410, "power_w": 250, "temperature_c": 71, "throttled_by": ["power cap"]}
    ]
    assert "throttled by  power cap" in cli("throughput", TOY, "--platform=CPU", "--steps=2").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a driver")
def test_without_a_driver_nothing_fails():
    assert nvml_sensor("a") is None
    assert set(amdsmi_sensor(0)().values()) == {None}


def test_a_long_history_is_thinned_but_its_energy_is_whole():
    track = Track()
    for second in range(10_001):
        track.add({"elapsed_s": second, "power_w": second})
    assert len(track.history) <= 1000
    assert track.energy_j == 10_000**2 / 2
