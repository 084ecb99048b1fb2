"""Whole steps on fake tensors, with `meta` standing for the GPU.

A tensor left on the CPU fails here as it would there. So does any read of the device from the host,
since fake tensors have no values.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.config import KernelConfig, OptimizerConfig
from megatron_lite.data.batch import NO_TARGET, MicroBatch, Sample
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.model import forward_step, gpt
from megatron_lite.model.init import initialize
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.pipeline.executor import run_pipeline
from megatron_lite.schedules.learning_rate import Rates
from tests.kernels import doubles
from tests.kernels.unconnected import Unconnected
from tests.support import GPT, LLAMA, tiny_config

DEVICE = torch.device("meta")


class OneDevice(TorchDispatchMode):
    """Stricter than fake tensors are: they let indices on the CPU pass, which cost a wait."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        if operation is not torch.ops.prim.device.default:
            assert len({tensor.device for tensor in tensors}) <= 1, f"{operation} mixes devices"
        return operation(*args, **(kwargs or {}))


def microbatch(*lengths):
    rows = (np.arange(length) for length in lengths)
    samples = [Sample.whole(row, np.where(row % 3, row, NO_TARGET)) for row in rows]
    return MicroBatch.pack(samples, multiple=4)


def take_a_step(config, stage=0):
    layout = config.layout
    sizes = {"tp": layout.tp, "cp": layout.cp, "dp": layout.dp, "dp_cp": layout.dp * layout.cp}
    sizes |= {"pp": layout.pp, "embedding": layout.pp if config.model.tied_embeddings else 1}
    groups = {
        name: Unconnected(name, tuple(range(size)), stage if name in ("pp", "embedding") else 0)
        for name, size in sizes.items()
        if size > 1
    }
    parallel = ParallelContext(DEVICE, **groups)
    microbatches = [microbatch(8, 8), microbatch(5, 9), microbatch()]

    with FakeTensorMode(), OneDevice():
        model = gpt.GPTModel(config, parallel, choose_kernels(config, DEVICE, None))
        store = ParamStore(model.blocks, layout, parallel)
        model.pre_forward_hook = store.pre_forward_hook
        optimizer = Optimizer(store, config, parallel)
        initialize(store.sharded_weights(), model.spec, seed=0)
        store.publish()

        training = forward_step.ForwardStep(model, microbatches, iteration=1)
        store.begin_step(len(microbatches))
        run_pipeline(training, parallel.pp, layout)
        store.finish_grad_sync()
        results = [training.loss, optimizer.squared_grad_norm(), optimizer.count_zero_grads()]
        optimizer.step(Rates(1e-3, 1e-3, 0.1), grad_factor=0.5, grad_norm=2.0)

        evaluation = forward_step.ForwardStep(model, microbatches[:2])
        run_pipeline(evaluation, parallel.pp, layout)
        assert {x.device for x in (*results, evaluation.loss, *model.parameters())} == {DEVICE}
    assert all(group.devices <= {"meta"} for group in groups.values())
    return groups


def bf16(model, **layout):
    return replace(tiny_config(model, **layout), kernels=KernelConfig("bfloat16"))


def test_gpt_with_dropout_and_sgd():
    config = bf16(replace(GPT, num_layers=1, hidden_dropout=0.1, attention_dropout=0.1))
    take_a_step(replace(config, optimizer=OptimizerConfig("sgd")))


def test_muon_and_lion():
    optimizer = OptimizerConfig("muon", muon_nesterov=True, muon_scalar_optimizer="lion")
    take_a_step(replace(bf16(replace(LLAMA, num_layers=1)), optimizer=optimizer))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_llama_with_flash_attention_over_packed_batches(monkeypatch, dropout):
    doubles.install(monkeypatch)
    doubles.install_gpu_attention(monkeypatch)
    model = replace(LLAMA, num_layers=1, attention_dropout=dropout)
    take_a_step(bf16(model, recompute_granularity="selective"))


def test_blockwise_attention_with_sinks_and_a_gate():
    options = {"window_size": 2, "softmax_type": "learnable", "attention_output_gate": True}
    take_a_step(bf16(replace(LLAMA, num_layers=1, attn_logit_softcapping=5.0, **options)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1])
def test_every_kind_of_parallelism_at_once(stage):
    config = bf16(
        replace(LLAMA, tied_embeddings=True, qk_layernorm=True),
        **dict.fromkeys(("tp", "cp", "dp", "pp"), 2),
        sequence_parallel=True,
        use_distributed_optimizer=True,
        overlap_grad_reduce=True,
        recompute_granularity="full",
    )
    groups = take_a_step(config, stage)
    assert all(groups[name].issued for name in ("tp", "cp", "dp_cp", "pp", "embedding"))


def test_a_tensor_left_on_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(forward_step, "to_device", lambda array, device: torch.from_numpy(array))
    with pytest.raises(AssertionError, match="mixes devices"):
        take_a_step(bf16(GPT))
