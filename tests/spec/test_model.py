"""The built modules hold exactly what the spec describes, on every rank of any layout."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.kernels.local import LocalKernels
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.spec.model import count_active_parameters, count_parameters, spec_of
from tests.support import DEEPSEEK, GPT, SPARSE_GPT, tiny_config

MODELS = st.builds(
    lambda **options: replace(GPT, num_layers=3, **options),
    num_query_groups=st.sampled_from([1, 2, 4]),
    kv_channels=st.sampled_from([8, 12]),
    position_embedding_type=st.sampled_from(["learned_absolute", "rope", "none"]),
    normalization=st.sampled_from(["LayerNorm", "RMSNorm"]),
    activation=st.sampled_from(["gelu", "swiglu"]),
    **dict.fromkeys(
        ["qk_layernorm", "qkv_bias", "projection_bias", "mlp_bias", "tied_embeddings"],
        st.booleans(),
    ),
)
PATTERNS = ["embedding.*", "layers.1.*", "*.k.*", "*.q.weight", "*.bias", "*.gate.*", "*norm*"]


def build_rank(config, tp_rank, pp_rank):
    """One rank's modules. Building them runs no collective, so no process group is needed."""

    def group(name, size, rank):
        return Group(name, tuple(range(size)), rank % size)

    tp, pp = config.layout.tp, config.layout.pp
    is_tied_end = config.model.tied_embeddings and pp > 1 and pp_rank in (0, pp - 1)
    parallel = ParallelContext(
        tp=group("tp", tp, tp_rank),
        pp=group("pp", pp, pp_rank),
        kv=group("kv", max(1, tp // config.model.num_query_groups), tp_rank),
        embedding=group("embedding", 1 + is_tied_end, pp_rank > 0),
    )
    kernels = LocalKernels(config.model, torch.float32, parallel.device)
    return GPTModel(config, parallel, kernels), parallel


@settings(max_examples=40)
@given(
    MODELS,
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 3]),
    st.booleans(),
    st.lists(st.sampled_from(PATTERNS), max_size=3),
)
def test_the_modules_and_the_memory_plan_follow_the_spec(model, tp, pp, sequence_parallel, freeze):
    config = tiny_config(model, tp=tp, pp=pp, sequence_parallel=sequence_parallel)
    config = replace(config, training=replace(config.training, freeze=tuple(freeze)))
    spec, plan = spec_of(config), list(memory_per_stage(config))
    owners = {name: np.zeros(parameter.shape) for name, parameter in spec.parameters.items()}

    for tp_rank, pp_rank in product(range(tp), range(pp)):
        built, parallel = build_rank(config, tp_rank, pp_rank)
        described = Counter()
        for shard in (shard for block in built.blocks for shard in block.shard_specs()):
            assert shard.parameter.requires_grad == shard.spec.trains
            assert shard.parameter.shape[1:] == shard.spec.local_shape(tp)[1:]
            described[shard.parameter] += shard.spec.local_shape(tp)[0]
        # No parameter, and no row of one, is missing from the spec.
        assert described == {parameter: len(parameter) for parameter in built.parameters()}

        assert plan[pp_rank].weights == sum(p.nbytes for p in built.parameters())
        trained = (p for p in built.parameters() if p.requires_grad)
        assert plan[pp_rank].gradients == sum(p.nbytes for p in trained)

        for shard in ParamStore(built.blocks, config.layout, parallel).sharded_weights(unique=True):
            edges = zip(shard.offset, shard.tensor.shape, strict=True)
            owners[shard.name][tuple(slice(at, at + n) for at, n in edges)] += 1
    assert [name for name, count in owners.items() if (count != 1).any()] == []


EXPERT_PATTERNS = ["*.experts.*", "*.experts.[12].*", "*.experts.2.up.*", "*.router.*", "*shared*"]


@settings(max_examples=30)
@given(
    st.sampled_from([SPARSE_GPT, DEEPSEEK]),
    st.lists(st.sampled_from(PATTERNS + EXPERT_PATTERNS), max_size=3),
)
def test_one_expert_stands_for_all_that_are_frozen_alike(model, freeze):
    config = tiny_config(model)
    spec = spec_of(replace(config, training=replace(config.training, freeze=tuple(freeze))))
    parameters = [p for p in spec.parameters.values() if p.role != "buffer"]
    tallied = Counter((p.shape, p.trains) for p in Counter(spec.tally).elements())
    assert tallied == Counter((p.shape, p.trains) for p in parameters)
    for moe in spec.moe_layers.values():
        kinds = {n: kind for kind, numbers in moe.expert_kinds.items() for n in numbers}
        for number, expert in enumerate(moe.experts):
            assert [p.trains for p in expert.parameters] == [
                p.trains for p in kinds[number].parameters
            ]
    routed = sum(np.prod(p.shape) for p in parameters if ".experts." in p.name)
    total, idle = count_parameters(config.model), 1 - model.moe_router_topk / model.num_experts
    assert total == sum(np.prod(p.shape) for p in parameters)
    assert count_active_parameters(config.model) == total - routed * idle
