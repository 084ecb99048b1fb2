"""What the planner expects of the GPU's fused kernels. `test_memory` measures the CPU's."""

from dataclasses import replace

import pytest

from megatron_lite.config import KernelConfig
from megatron_lite.planner.activations import Activations
from megatron_lite.spec.model import spec_of
from tests.support import GPT, tiny_config


@pytest.mark.parametrize(
    ("on_gpu", "hidden_size", "masks"), [(False, 32, 5), (True, 8192, 0), (True, 8320, 5)]
)
def test_dropout_keeps_masks_only_where_the_fused_kernel_does_not_run(on_gpu, hidden_size, masks):
    def saved(dropout):
        config = tiny_config(replace(GPT, hidden_size=hidden_size, hidden_dropout=dropout))
        config = replace(config, kernels=KernelConfig("bfloat16"))
        return Activations(config, on_gpu).saved(spec_of(config).layers, embedding=True)

    assert saved(0.1) - saved(0.0) == masks * 2 * 16 * hidden_size  # a byte for each value
