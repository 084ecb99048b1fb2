"""Who is blamed, from heartbeats alone."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.ranks import rank_groups
from megatron_lite.supervision import progress, verdicts
from megatron_lite.supervision.blame import Finding, RankStatus, blame
from megatron_lite.supervision.processes import is_gone, process_identity

PATIENCE = 100


def judge(beats):
    return blame(beats, roll=1, patience=PATIENCE, silence=PATIENCE / 2)


def beat(rank, idle=PATIENCE, roll=1, **fields):
    return RankStatus(rank, f"host{rank}", "", 7, "training", idle=idle, roll=roll, **fields)


def jam(layout, axes, culprit, stops_at):
    """Run a program of collectives, one for each of `axes`, until `culprit` holds everyone up."""
    counts = [{} for _ in range(layout.world_size)]
    blocked = set()
    groups = {axis: rank_groups(layout, axis) for axis in set(axes)}
    for step, axis in enumerate([*axes, "world"]):
        if step == stops_at:
            blocked.add(culprit)
        for ranks in groups.get(axis, [range(layout.world_size)]):
            channel = f"{axis} {ranks[0]}"
            for rank in ranks:
                counts[rank][channel] = counts[rank].get(channel, 0) + (rank not in blocked)
            if not blocked.isdisjoint(ranks):
                blocked.update(ranks)
    return [beat(rank, counts=mine) for rank, mine in enumerate(counts)]


@given(
    st.tuples(*[st.integers(1, 3)] * 3), st.lists(st.sampled_from(["tp", "cp", "dp"])), st.data()
)
def test_the_stalled_rank_is_blamed_and_not_those_it_made_late(sizes, axes, data):
    layout = ParallelConfig(sizes[0] + 1, *sizes[1:])
    culprit = data.draw(st.integers(0, layout.world_size - 1))
    beats = jam(layout, axes, culprit, data.draw(st.integers(0, len(axes))))
    assert judge(beats) == Finding("stuck", (culprit,))


def test_one_rank_is_found_among_16384():
    beats = jam(
        ParallelConfig(tp=8, cp=16, dp=128), ["tp", "cp", "tp", "dp"] * 2, 12345, stops_at=2
    )
    assert judge(beats) == Finding("stuck", (12345,))


def test_a_pipeline_is_followed_along_its_links():
    counts = [{"0-1": 5}, {"0-1": 4, "1-2": 4}, {"1-2": 3, "2-3": 2}, {"2-3": 3}]
    assert judge([beat(rank, counts=c) for rank, c in enumerate(counts)]) == Finding("stuck", (2,))


def test_a_rank_that_is_behind_but_moving_is_only_slow():
    assert judge([beat(0, counts={"dp": 2}), beat(1, idle=1, counts={"dp": 1})]) is None


def test_work_without_a_time_limit_is_busy_and_not_stuck():
    beats = [beat(0, counts={"dp": 1}, unbounded=True), beat(1, counts={"dp": 2})]
    assert judge(beats) == Finding("busy", (0,))
    assert judge([beat(0, unbounded=True), beat(1, unbounded=True)]) is None


def test_a_silent_rank_is_blamed_however_far_it_had_come():
    beats = [beat(0, counts={"dp": 1}, neighbour_silence=60), beat(1, roll=0, counts={"dp": 2})]
    assert judge(beats) == Finding("silent", (1,))


def test_one_missed_call_is_forgiven():
    assert judge([beat(0, neighbour_silence=10), beat(1, roll=0)]) is None


def test_ranks_that_wait_for_each_other_are_a_standstill():
    beats = [beat(0, counts={"tp": 2, "dp": 1}), beat(1, counts={"tp": 1, "dp": 2})]
    assert judge(beats) == Finding("standstill", (0, 1))
    assert "none is behind" in verdicts.found(judge(beats), beats, 1, "").message


def test_a_dead_rack_is_one_short_message():
    beats = [beat(rank, neighbour_silence=60) for rank in range(4096)]
    beats[64:1088] = [replace(b, roll=0, iteration=5) for b in beats[64:1088]]
    message = verdicts.found(judge(beats), beats, 1, "").message
    assert message.startswith("rank 64 on host64 at iteration 7 (training) stopped answering")
    assert "72 and 1015 more" in message


@pytest.mark.parametrize("timeout", [0.5, 5, 480, 86400])
@pytest.mark.parametrize("ranks", [1, 8, 16384])
def test_naming_the_culprit_fits_within_the_timeout(timeout, ranks):
    timing = progress.Timing.of(timeout, ranks)
    assert timing.patience + timing.grace + 3 * timing.period < timeout
    assert timing.patience >= 0.69 * timeout
    assert timing.grace > 3 * timing.period


@pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")
def test_only_an_ended_process_of_this_host_is_known_to_be_gone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        ended = process_identity(child.pid)
    elsewhere = f"{ended.rpartition(' ')[0]} another-boot"
    processes = (ended, elsewhere, process_identity(os.getpid()), "")
    assert [is_gone(process) for process in processes] == [True, False, False, False]


def test_time_spent_suspended_is_no_hang(monkeypatch):
    times = iter([0, 1, 3601, 3602])
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(times))
        uptime = progress.Uptime(longest_gap=5)
        readings = [uptime(), uptime(), uptime()]
    assert readings == [1, 6, 7]
