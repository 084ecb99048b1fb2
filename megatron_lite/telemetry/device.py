"""Reads a device's name, memory use and sensors."""

import re
import resource
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch


class MemoryStats(NamedTuple):
    """Bytes. On the CPU these are the process's resident set, and `allocations` is 0."""

    allocated: int
    max_allocated: int
    reserved: int
    max_reserved: int
    allocations: int


class Sensors(NamedTuple):
    """NVML's readings of a GPU. One that is not available is 0."""

    milliwatts: float = 0.0
    celsius: float = 0.0
    utilization: float = 0.0
    megahertz: float = 0.0


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"


def read_memory(device: torch.device) -> MemoryStats:
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        return MemoryStats(
            allocated=stats.get("allocated_bytes.all.current", 0),
            max_allocated=stats.get("allocated_bytes.all.peak", 0),
            reserved=stats.get("reserved_bytes.all.current", 0),
            max_reserved=stats.get("reserved_bytes.all.peak", 0),
            allocations=stats.get("allocation.all.current", 0),
        )
    now, peak = _resident_bytes()
    return MemoryStats(now, peak, now, peak, 0)


def read_sensors(device: torch.device) -> Sensors:
    """NVML's readings, through torch, which maps `CUDA_VISIBLE_DEVICES` to NVML's numbering."""
    if device.type != "cuda":
        return Sensors()
    cuda = torch.cuda
    readers = (cuda.power_draw, cuda.temperature, cuda.utilization, cuda.clock_rate)
    return Sensors(*(_try_reading(reader, device) for reader in readers))


def _try_reading(reader: Callable[[torch.device], int], device: torch.device) -> float:
    try:
        return float(reader(device))
    except Exception:  # no nvidia-ml-py, no driver, or an NVMLError for a sensor that is absent
        return 0.0


def _resident_bytes() -> tuple[int, int]:
    # On Linux, getrusage would report the peak of the launcher that this process was forked from.
    status = Path("/proc/self/status")
    text = status.read_text(errors="replace") if status.exists() else ""
    sizes = dict(re.findall(r"^(VmRSS|VmHWM):\s+(\d+) kB", text, re.MULTILINE))
    if len(sizes) == 2:
        return 1024 * int(sizes["VmRSS"]), 1024 * int(sizes["VmHWM"])
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, peak
