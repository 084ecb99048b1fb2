"""A device's sensors."""

import torch

from megatron_lite.telemetry.device import Sensors, read_sensors


def test_a_sensor_that_cannot_be_read_is_zero_and_the_others_still_count(monkeypatch):
    def absent(device):
        raise ModuleNotFoundError("pynvml")

    readings = {"power_draw": 300000, "temperature": 55, "clock_rate": 1980}
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    monkeypatch.setattr(torch.cuda, "utilization", absent)
    assert read_sensors(torch.device("cuda")) == Sensors(300000, 55, 0, 1980)
    assert read_sensors(torch.device("cpu")) == Sensors(0, 0, 0, 0)
