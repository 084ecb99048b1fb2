"""The machine code that an H100 would get, for models of real sizes."""

import json
import math
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

pytest.importorskip("triton")

from megatron_lite.kernels.triton.launcher import H100_MULTIPROCESSORS
from tests.kernels.triton.ahead_of_time import SIZES

REGISTERS = 65536  # of one multiprocessor


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_every_kernel_compiles_for_sm_90_and_spills_nothing(size):
    environ = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", size]
    output = subprocess.check_output(command, cwd=ROOT, env=environ, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]

    always = {
        "_add_norm_forward",
        "_add_norm_backward",
        "_join_qkv_grads",
        "_cross_entropy",
        "_adamw",
    }
    if SIZES[size][0].num_experts:
        always |= {"_sum_rows", "_sum_rows_backward", "_add_expert_grads"}
    assert always <= {kernel["kernel"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["spilled_bytes"] == kernel["atomics"] == 0, kernel
        assert kernel["shared_bytes"] <= 48 * 1024, kernel
        # Single 16-bit values are read only for the target's logit, at the ends of Adam's spans,
        # and for interleaved rotary partners.
        if kernel["kernel"] != "_adamw" and not SIZES[size][0].rotary_interleaved:
            assert kernel["narrow_accesses"] <= 1, kernel
        if kernel["kernel"] == "_add_norm_backward":  # whose programs must all fit at once
            threads = math.ceil(kernel["programs"] / H100_MULTIPROCESSORS) * kernel["warps"] * 32
            assert threads * kernel["registers"] <= REGISTERS, kernel
