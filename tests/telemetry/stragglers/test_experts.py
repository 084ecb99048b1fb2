"""Uneven routing and slow devices are told apart, in simulated jobs and in a real one."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from benchmarks.simulated_job import SimulatedJob
from megatron_lite.config import ParallelConfig
from megatron_lite.model.moe.layer import GroupedMLP, TopKRouter
from megatron_lite.telemetry.stragglers.diagnosis import diagnose
from megatron_lite.telemetry.stragglers.timings import JobTimings
from tests.support import TINY_JOB, launch
from tests.telemetry.clocks import Sleepy

EP_8 = ParallelConfig(dp=8, ep=8)
LAYOUTS = [
    ParallelConfig(dp=2, ep=2),
    ParallelConfig(dp=4, ep=4),
    ParallelConfig(dp=4, ep=2),
    EP_8,
    ParallelConfig(tp=2, dp=4, ep=4),
    ParallelConfig(tp=2, dp=2, pp=4, ep=4, etp=1),
    ParallelConfig(tp=2, dp=32, pp=2, ep=16, etp=1),
]


def findings(job, seed=0):
    return diagnose(job.run(20, np.random.default_rng(seed)), job.layout, job.hosts)


def named(job, seed=0):
    return sorted((finding.cause, finding.ranks) for finding in findings(job, seed))


def steady(*layers):
    return lambda step: [np.array(loads) / np.mean(loads) for loads in layers]


def drifting(ep, skew, seed, layers=3):
    """Each layer has favourites of its own, and the loads vary by 5% from step to step."""
    random = np.random.default_rng(seed)
    loads = random.lognormal(0, skew, (layers, ep)) * random.lognormal(0, 0.05, (20, layers, ep))
    return lambda step: loads[step] / loads[step].mean(axis=-1, keepdims=True)


def true_cost(job, **repair):
    """The share of a step that a repair saves, from simulating the job again."""
    now, then = (j.run(20, np.random.default_rng(0)) for j in (job, replace(job, **repair)))
    return 1 - then.step_seconds / now.step_seconds


def test_a_finding_names_the_rank_with_the_popular_experts_its_cost_and_the_fix():
    job = SimulatedJob(ParallelConfig(dp=4, ep=4), noise=0, spread=0, routing=steady([1, 1, 5, 1]))
    (finding,) = findings(job)
    # Half of the work is the experts', and takes 2.5 times as long: 0.75 s more, of 1.77 s.
    assert finding.cause == "expert_imbalance"
    assert finding.line == (
        "straggler: the popular experts are on rank 2 (node0), and a layer's busiest rank receives "
        "2.5x the average tokens; this costs 42% of each step. Try a larger --moe-aux-loss-coeff, "
        "or a smaller --expert-model-parallel-size."
    )


@pytest.mark.parametrize("price", [0.1, 0.5, 1, 3])
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [
        (ParallelConfig(dp=2, ep=2), (1,)),
        (ParallelConfig(dp=4, ep=2), (1, 3)),
        (ParallelConfig(tp=2, dp=2, pp=2, ep=2), (2, 3, 6, 7)),
    ],
)
def test_the_cost_is_what_even_routing_saves_however_fast_the_experts_are(layout, ranks, price):
    job = SimulatedJob(layout, routing=steady([1, 4]), expert_price=price)
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("expert_imbalance", ranks)
    assert finding.lost_fraction == pytest.approx(true_cost(job, routing=steady([1, 1])), abs=0.03)


def test_layers_with_different_favourites_are_found_though_the_ranks_totals_are_equal():
    job = SimulatedJob(ParallelConfig(dp=2, ep=2), routing=steady([1, 4], [4, 1]))
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("expert_imbalance", (0, 1))
    assert finding.lost_fraction == pytest.approx(true_cost(job, routing=steady([1, 1])), abs=0.03)


@examples(max_examples=120, derandomize=True)
@given(
    st.sampled_from(LAYOUTS),
    st.floats(0, 2),
    st.floats(0.1, 0.8),
    st.floats(0.02, 4),
    st.integers(0, 10**6),
)
def test_uneven_routing_is_never_taken_for_anything_else(layout, skew, share, price, seed):
    routing = drifting(layout.ep, skew, seed)
    job = SimulatedJob(layout, routing=routing, expert_share=share, expert_price=price)
    causes = [finding.cause for finding in findings(job, seed)]
    assert causes in ([], ["expert_imbalance"])
    assert causes or true_cost(job, routing=steady([1] * layout.ep)) < 0.25


@examples(max_examples=60, derandomize=True)
@given(st.sampled_from(LAYOUTS[3:5] + LAYOUTS[6:]), st.floats(0.3, 3), st.integers(0, 10**6))
def test_a_slow_device_is_found_under_uneven_routing(layout, price, seed):
    rank, routing = seed % layout.world_size, drifting(layout.ep, 0.5, seed)
    job = SimulatedJob(layout, routing=routing, expert_price=price, slow_devices={rank: 1.3})
    assert [f for f in named(job, seed) if f[0] != "expert_imbalance"] == [("slow_device", (rank,))]


@pytest.mark.parametrize("rank", [0, 7])
def test_the_idlest_rank_and_the_busiest_can_both_be_slow_and_each_has_its_true_cost(rank):
    """The idlest still computes for less time than its peers."""
    routing = steady([0.2, 0.7, 0.8, 0.9, 1.0, 1.1, 1.3, 2.0])
    job = SimulatedJob(EP_8, noise=0.01, routing=routing, slow_devices={rank: 1.3})
    assert named(job) == [("expert_imbalance", (7,)), ("slow_device", (rank,))]
    (slow,) = (finding for finding in findings(job) if finding.cause == "slow_device")
    assert slow.lost_fraction == pytest.approx(true_cost(job, slow_devices={}), abs=0.03)


def test_under_even_routing_a_rank_10_percent_slow_is_found_and_nothing_else():
    found = alarms = 0
    for seed in range(100):
        job = SimulatedJob(EP_8, routing=drifting(8, 0, seed))
        found += named(replace(job, slow_devices={3: 1.1}), seed) == [("slow_device", (3,))]
        alarms += bool(findings(job, seed))
    assert found >= 95 and alarms == 0


def test_longer_documents_are_not_taken_for_popular_experts():
    job = SimulatedJob(EP_8, routing=steady([1] * 8), replica_work=lambda step: {2: 2.0})
    assert named(job) == [("length_imbalance", (2,))]


def test_a_stage_with_more_sparse_layers_than_the_others_is_no_slow_device():
    shares = [0.4, 0.4, 0.6, 0.4, 0.4]
    job = SimulatedJob(ParallelConfig(pp=5), routing=steady([1]), expert_price=1.5)
    assert "slow_device" not in dict(named(replace(job, expert_share=shares)))
    assert named(replace(job, slow_devices={2: 1.1})) == [("slow_device", (2,))]


@pytest.mark.filterwarnings("error")
@examples(max_examples=100)
@given(st.sampled_from(LAYOUTS[:6]), st.floats(0, 1), st.booleans(), st.integers(0))
def test_any_timings_give_findings_that_make_sense(layout, zeros, is_steady, seed):
    random, shape = np.random.default_rng(seed), (layout.world_size, 1 if is_steady else 8, 10)
    rows = random.lognormal(0, 1, shape) * (random.random(shape) > zeros)
    rows = np.broadcast_to(rows, (layout.world_size, 8, 10)).astype(np.float32)
    for finding in diagnose(JobTimings.from_rows(list(rows)), layout, ["a"] * layout.world_size):
        assert 0 <= finding.lost_fraction <= 1 and finding.ranks
        assert "nan" not in finding.line and "inf" not in finding.line


EXPERT_TOKEN_FLOPS = 6 * 2 * 32 * 128
OTHER_FLOPS = 64 * 6 * (2 * 4 * 32 * 32 + 2 * 32 * 16 + 32 * 1024)  # of a rank's 64 tokens


def with_a_favourite(argv, slow_devices):
    """Three quarters of the tokens go to expert 3. A row in an expert sleeps for 2 ms."""
    logits, experts = TopKRouter._logits, GroupedMLP.forward

    def biased(router, x_tH, ctx):
        logits_tE = logits(router, x_tH, ctx).clone()
        logits_tE[:, 3] += 100
        logits_tE[::4, 0] += 200
        return logits_tE

    def paced(mlp, x_NH, tokens, ctx):
        time.sleep(0.002 * len(x_NH) * slow_devices.get(mlp.build.parallel.rank, 1))
        return experts(mlp, x_NH, tokens, ctx)

    TopKRouter._logits, GroupedMLP.forward = biased, paced
    return Sleepy(0.1 / OTHER_FLOPS, slow_devices)(argv)


@pytest.mark.slow
@pytest.mark.parametrize("slow_devices", [{}, {0: 5}])
def test_real_ranks_count_the_tokens_that_their_experts_received(slow_devices):
    flags = """
        --num-experts 4 --moe-router-topk 1 --moe-router-pre-softmax --expert-model-parallel-size 2
        --log-straggler --train-iters 12 --log-interval 6
    """
    main = partial(with_a_favourite, slow_devices=slow_devices)
    job = launch(TINY_JOB, flags, ranks=2, main=main)
    report = job.events("straggler")[-1]
    idle, busy = report["ranks"]
    for rank, tokens in ((idle, 32), (busy, 96)):
        assert rank["flops"] == 6 * (OTHER_FLOPS + 2 * tokens * EXPERT_TOKEN_FLOPS)
    expected = [("expert_imbalance", [1])] + [("slow_device", [0])] * len(slow_devices)
    assert sorted((f["cause"], f["ranks"]) for f in report["findings"]) == expected
    assert "a layer's busiest rank receives 1.5x the average tokens" in job.output
    if not slow_devices:  # rank 0 waits in the all-to-all for 64 rows of each of 2 layers
        assert idle["wait_s"] > 6 * 0.2 and busy["compute_s"] - idle["compute_s"] > 6 * 0.2
        assert 0.1 < report["findings"][0]["lost_fraction"] < 0.35  # 0.128 s of about 0.55 s
