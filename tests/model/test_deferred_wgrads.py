"""A later stage defers the gradients that the spec names, and keeps what the planner counts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megatron_lite.data.batch import MicroBatch, Sample
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.kernels.wgrad_queue import WgradQueue
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.model.gpt import GPTModel
from megatron_lite.model.init import initialize
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.wgrad_activations import deferred_bytes
from tests.planner.peaks import TensorPeak
from tests.support import GPT, LATENT, LLAMA, SPARSE_GPT, tiny_config

SELECTIVE = {"recompute_granularity": "selective"}
ATTENTION = "attention.q attention.k attention.v attention.proj"
EXPERTS = "mlp.experts.up mlp.experts.down"


@pytest.mark.parametrize(
    ("model", "layout", "freeze", "expected"),
    [
        (LLAMA, {}, (), f"{ATTENTION} mlp.gate mlp.up mlp.down"),
        (GPT, {}, ("*.attention.*",), "mlp.up mlp.down"),
        (LLAMA, SELECTIVE, (), f"{ATTENTION} mlp.gate mlp.up"),
        (LLAMA, {"recompute_granularity": "full"}, (), ""),
        (LLAMA, {"pipeline_schedule": "1f1b"}, (), ""),
        (
            LATENT,
            {**SELECTIVE, "recompute_modules": ("mla_up_proj", "mlp")},
            (),
            "attention.q_down attention.kv_down attention.proj",
        ),
        (SPARSE_GPT, {}, ("*.shared_expert.*",), f"{ATTENTION} {EXPERTS}"),
        (SPARSE_GPT, SELECTIVE, (), f"{ATTENTION} mlp.experts.up mlp.shared_expert.up"),
        (SPARSE_GPT, {"moe_layer_recompute": True}, (), ATTENTION),
    ],
)
def test_what_the_middle_stage_of_three_defers(model, layout, freeze, expected):
    config = tiny_config(
        replace(model, num_layers=3), **{"pp": 3, "pipeline_schedule": "zero-bubble", **layout}
    )
    config = replace(config, training=replace(config.training, freeze=freeze))
    parallel = ParallelContext(pp=Group("pp", (0, 1, 2), 1))
    gpt = GPTModel(config, parallel, LocalKernels(config.model, torch.float32, parallel.device))
    store = ParamStore(gpt.blocks, config.layout, parallel)
    initialize(store.sharded_weights(), gpt.spec, seed=0)
    shards = [shard for shard in gpt.blocks[0].shard_specs() if shard.spec.trains]

    def without_a_gradient():
        return {shard.spec.name for shard in shards if not main_grad(shard.parameter).any()}

    ids, generator = np.arange(16), torch.Generator().manual_seed(0)
    step = ForwardStep(gpt, [MicroBatch.pack([Sample.whole(ids, ids)] * 2)], iteration=1)
    with TensorPeak() as tensors, gpt.kernels.wgrads.deferring() as deferred:
        output, _ = step.forward(0, 0, torch.randn(32, 32, generator=generator))
        output.backward(torch.randn(32, 32, generator=generator))
        del output
    late, live = without_a_gradient(), tensors.live
    deferred.run()

    assert not without_a_gradient()
    assert late == {shard.spec.name for shard in shards if shard.is_deferred}
    kinds = {".".join(w for w in name.split(".")[2:-1] if not w.isdigit()) for name in late}
    assert kinds == set(expected.split())
    assert (step.wgrad_queue(0) is not None) == bool(expected)
    if expected:
        estimate = deferred_bytes(Activations(config, on_gpu=False), gpt.spec.layers[1:2])
        assert live - tensors.live == estimate


def test_each_all_gather_starts_one_product_early():
    queue, log = WgradQueue(), []
    with queue.deferring() as deferred:
        for name in "abc":
            queue.submit(lambda n=name: log.append(n), lambda n=name: log.append(f"gather-{n}"))
            queue.submit(lambda: log.append("ready"))
    queue.submit(lambda: log.append("now"))
    deferred.run()
    assert " ".join(log) == "now gather-a gather-b a ready gather-c b ready c ready"
