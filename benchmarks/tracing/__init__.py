"""Tracing the kernels of the CUDA path on a machine with no GPU, for `benchmarks.kernel_counts`.

Nothing here imports `megatron_lite` on its own: the source tree to trace is chosen at run time.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """One launch, and the bytes of device memory that it reads and writes."""

    name: str
    bytes: int
    sizes: tuple[int, ...] = ()  # the distinct sizes of its operands' dimensions
    reads_ids: bool = False  # whether an input is an int64 tensor, such as the tokens
    in_backward: bool = False
