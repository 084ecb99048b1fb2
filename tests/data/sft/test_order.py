import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.dataset import SFTDataset
from megatron_lite.data.sft.order import TrainingOrder, shuffled_indices
from megatron_lite.errors import UserError


def file(name, rows):
    return SFTDataset(f"/{name}", name, RowCounts(rows), range(rows), np.empty(rows), np.empty(0))


A, B, C = file("a", 7), file("b", 4), file("c", 5)


def order(*sources, weights=None, state=None, consumed=0, seed=1, length=64):
    made = TrainingOrder(sources, weights, seed, {"--seq-length": length})
    made.resume(consumed, json.loads(json.dumps(state)))
    return made


def take(order, count):
    return [(source.digest, number) for source, number in order.take(count)]


@given(st.integers(1, 3000), st.integers(0, 2**40), st.integers(-5, 2**70))
def test_each_epoch_is_a_permutation(size, epoch, seed):
    assert sorted(shuffled_indices(np.arange(size) + epoch * size, size, seed)) == [*range(size)]


def test_the_shuffle_favours_no_place():
    firsts = shuffled_indices(np.arange(5000) * 5, 5, seed=0)
    assert np.bincount(firsts) == pytest.approx([1000] * 5, rel=0.1)


def test_without_weights_an_epoch_holds_every_row_once_in_a_new_order():
    running = order(A, B)
    first, second = take(running, 11), take(running, 11)
    everything = [*(("a", n) for n in range(7)), *(("b", n) for n in range(4))]
    assert sorted(first) == sorted(second) == everything
    assert first != second
    assert first != take(order(A, B, seed=2), 11)
    assert running.epoch == 2


def test_weights_set_the_shares():
    assert [name for name, _ in take(order(A, B, weights=[1, 3]), 400)].count("b") == 300


@given(st.lists(st.integers(1, 15), min_size=1, max_size=5), st.sampled_from([None, [0.3, 0.7]]))
def test_stops_and_batch_sizes_leave_the_order_alone(batches, weights):
    seen, state = [], None
    for size in batches:
        resumed = order(A, B, weights=weights, state=state, consumed=len(seen))
        seen += take(resumed, size)
        state = resumed.state()
    assert seen == take(order(A, B, weights=weights), len(seen))
    assert seen[-1:] == take(order(A, B, weights=weights, consumed=len(seen) - 1), 1)


def test_a_changed_blend_goes_on_with_each_file_where_it_stopped():
    moved = replace(A, path="/elsewhere")
    plans = [((A, B), None), ((B, moved), [3, 1]), ((C, A), [1, 1]), ((A, B, C), None)]
    seen, state = [], None
    for sources, weights in plans:
        resumed = order(*sources, weights=weights, state=state, consumed=len(seen))
        seen += take(resumed, 12)
        state = resumed.state()
    assert [name for name, _ in seen[12:24]].count("b") == 9
    for source in (A, B, C):
        own = [pick for pick in seen if pick[0] == source.digest]
        assert own == take(order(source), len(own))


@pytest.mark.parametrize(
    ("source", "changes", "named"),
    [
        (replace(A, digest="edited"), {}, "contents of /a have changed"),
        (replace(A, rows=range(6)), {}, "first 7 rows of /a.*--split"),
        (replace(A, index=np.empty(6)), {}, "7 rows of /a had targets .* and 6 have now"),
        (A, {"length": 128}, "--seq-length was 64 in the checkpoint and is now 128"),
        (A, {"seed": 2}, "--seed was 1"),
        (A, {"state": {"sources": []}}, "pretraining run"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_refused_by_name(source, changes, named):
    with pytest.raises(UserError, match=named):
        order(source, **{"state": order(A).state()} | changes)


def test_a_state_of_version_1_resumes_as_it_always_has():
    source = {"path": "/a", "contents": "a", "rows": [0, 7], "weight": 1.0, "walked": 5}
    state = {
        "recipe": "sft",
        "version": 1,
        "settings": {"--seq-length": 64, "--seed": 1},
        "sources": [source | {"conversations": 7, "cursor": 5}],
    }
    assert [number for _, number in take(order(A, state=state), 9)] == [5, 4, 0, 4, 1, 3, 5, 6, 2]
