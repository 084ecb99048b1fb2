"""ZeRO's GPU path on the CPU: NCCL's collectives, as late as a CUDA stream could run them.

A stream may run a collective at any time until the wait for it. Here it runs in that wait, and its
tensors hold NaN until then, as does new memory. So a buffer that is read, written or freed too
early spoils the result, where gloo would usually have finished in time.
"""

import math
from dataclasses import replace

import pytest

from megatron_lite.commands import verify
from megatron_lite.parallel import buckets, fsdp, group
from megatron_lite.verify.traces import trace_rank
from tests.integration.layouts import (
    INSTANCES,
    OVERLAPPED,
    RECOMPUTED_IN_PAIRS,
    ZERO_2,
    ZERO_3,
    ZERO_BUBBLE,
    job,
)
from tests.support import DEEPSEEK, GPT, LLAMA


class Late:
    """Work that runs when it is waited for, after all that its group was given before it."""

    def __init__(self, queue, run):
        self.queue, self.run = queue, run
        queue.append(self)

    def wait(self):
        while self in self.queue:
            self.queue.pop(0).run()


def on_late_streams(config):
    start, allocate, queues = group.Group._start, buckets._allocate, {}

    def start_late(self, collective, *tensors):
        if self.size == 1 or not self.name.startswith(("dp-cp", "edp")):
            return start(self, collective, *tensors)
        out, source = tensors[0], tensors[-1]
        sent, address = source.clone(), out.data_ptr()
        out.fill_(math.nan)
        left = source.clone()

        def run():
            assert out.data_ptr() == address and source.untyped_storage().nbytes(), "freed"
            assert out.isnan().all() and source.nan_to_num().equal(left.nan_to_num()), "written"
            source.copy_(sent)
            start(self, collective, *tensors).wait()

        return group.AsyncHandle(self, [Late(queues.setdefault(self, []), run)], tensors)

    group.Group._start, group._goes_over_gloo = start_late, lambda tensor: False
    buckets._allocate = lambda buffer: allocate(buffer).fill_(math.nan)
    return trace_rank(config)


def freeing_too_early(config):
    def wait(self):
        for bucket, reduction in self._reductions.items():
            bucket.free_grads()
            reduction.wait()
        self._reductions = {}

    fsdp._GradientReducer.wait = wait
    return on_late_streams(config)


OUTER = {**INSTANCES, "shards_outer_optimizer": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (GPT, {"dp": 2, "layers": 3, **ZERO_3, **RECOMPUTED_IN_PAIRS}),
        (replace(LLAMA, mtp_num_layers=1), {"dp": 4, "rows": 1, **ZERO_2, **OUTER, **OVERLAPPED}),
        (DEEPSEEK, {"dp": 2, "layers": 4, **ZERO_BUBBLE, **ZERO_3, **OVERLAPPED}),
    ],
    ids=["tied", "instances", "zero bubble"],
)
def test_no_buffer_is_touched_while_a_collective_has_it(model, layout):
    found = verify.compare_with_one_process(job(model, **layout), on_late_streams)
    assert found and [each for each in found if not each.relative <= 1e-11] == []


@pytest.mark.slow
def test_a_planted_early_free_is_found():
    with pytest.raises(Exception, match="AssertionError: freed"):
        verify.compare_with_one_process(job(dp=2, **ZERO_2), freeing_too_early)
