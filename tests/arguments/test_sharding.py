"""The flags of ZeRO and of optimizer instances."""

import pytest

from megatron_lite.planner.summary import describe_sharding
from tests.arguments.support import PRETRAIN, parsed, refusal

ZERO_1 = "--use-distributed-optimizer"
FSDP = "--use-megatron-fsdp"
STRATEGY = f"{FSDP} --data-parallel-sharding-strategy"
INSTANCES = "--num-distributed-optimizer-instances"


@pytest.mark.parametrize(
    ("flags", "sharding"),
    [
        (f"{STRATEGY} no_shard", ""),
        (f"{STRATEGY} optim", "ZeRO-1 over 4 ranks"),
        (f"{STRATEGY} optim_grads {ZERO_1}", "ZeRO-2 over 4 ranks"),
        ("--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward", "ZeRO-2 over 4 ranks"),
        ("--use-torch-fsdp2", "ZeRO-3 over 4 ranks"),
        (f"{FSDP} {INSTANCES} 2", "ZeRO-3 over 2 ranks"),
        (f"{ZERO_1} {INSTANCES} 2", "ZeRO-1 over 2 ranks"),
        (f"{ZERO_1} {INSTANCES} 2 --outer-dp-sharding-strategy optim", "ZeRO-1 over 4 ranks"),
    ],
)
def test_each_spelling_gives_its_stage(flags, sharding):
    assert describe_sharding(parsed(PRETRAIN, flags, ranks=4).config.layout) == sharding


def test_instances_that_do_not_divide_still_run_a_script_of_the_first_release():
    invocation = parsed(PRETRAIN, ZERO_1, INSTANCES, "4", ranks=6)
    assert describe_sharding(invocation.config.layout) == "ZeRO-1 over 6 ranks"
    assert any(f"{INSTANCES} 4 does not divide the 6" in note for note in invocation.notes)
    assert "does not divide the 6" in refusal(PRETRAIN, FSDP, INSTANCES, "4", ranks=6)


def test_instances_of_one_rank_draw_a_warning():
    def warns(*flags):
        notes = parsed(PRETRAIN, FSDP, INSTANCES, *flags, ranks=4).notes
        return any("nothing is sharded" in note for note in notes)

    assert warns("4")
    assert not warns("2") and not warns("4 --outer-dp-sharding-strategy optim")


def test_the_two_switches_exclude_each_other():
    assert "keep one" in refusal(PRETRAIN, FSDP, "--use-torch-fsdp2", ranks=2)
