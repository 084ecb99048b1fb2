"""The detector through the command line, on real ranks and the real clock."""

import re
import socket
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from megatron_lite import api, cli
from megatron_lite.arguments.environment import read_launch
from megatron_lite.model.forward_step import ForwardStep
from megatron_lite.telemetry.recorder import SpanRecorder
from megatron_lite.telemetry.timestamps import CpuTimestamps
from tests.support import TINY_JOB, launch
from tests.telemetry.clocks import ManualClock, Sleepy, before_each_forward, on_exact_clock

JOB = f"{TINY_JOB} --log-straggler --train-iters 15 --log-interval 3 --global-batch-size 4"
STEP_FLOPS = 2.3e7  # of that job
PIPELINE = "--pipeline-model-parallel-size 2"


def last_findings(job, cause=None):
    findings = job.events("straggler")[-1]["findings"]
    return [(f["cause"], f["ranks"]) for f in findings if cause in (None, f["cause"])]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("", id="dp"),
        pytest.param("--use-megatron-fsdp", id="zero3", marks=pytest.mark.slow),
        pytest.param("--tensor-model-parallel-size 2", id="tp", marks=pytest.mark.slow),
        pytest.param(f"{PIPELINE} --num-layers 6", id="pp", marks=pytest.mark.slow),
    ],
)
def test_a_slowed_rank_is_named_and_the_one_that_waits_is_not(layout):
    job = launch(JOB, layout, ranks=2, main=Sleepy(0.1 / STEP_FLOPS, slow_devices={1: 6}))
    assert last_findings(job, "slow_device") == [("slow_device", [1])]
    report = job.events("straggler")[-1]
    healthy, slow = report["ranks"]
    assert (healthy["stage"], slow["stage"]) == (0, int(PIPELINE in layout))
    assert healthy["wait_s"] > slow["wait_s"] and healthy["etpt"] > 2 * slow["etpt"]
    assert report["findings"][0]["lost_fraction"] > 0.3
    assert f"straggler: rank 1 ({socket.gethostname()}) computes " in job.output


@pytest.mark.slow
def test_a_slowed_rank_in_a_pipeline_is_compared_with_its_own_stage():
    main = Sleepy(0.4 / STEP_FLOPS, slow_devices={1: 8})
    job = launch(JOB, PIPELINE, ranks=4, main=main)
    assert last_findings(job, "slow_device") == [("slow_device", [1])]


def sampling_waits(main, argv):
    """Time the waits inside layers on one microbatch a step, as on CUDA."""
    CpuTimestamps.cheap = False
    return main(argv)


@pytest.mark.slow
@pytest.mark.parametrize("sampled", [False, True])
def test_a_slow_loader_is_named_as_such_though_its_peer_waits_inside_a_layer(sampled):
    sleepy = Sleepy(0.3 / STEP_FLOPS, slow_loaders={0: 0.3})
    main = partial(sampling_waits, sleepy) if sampled else sleepy
    job = launch(JOB, "--tensor-model-parallel-size 2", ranks=2, main=main)
    assert last_findings(job) == [("slow_data", [0])]


def with_a_slow_link(argv, slow_group="tp", slow_ranks=(2, 3)):
    """On an exact clock, where a transfer in one group takes a second."""
    clock, wait = ManualClock(), SpanRecorder.wait

    @contextmanager
    def slow_wait(recorder, group):
        with wait(recorder, group):
            yield
            clock.advance(1 if group == slow_group and read_launch().rank in slow_ranks else 0.01)

    SpanRecorder.wait = slow_wait
    before_each_forward(lambda rank, flops: clock.advance(10))
    api.pretrain(argv[1:], clock=clock)


@pytest.mark.slow
def test_a_slow_link_is_named_by_its_group():
    job = launch(JOB, "--tensor-model-parallel-size 2", ranks=4, main=with_a_slow_link)
    assert last_findings(job) == [("slow_link", [2, 3])]


@pytest.mark.slow
def test_a_slow_link_within_optimizer_instances_is_data_parallel():
    flags = """--tensor-model-parallel-size 2 --use-megatron-fsdp --micro-batch-size 1
        --num-distributed-optimizer-instances 2 --train-iters 9"""
    main = partial(with_a_slow_link, slow_group="dp-cp-within", slow_ranks=(1, 3, 5, 7))
    assert last_findings(launch(JOB, flags, ranks=8, main=main)) == [("slow_link", [1, 3, 5, 7])]


@pytest.mark.slow
def test_zero_3s_waits_are_in_the_timers_of_gathering_and_reducing_and_are_no_compute():
    flags = "--use-megatron-fsdp --timing-log-level 1 --train-iters 2 --log-interval 1"
    main = partial(with_a_slow_link, slow_group="dp-cp", slow_ranks=(0, 1))
    job = launch(JOB, flags, ranks=2, main=main)
    # The tied embedding, two layers and the vectors. Backward gathers the first layer again.
    for timer, waits in (("params-all-gather", 5), ("all-grads-sync", 4)):
        assert re.search(rf"{timer} \.+: \({waits}000.00, {waits}000.00\)", job.output)
    for rank in job.events("straggler")[-1]["ranks"]:
        assert rank["compute_s"] == pytest.approx(10)


def test_a_heavy_last_stage_is_imbalance():
    job = launch(JOB, PIPELINE, ranks=2, main=on_exact_clock)
    assert last_findings(job) == [("stage_imbalance", [1])]
    assert job.output.count("the work of the others") > 1
    assert job.output.count("Try --balance-pipeline-stages.") == 1


@pytest.mark.slow
def test_balancing_is_not_advised_where_it_would_change_nothing():
    job = launch(JOB, PIPELINE, "--num-layers 3 --vocab-size 5000", ranks=2, main=on_exact_clock)
    assert last_findings(job) == [("stage_imbalance", [1])]
    assert "Try --balance-pipeline-stages" not in job.output


def at_a_set_pace(argv, slowdown):
    """Each pass takes a tenth of a second, its real work included, and on rank 1 a little more."""
    seconds = 0.1 * (slowdown if read_launch().rank == 1 else 1)

    def paced(function):
        def call(*arguments):
            end = time.perf_counter() + seconds
            result = function(*arguments)
            time.sleep(max(0, end - time.perf_counter()))
            return result

        return call

    ForwardStep.forward, torch.autograd.backward = (
        paced(ForwardStep.forward),
        paced(torch.autograd.backward),
    )
    return cli.main(argv)


@pytest.mark.slow
@pytest.mark.parametrize(("slowdown", "expected"), [(1.1, {("slow_device", 1)}), (1.0, set())])
def test_a_rank_10_percent_slow_is_found_and_an_even_run_raises_nothing(slowdown, expected):
    flags = "--train-iters 50 --log-interval 10"
    job = launch(JOB, flags, ranks=2, main=partial(at_a_set_pace, slowdown=slowdown))
    findings = [finding for report in job.events("straggler") for finding in report["findings"]]
    assert {(f["cause"], *f["ranks"]) for f in findings} == expected


def slow_at_first(argv, steps):
    clock, factors = ManualClock(), iter([5] * steps)
    before_each_forward(lambda rank, flops: clock.advance(next(factors, 1) if rank else 1))
    api.pretrain(argv[1:], clock=clock)


@pytest.mark.parametrize(("slow_steps", "reported_at"), [(6, []), (9, [9])])
def test_warm_up_is_ignored_and_a_fault_must_last(slow_steps, reported_at):
    job = launch(JOB, "--train-iters 9", ranks=2, main=partial(slow_at_first, steps=slow_steps))
    assert [r["iteration"] for r in job.events("straggler") if r["findings"]] == reported_at


def test_the_detector_and_the_timers_leave_the_loss_identical():
    flags = f"{TINY_JOB} --hidden-dropout 0.1 --tensor-model-parallel-size 2"
    watched = launch(flags, "--log-straggler --timing-log-level 2", ranks=2)
    assert watched.losses == launch(flags, ranks=2).losses
    assert "control port" not in watched.output
    for timer in ("forward-backward", "backward-compute", "batch-generator", "optimizer"):
        assert watched.output.count(f"\n    {timer} ....") == 6
