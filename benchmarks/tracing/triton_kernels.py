"""The bytes that the package's own Triton kernels move, from their pointers' annotations.

A `Read` or `Written` tensor counts once and an `Updated` one twice. That includes the buffers of
partial sums. The exceptions are listed here.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from unittest import mock

from benchmarks.tracing.operators import nbytes
from benchmarks.tracing.tracer import Tracer

PACKAGE = "megatron_lite.kernels.triton"
PASSES = {"Read": 1, "Written": 1, "Updated": 2}


@contextmanager
def tracing_triton(tracer: Tracer) -> Iterator[None]:
    """Record launches in place of making them. A tree may have no Triton kernels."""
    if find_spec(PACKAGE) is None:
        yield
        return

    def launch(kernel: Any, grid: tuple[int, ...], num_warps: int, **arguments: Any) -> None:
        if all(grid):
            tracer.record(kernel.__name__.strip("_"), _moved(kernel, grid, arguments), arguments)

    with (
        mock.patch(f"{PACKAGE}.launcher.launch", launch),
        mock.patch(f"{PACKAGE}.trials.find_problem", return_value=None),  # there are no values
    ):
        yield


def _moved(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> int:
    passes = {name: PASSES.get(kind, 0) for name, kind in kernel.fn.__annotations__.items()}
    sizes = {name: nbytes(value) for name, value in arguments.items()}
    if kernel.__name__ == "_cross_entropy":
        # Both reads count, although the second may well come from the cache.
        passes["logits"] = (arguments["statistics"] is None) + 2 * (
            arguments["GRAD_SCALE"] is not None
        )
    elif kernel.__name__ == "_sum_rows_backward":
        sizes["grad_out"] = sizes["x"]  # a token's gradient is read for each of its rows
    elif kernel.__name__ == "_adamw":
        # Each program updates one block of the flat buffers. A partial block counts as whole.
        elements = min(grid[0] * arguments["BLOCK"], len(arguments["grads"]))
        for name in sizes.keys() - {"blocks"}:
            sizes[name] = sizes[name] * elements // len(arguments["grads"])
    return sum(passes[name] * size for name, size in sizes.items())
