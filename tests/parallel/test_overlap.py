"""Communication really starts before the computation that it is meant to hide behind."""

import torch.distributed as dist

import megatron_lite
from megatron_lite.kernels import linear
from megatron_lite.model.transformer_layer import TransformerLayer
from tests.collectives import Wait, record_communication
from tests.support import TINY_JOB, launch


def narrating(argv):
    """Rank 0 prints a letter for each event.

    C is the start of a collective, and c the wait for one; f is a layer's forward pass, and w a
    weight-gradient product. | is the all-reduce over all ranks that comes before each update.
    G and g are those of a broadcast, with which ZeRO-3 gathers weights over gloo.
    """
    log = record_communication()

    def note_calls(owner, name, letter):
        original = getattr(owner, name)

        def noted(*args, **kwargs):
            log.append(letter)
            return original(*args, **kwargs)

        setattr(owner, name, noted)

    def letter_of(event):
        if isinstance(event, str):
            return event
        waits = isinstance(event, Wait)
        if (event.operation if waits else event).group == dist.group.WORLD.group_name:
            return "" if waits else "|"
        letter = "G" if (event.operation if waits else event).kind == "broadcast" else "C"
        return letter.lower() if waits else letter

    note_calls(linear, "accumulate_wgrad_", "w")
    note_calls(TransformerLayer, "forward", "f")
    megatron_lite.pretrain(argv[1:])
    if dist.get_rank() == 0:
        print("events:", "".join(map(letter_of, log)))


def second_step(*flags):
    flags = (TINY_JOB, "--global-batch-size 8 --train-iters 2 --ddp-bucket-size 1", *flags)
    events = launch(*flags, ranks=2, main=narrating).output.split("events: ")[1]
    return events.split("|")[1]


def test_gradient_buckets_leave_during_the_last_backward_pass():
    microbatch = "ff" + "w" * 8
    assert second_step() == 2 * microbatch + "CCCCcccc"
    assert second_step("--overlap-grad-reduce") == microbatch + "ffCwwwwCwwwwCCcccc"


def test_weights_are_waited_for_block_by_block():
    assert second_step("--use-distributed-optimizer").startswith("CCCCccccff")
    assert second_step("--use-distributed-optimizer --overlap-param-gather").startswith(
        "CCCCccfcfc"
    )


def test_the_backward_collective_is_under_way_during_the_weight_gradient():
    for flags in ("", "--sequence-parallel"):
        step = second_step("--tensor-model-parallel-size 2 --micro-batch-size 8", flags)
        assert step.count("Cwc") == 4  # two column-parallel layers in each of two blocks


def test_zero_3_gathers_the_next_layer_and_reduces_the_last_while_one_computes():
    flags = "--num-layers 4 --global-batch-size 4 --ddp-bucket-size 10000"
    step = second_step("--use-megatron-fsdp --distributed-backend gloo", flags)
    step = step.replace("GG", "G").replace("gg", "g")  # each of the two ranks broadcasts
    vectors, forward = "Cc", "GGg" + 3 * "Ggf" + "gf"
    # The last layer is still whole, and so is the tied embedding, which is reduced at the end.
    backward = "Gwwww" + "GCgwwww" + "GcCgwwww" + "cCgwwww" + "cC" + "cCc"
    assert step == vectors + forward + backward + vectors
