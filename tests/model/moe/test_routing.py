"""The router against Megatron's own outputs, and the properties that hold for any logits."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.kernels.local import LocalKernels
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.moe.balancing import RoutingBatch, RoutingStep
from megatron_lite.model.moe.layer import TopKRouter
from megatron_lite.model.moe.routing import drop_over_capacity, sinkhorn, topk_routing
from megatron_lite.model.seeds import NO_DROPOUT, hashed_uniform
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.sharded_module import LayerBuildContext
from megatron_lite.spec.model import spec_of
from megatron_lite.state import TokenCounts
from tests.support import SPARSE, golden, words

GOLDEN = golden("golden_moe")["router"]
ONE_LAYER = """--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 6
    --max-position-embeddings 6 --micro-batch-size 2 --disable-bias-linear --dry-run"""


def identity_router(flags):
    """A router whose input is its logits."""
    config = parse(words(ONE_LAYER) + flags, world_size=1).config.with_vocabulary(8)
    parallel = ParallelContext()
    kernels = LocalKernels(config.model, torch.float32, parallel.device)
    spec = spec_of(config).moe_layers[0]
    router = TopKRouter(spec, LayerBuildContext(config, parallel, kernels))
    router.linear.weight.data = torch.eye(8)
    if router.expert_bias is not None:
        router.expert_bias.data = torch.tensor(GOLDEN["expert_bias"])
    return router


def by_sample(rows):
    """Megatron's rows are [position, sample]; ours are [sample, position]."""
    return torch.tensor(rows).view(6, 2, 8).transpose(0, 1).reshape(12, 8)


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_megatrons_weights_losses_and_gradients(case):
    router, work = identity_router(case["flags"]), TokenCounts.of([6, 6])
    # With a normaliser and a scale of 1, the gradients are those of one microbatch's own loss.
    step = RoutingStep(router.build.config, router.build.parallel, 1, work, 1, 1.0)
    for logits, expected in zip(GOLDEN["logits"], case["microbatches"], strict=False):
        before, x, ids = step.sums().clone(), by_sample(logits).requires_grad_(), torch.arange(12)
        batch = RoutingBatch(step, (6, 6), slice(0, 12))
        routes = router(x, ForwardContext(None, None, NO_DROPOUT, ids, ids, batch))
        weights = torch.zeros(12, 8).scatter(1, routes.experts_TK, routes.weights_TK)
        torch.testing.assert_close(weights, by_sample(expected["weights"]), atol=1e-6, rtol=0)

        report = step.report((step.sums() - before).flatten().tolist(), work)
        assert report.expert_tokens == [expected["tokens_per_expert"]]
        losses = {key: value for key, (value,) in report.losses.items()}
        assert losses == pytest.approx(expected["losses"], rel=1e-5)
        if "logits_grad" in expected:
            routes.weights_TK.backward(torch.zeros_like(routes.weights_TK))
            wanted = by_sample(expected["logits_grad"])
            torch.testing.assert_close(x.grad, wanted, atol=1e-8, rtol=0)
    if "expert_bias_after_step" in case:
        router.update_expert_bias(step.expert_tokens_LE[0])
        assert router.expert_bias.tolist() == pytest.approx(
            case["expert_bias_after_step"], abs=1e-7
        )


@st.composite
def routers(draw):
    groups, size = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    group_topk = draw(st.integers(1, groups))
    model = replace(
        SPARSE,
        num_experts=groups * size,
        moe_router_topk=draw(st.integers(group_topk, group_topk * size)),
        moe_router_score_function=draw(st.sampled_from(["softmax", "sigmoid", "sqrtsoftplus"])),
        moe_router_pre_softmax=draw(st.booleans()),
        moe_router_num_groups=groups,
        moe_router_group_topk=group_topk,
    )
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    # Rounding makes ties, and the largest scale saturates the scores.
    logits = random.normal(size=(draw(st.integers(0, 20)), groups * size)).round(1)
    return model, torch.tensor(logits * draw(st.sampled_from([0, 1, 200])), dtype=torch.float32)


@given(routers())
def test_a_token_gets_k_distinct_experts_from_few_groups_and_finite_gradients(router):
    model, logits = router
    experts, weights, _ = topk_routing(logits.requires_grad_(), model, None)
    size = model.num_experts // model.moe_router_num_groups
    for chosen in experts.tolist():
        assert len(set(chosen)) == model.moe_router_topk
        assert len({expert // size for expert in chosen}) <= model.moe_router_group_topk
    assert ((weights >= 0) & weights.isfinite()).all()
    weights.square().sum().backward()
    assert logits.grad.isfinite().all()


@given(routers(), st.floats(0.1, 3), st.sampled_from(["probs", "position"]))
def test_an_expert_keeps_its_best_or_first_tokens_up_to_capacity(router, factor, policy):
    model, logits = router
    routes = topk_routing(logits, model, None)
    dropped = drop_over_capacity(routes, model.num_experts, factor, policy)
    capacity = math.ceil(routes.experts_TK.numel() / model.num_experts * factor)
    for expert in range(model.num_experts):
        slots = [tuple(slot) for slot in (routes.experts_TK == expert).nonzero().tolist()]
        if policy == "probs":
            slots.sort(key=lambda slot: -routes.weights_TK[slot])
        kept = [bool(dropped.kept_TK[slot]) for slot in slots]
        assert kept == [place < capacity for place in range(len(slots))]
    assert torch.equal(dropped.weights_TK, routes.weights_TK.where(dropped.kept_TK, 0))


def test_token_noise_is_uniform_and_uncorrelated():
    ids, positions = torch.arange(4096) % 7, torch.arange(4096) // 7
    noise = hashed_uniform(2**62 + 5, ids, positions, 16)
    assert noise.abs().max() < 1
    assert noise.histc(8, -1, 1).tolist() == pytest.approx([8192] * 8, rel=0.05)
    other = hashed_uniform(2**62 + 6, ids, positions, 16)
    columns = torch.cat([noise, other, noise.roll(1, 0), noise.roll(7, 0)], dim=1)
    assert (torch.corrcoef(columns.T) - torch.eye(64)).abs().max() < 0.08


@pytest.mark.parametrize("shift", [200, -200])
def test_sinkhorn_takes_logits_whose_exponential_does_not_fit(shift):
    logits = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    shifted = logits.clone()
    shifted[5] += shift
    assert torch.equal(sinkhorn(shifted).topk(2).indices, sinkhorn(logits).topk(2).indices)
