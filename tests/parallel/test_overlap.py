"""Communication really starts before the computation that it is meant to hide behind."""

from megatron_lite import cli
from tests.support import TINY_JOB, launch


def narrating(argv):
    """Rank 0 prints a letter for each event: starts in upper case, and waits in lower case."""
    import torch.distributed as dist

    from megatron_lite.kernels import local
    from megatron_lite.model.transformer_layer import TransformerLayer
    from megatron_lite.parallel.group import AsyncHandle, Group

    events = []

    def announce(owner, name, letter):
        original = getattr(owner, name)

        def announced(*args, **kwargs):
            events.append(letter(*args))
            return original(*args, **kwargs)

        setattr(owner, name, announced)

    def letter_of(group):
        return {"tp": "T", "dp-cp": "D", "world": "|"}.get(group.name, "") * (group.size > 1)

    announce(Group, "_start", lambda group, *_: letter_of(group))
    announce(AsyncHandle, "wait", lambda p: letter_of(p._group).lower().strip("|") * bool(p._works))
    announce(local, "accumulate_wgrad_", lambda *_: "w")
    announce(TransformerLayer, "forward", lambda *_: "f")
    code = cli.main(argv)
    if dist.get_rank() == 0:
        print("events:", "".join(events))
    return code


def second_step(*flags):
    flags = (TINY_JOB, "--global-batch-size 8 --train-iters 2 --ddp-bucket-size 1", *flags)
    events = launch(*flags, ranks=2, main=narrating).output.split("events: ")[1]
    return events.split("|")[1]


def test_gradient_buckets_leave_during_the_last_backward_pass():
    microbatch = "ff" + "w" * 8
    assert second_step() == 2 * microbatch + "DDDDdddd"
    assert second_step("--overlap-grad-reduce") == microbatch + "ffDwwwwDwwwwDDdddd"


def test_weights_are_waited_for_block_by_block():
    assert second_step("--use-distributed-optimizer").startswith("DDDDddddff")
    assert second_step("--use-distributed-optimizer --overlap-param-gather").startswith(
        "DDDDddfdfd"
    )


def test_the_backward_collective_is_under_way_during_the_weight_gradient():
    for flags in ("", "--sequence-parallel"):
        step = second_step("--tensor-model-parallel-size 2 --micro-batch-size 8", flags)
        assert step.count("Twt") == 4  # two column-parallel layers in each of two blocks
