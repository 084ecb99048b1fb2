"""Which ranks a hang is attributed to, given only their statuses."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.config import ParallelConfig
from megatron_lite.spec.ranks import rank_groups
from megatron_lite.supervision import job_failure
from megatron_lite.supervision.hang_detection import Hang, RankStatus, detect_hang

MAX_STALL = 100


def detect(statuses):
    return detect_hang(statuses, roll_call=1, max_stall=MAX_STALL, max_silence=MAX_STALL / 2)


def status(rank, idle=MAX_STALL, roll_call=1, **fields):
    return RankStatus(
        rank, f"host{rank}", "", 7, "training", idle=idle, roll_call=roll_call, **fields
    )


def stall_job(layout, axes, culprit, stops_at):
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
    return [status(rank, counts=mine) for rank, mine in enumerate(counts)]


@given(
    st.tuples(*[st.integers(1, 3)] * 3), st.lists(st.sampled_from(["tp", "cp", "dp"])), st.data()
)
def test_the_stalled_rank_is_named_and_not_those_it_made_late(sizes, axes, data):
    layout = ParallelConfig(sizes[0] + 1, *sizes[1:])
    culprit = data.draw(st.integers(0, layout.world_size - 1))
    statuses = stall_job(layout, axes, culprit, data.draw(st.integers(0, len(axes))))
    assert detect(statuses) == Hang("stuck", (culprit,))


def test_one_rank_is_found_among_16384():
    statuses = stall_job(
        ParallelConfig(tp=8, cp=16, dp=128), ["tp", "cp", "tp", "dp"] * 2, 12345, stops_at=2
    )
    assert detect(statuses) == Hang("stuck", (12345,))


def test_a_pipeline_is_followed_along_its_links():
    counts = [{"0-1": 5}, {"0-1": 4, "1-2": 4}, {"1-2": 3, "2-3": 2}, {"2-3": 3}]
    assert detect([status(rank, counts=c) for rank, c in enumerate(counts)]) == Hang("stuck", (2,))


def test_a_rank_that_is_behind_but_moving_is_only_slow():
    assert detect([status(0, counts={"dp": 2}), status(1, idle=1, counts={"dp": 1})]) is None


def test_work_without_a_time_limit_is_busy_and_not_stuck():
    statuses = [status(0, counts={"dp": 1}, untimed=True), status(1, counts={"dp": 2})]
    assert detect(statuses) == Hang("busy", (0,))
    assert detect([status(0, untimed=True), status(1, untimed=True)]) is None


def test_an_unresponsive_rank_is_named_however_far_it_had_come():
    statuses = [
        status(0, counts={"dp": 1}, neighbour_silence=60),
        status(1, roll_call=0, counts={"dp": 2}),
    ]
    assert detect(statuses) == Hang("unresponsive", (1,))


def test_one_missed_roll_call_is_no_hang():
    assert detect([status(0, neighbour_silence=10), status(1, roll_call=0)]) is None


def test_ranks_that_wait_for_each_other_are_all_stalled():
    statuses = [status(0, counts={"tp": 2, "dp": 1}), status(1, counts={"tp": 1, "dp": 2})]
    assert detect(statuses) == Hang("all_stalled", (0, 1))
    assert "none is behind" in job_failure.from_hang(detect(statuses), statuses, 1, "").message


def test_a_dead_rack_is_one_short_message():
    statuses = [status(rank, neighbour_silence=60) for rank in range(4096)]
    statuses[64:1088] = [replace(b, roll_call=0, iteration=5) for b in statuses[64:1088]]
    message = job_failure.from_hang(detect(statuses), statuses, 1, "").message
    assert message.startswith("rank 64 on host64 at iteration 7 (training) stopped answering")
    assert "(likewise ranks 65-1087)" in message
