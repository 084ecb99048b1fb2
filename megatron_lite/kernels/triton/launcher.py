"""The one function through which every Triton kernel is launched, and the sizes of launches.

A kernel annotates each pointer as `Read`, `Written` or `Updated`. A pointer may be None, which
compiles the code that uses it away. Tools that replace `launch` rely on these annotations.
"""

from functools import cache
from typing import Any, TypeAlias

import torch
import triton.language as tl

Read: TypeAlias = tl.tensor
Written: TypeAlias = tl.tensor
Updated: TypeAlias = tl.tensor  # read, and then written

H100_MULTIPROCESSORS = 132


def launch(kernel: Any, grid: tuple[int, ...], num_warps: int, **arguments: object) -> None:
    if all(grid):
        kernel[grid](**arguments, num_warps=num_warps)


@cache
def multiprocessors(device: torch.device) -> int:
    """The GPU's number of streaming multiprocessors. Any other device stands for an H100."""
    if device.type != "cuda":
        return H100_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


# Triton's own versions of these two take microseconds, since they also serve inside kernels.
def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()
