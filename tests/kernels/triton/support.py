"""Where Triton's kernels can be run."""

import os

import numpy as np
import pytest

triton = pytest.importorskip("triton")


def release(module):
    return tuple(map(int, module.__version__.split(".")[:2]))


IS_INTERPRETED = "TRITON_INTERPRET" in os.environ

runs_kernels = pytest.mark.skipif(
    IS_INTERPRETED and release(triton) < (3, 7) and release(np) >= (2, 4),
    reason="Triton 3.6's interpreter cannot run a loop under NumPy 2.4",
)
