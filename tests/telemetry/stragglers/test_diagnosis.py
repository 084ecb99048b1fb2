"""The diagnosis, on simulated jobs with 3% noise a step and 1% lasting spread between ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from benchmarks.simulated_job import SimulatedJob
from megatron_lite.config import ParallelConfig
from megatron_lite.telemetry.stragglers.diagnosis import diagnose
from megatron_lite.telemetry.stragglers.timings import JobTimings

LAYOUTS = [
    ParallelConfig(dp=2),
    ParallelConfig(tp=2),
    ParallelConfig(dp=8),
    ParallelConfig(tp=2, dp=2, pp=2),
]
LARGE = [ParallelConfig(dp=4096), ParallelConfig(tp=8, dp=64, pp=8)]


def findings(job, steps=20, seed=0):
    return diagnose(job.run(steps, np.random.default_rng(seed)), job.layout, job.hosts)


def named(job, **options):
    return [(finding.cause, finding.ranks) for finding in findings(job, **options)]


def by_size(layouts):
    return pytest.mark.parametrize("layout", layouts, ids=lambda x: f"{x.tp}x{x.dp}x{x.pp}")


def rates_of_success(layout, trials):
    """How often a rank that is 10% slow is named, and alone, and how often a healthy job is."""
    found = alarms = 0
    for seed in range(trials):
        rank = seed * 37 % layout.world_size
        slow = SimulatedJob(layout, slow_devices={rank: 1.1})
        found += named(slow, seed=seed) == [("slow_device", (rank,))]
        alarms += bool(findings(SimulatedJob(layout), seed=trials + seed))
    return found / trials, alarms / trials


@by_size(LAYOUTS)
def test_a_rank_10_percent_slow_is_found_and_healthy_jobs_are_left_alone(layout):
    found, alarms = rates_of_success(layout, 200)
    assert found >= 0.95 and alarms < 0.01


@pytest.mark.slow
@by_size(LARGE)
def test_the_same_holds_among_4096_ranks(layout):
    found, alarms = rates_of_success(layout, 150)
    assert found >= 0.95 and alarms < 0.01


def test_one_slow_rank_is_found_among_16384():
    job = SimulatedJob(ParallelConfig(tp=8, dp=128, pp=16), slow_devices={9000: 1.1})
    assert named(job) == [("slow_device", (9000,))]


def test_a_finding_names_the_rank_its_host_the_cost_and_the_fix():
    job = SimulatedJob(ParallelConfig(dp=24), slow_devices={17: 1.8}, noise=0, spread=0)
    (finding,) = findings(job)
    # The step takes 1.8 s of compute and 0.02 s of transfers, and would take 0.8 s less.
    assert finding.line == (
        "straggler: rank 17 (node2) computes 1.8x slower than its peers; "
        "this costs 44% of each step. Check or exclude node2."
    )
    assert finding.lost_fraction == pytest.approx(0.8 / 1.82, rel=1e-3)


@pytest.mark.parametrize("rank", range(8))
def test_the_ranks_that_wait_for_a_slow_one_are_never_blamed(rank):
    job = SimulatedJob(ParallelConfig(tp=2, dp=2, pp=2), slow_devices={rank: 2.0})
    assert named(job) == [("slow_device", (rank,))]


def test_half_of_the_job_can_be_slow():
    job = SimulatedJob(ParallelConfig(dp=16), slow_devices=dict.fromkeys(range(8, 16), 1.3))
    (finding,) = findings(job)
    assert finding.ranks == tuple(range(8, 16)) and finding.advice == "Check or exclude node1."


@pytest.mark.parametrize(
    ("pp", "rank", "factor"), [(2, 0, 2.0), (2, 1, 2.0), (4, 3, 1.6), (8, 3, 1.1)]
)
def test_a_rank_alone_in_its_stage_is_compared_with_the_other_stages(pp, rank, factor):
    job = SimulatedJob(ParallelConfig(pp=pp), slow_devices={rank: factor})
    assert named(job) == [("slow_device", (rank,))]


def test_a_slow_node_that_holds_a_whole_stage_is_a_slow_device():
    job = SimulatedJob(ParallelConfig(tp=8, pp=4), slow_devices=dict.fromkeys(range(8, 16), 1.4))
    assert named(job) == [("slow_device", tuple(range(8, 16)))]


@pytest.mark.parametrize(
    "layout", [ParallelConfig(tp=2, dp=4, pp=2), ParallelConfig(tp=4, dp=4, pp=4)]
)
def test_slow_nodes_that_hold_every_replica_of_a_stage_are_named(layout):
    stage = tuple(range(layout.tp * layout.dp))
    (finding,) = findings(SimulatedJob(layout, slow_devices=dict.fromkeys(stage, 1.8)))
    assert (finding.cause, finding.ranks) == ("slow_device", stage)
    assert finding.advice == f"Check or exclude {'node0' if len(stage) == 8 else 'node0, node1'}."


@pytest.mark.parametrize(
    ("dp", "factor", "hosts"), [(8, 1.5, "node0"), (24, 1.8, "node0, node1, node2")]
)
def test_a_busy_stage_with_fewer_flops_is_not_said_to_have_more_work(dp, factor, hosts):
    slow = dict.fromkeys(range(dp), factor)
    job = SimulatedJob(
        ParallelConfig(dp=dp, pp=2), noise=0, spread=0, slow_devices=slow, stage_work={1: 1.2}
    )
    (finding,) = findings(job)
    assert (
        finding.evidence == f"stage 0 ({hosts}) takes {factor}x as long for its FLOPs as the others"
    )
    assert finding.advice == (
        f"Check {hosts}, or give the stage fewer layers with --decoder-first-pipeline-num-layers."
    )


@pytest.mark.parametrize("dp", [1, 4])
def test_a_heavy_last_stage_is_imbalance_and_no_bad_device(dp):
    job = SimulatedJob(ParallelConfig(dp=dp, pp=4), stage_work={3: 1.4})
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("stage_imbalance", tuple(range(3 * dp, 4 * dp)))
    assert finding.line.startswith("straggler: stage 3 has 1.4x the work of the others; this costs")
    assert finding.advice == "Try --balance-pipeline-stages."
    assert finding.lost_fraction == pytest.approx((1.4 - 1.1) / 1.44, abs=0.03)


def test_a_job_that_is_balanced_already_gets_other_advice():
    job = SimulatedJob(ParallelConfig(pp=4, balance_pipeline_stages=True), stage_work={3: 1.4})
    assert "--decoder-last-pipeline-num-layers" in findings(job)[0].advice


def test_balancing_is_advised_in_place_of_flags_that_it_cannot_go_with():
    layout = ParallelConfig(pp=4, decoder_last_pipeline_num_layers=2)
    assert "in place of" in findings(SimulatedJob(layout, stage_work={3: 1.4}))[0].advice


def test_a_slow_rank_and_a_heavy_stage_are_told_apart_and_ordered_by_cost():
    job = SimulatedJob(ParallelConfig(dp=4, pp=2), stage_work={1: 1.3}, slow_devices={5: 2.0})
    assert named(job) == [("slow_device", (5,)), ("stage_imbalance", (4, 5, 6, 7))]


@pytest.mark.parametrize("ranks", [(2,), tuple(range(8))])
def test_a_slow_loader_is_named_even_where_every_rank_has_one(ranks):
    job = SimulatedJob(ParallelConfig(tp=2, dp=4), slow_data=dict.fromkeys(ranks, 0.25))
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("slow_data", ranks)
    assert finding.lost_fraction == pytest.approx(0.25 / 1.33, abs=0.02)


@pytest.mark.parametrize(("axis", "ranks"), [("tp", (4, 5)), ("dp", (5, 7)), ("pp", (1, 5))])
def test_a_slow_link_is_named_by_its_group(axis, ranks):
    job = SimulatedJob(ParallelConfig(tp=2, dp=2, pp=2), slow_links={(axis, 5): 0.3})
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("slow_link", ranks)
    assert finding.lost_fraction == pytest.approx(0.3 / 1.39, abs=0.03)


def test_longer_documents_are_imbalance_even_where_their_flops_are_slower():
    slower_attention = {2: 1.2, 3: 1.2}
    job = SimulatedJob(
        ParallelConfig(tp=2, dp=4),
        replica_work=lambda step: {1: 1.5},
        slow_devices=slower_attention,
    )
    assert named(job) == [("length_imbalance", (2, 3))]


def test_long_documents_that_go_round_the_ranks_are_found_though_totals_are_equal():
    job = SimulatedJob(ParallelConfig(dp=4), replica_work=lambda step: {step % 4: 2.0})
    (finding,) = findings(job)
    assert (finding.cause, finding.ranks) == ("length_imbalance", (0, 1, 2, 3))
    assert finding.lost_fraction == pytest.approx((2 - 1.25) / 2.02, abs=0.02)


def test_a_rank_with_little_or_no_work_is_not_slow():
    job = SimulatedJob(
        ParallelConfig(dp=4), replica_work=lambda step: {2: 0.0, 3: 0.2}, slow_devices={3: 3.0}
    )
    assert named(job) == [("length_imbalance", (0, 1))]


@pytest.mark.parametrize("steps", [10, 20])
@pytest.mark.parametrize("faulty_half", [0, 1])
def test_a_fault_in_half_of_the_steps_alone_is_not_reported(faulty_half, steps):
    layout, random = ParallelConfig(dp=4), np.random.default_rng(0)
    halves = [SimulatedJob(layout).run(steps, random) for _ in range(2)]
    faulty = SimulatedJob(layout, slow_devices={1: 3.0}, slow_data={2: 1.0})
    halves[faulty_half] = faulty.run(steps, random)
    assert diagnose(halves[0].followed_by(halves[1]), layout, faulty.hosts) == []


def test_a_few_steps_are_enough_for_a_gross_fault_but_five_are_not():
    job = SimulatedJob(ParallelConfig(dp=2), slow_devices={1: 2.0})
    assert named(job, steps=5) == [] and named(job, steps=6) == [("slow_device", (1,))]


def test_a_much_noisier_machine_seldom_raises_a_finding():
    job = SimulatedJob(ParallelConfig(dp=2), noise=0.25)
    assert sum(bool(findings(job, seed=seed)) for seed in range(200)) < 2


@pytest.mark.filterwarnings("error")
@examples(max_examples=150)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 14), st.floats(0, 1), st.booleans(), st.integers(0))
def test_any_timings_give_findings_that_make_sense(tp, dp, pp, steps, zeros, steady, seed):
    layout, random = ParallelConfig(tp=tp, dp=dp, pp=pp), np.random.default_rng(seed)
    shape = (layout.world_size, 1 if steady else steps, 8)
    rows = random.lognormal(0, 1, shape) * (random.random(shape) > zeros)
    rows = np.broadcast_to(rows, (layout.world_size, steps, 8)).astype(np.float32)
    for finding in diagnose(JobTimings.from_rows(list(rows)), layout, ["{a}"] * layout.world_size):
        assert 0 <= finding.lost_fraction <= 1 and finding.ranks
        assert "nan" not in finding.line and "inf" not in finding.line
