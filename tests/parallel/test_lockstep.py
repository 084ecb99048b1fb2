import time

import torch.distributed as dist

from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.lockstep import in_lockstep


def everyone():
    handle = dist.new_group(backend="gloo")
    return Group("dp", tuple(range(dist.get_world_size())), dist.get_rank(), handle)


def drain(cases):
    group = everyone()
    return [[*in_lockstep(range(lengths[group.rank]), group, "-")] for lengths in cases]


def test_ranks_that_are_done_get_filler_until_all_are():
    assert run_on_ranks(3, drain, [(3, 0, 1), (0, 0, 0), (1, 1, 2)]) == [
        [[0, 1, 2], [], [0, "-"]],
        [["-", "-", "-"], [], [0, "-"]],
        [[0, "-", "-"], [], [0, 1]],
    ]


def load_only_once_the_peer_is_at_work(flag):
    group = everyone()

    def batches():
        yield "first"
        while group.rank == 1 and not flag.exists():
            time.sleep(0.01)
        yield "second"

    seen = []
    for batch in in_lockstep(batches(), group, None):
        if group.rank == 0:
            flag.touch()
        seen.append(batch)
    return seen


def test_a_batch_is_worked_on_while_the_vote_on_the_next_is_open(tmp_path):
    # A vote that blocked would keep rank 0 from its first batch, and rank 1 waiting for that.
    seen = run_on_ranks(2, load_only_once_the_peer_is_at_work, tmp_path / "flag", timeout=120)
    assert seen == [["first", "second"]] * 2
