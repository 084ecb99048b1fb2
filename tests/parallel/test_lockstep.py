import time

from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.parallel.lockstep import in_lockstep
from tests.parallel.groups import everyone


def drain(cases):
    group = everyone()
    return [["".join(r) for r in in_lockstep(case[group.rank], group, "-")] for case in cases]


def test_short_rounds_and_ranks_that_are_done_get_filler():
    cases = [(["ab", "c", "d"], [], ["e"]), ([], [], []), (["a"], ["bcd"], ["e", "fg"])]
    assert run_on_ranks(3, drain, cases) == [
        [["ab", "c", "d"], [], ["a--", "--"]],
        [["--", "-", "-"], [], ["bcd", "--"]],
        [["e-", "-", "-"], [], ["e--", "fg"]],
    ]


def load_only_once_the_peer_is_at_work(flag):
    group = everyone()

    def batches():
        yield ["first"]
        while group.rank == 1 and not flag.exists():
            time.sleep(0.01)
        yield ["second"]

    seen = []
    for batch in in_lockstep(batches(), group, None):
        if group.rank == 0:
            flag.touch()
        seen += batch
    return seen


def test_a_round_runs_while_the_exchange_of_the_next_is_pending(tmp_path):
    # A blocking exchange would keep rank 0 from its first batch, and rank 1 waiting for that.
    seen = run_on_ranks(2, load_only_once_the_peer_is_at_work, tmp_path / "flag", timeout=120)
    assert seen == [["first", "second"]] * 2
