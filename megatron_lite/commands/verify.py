"""`megatron-lite verify`: prove on this machine that a layout computes what one process does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from megatron_lite.arguments.parse import parse
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import Config
from megatron_lite.verify.miniature import (
    describe_miniature,
    in_one_process,
    miniature,
    with_bf16_gradients,
)

if TYPE_CHECKING:
    from megatron_lite.verify.traces import Difference, TracedTensor

USAGE = """\
usage: megatron-lite verify [--world-size N] FLAGS...

Takes the flags of a training command as they are. Shrinks the model and the layout
while keeping their structure, trains it in fp64 on real ranks of this machine and in one process,
and compares loss, gradients and updated weights. Exits 1 if they differ. With any of the --dpo-*
flags, it trains on pairs, and runs the reference pass too. Your own --spec, --loss and --optimizer
are part of the comparison.

  --world-size N   ranks of the real job (default: the fewest that its layout needs)
"""


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE, end="")
        return 0
    original = parse(argv, recipe=None, world_size=None, planning=True).config
    from megatron_lite.verify.traces import BF16_TOLERANCE, report, trace_rank

    original, config = _with_miniature(original)
    status = report(compare_with_one_process(config, trace_rank))
    if status or not (narrow := with_bf16_gradients(original, config)):
        return status
    print("again with the gradients in bf16, against exact ones:", flush=True)
    found = compare_with_one_process(narrow, trace_rank)
    return report([each for each in found if each.kind in ("gradients", "norm")], BF16_TOLERANCE)


def _with_miniature(given: Config) -> tuple[Config, Config]:
    """The job with its extensions loaded, and its miniature, which is described."""
    import torch

    from megatron_lite.extensions import load_extensions
    from megatron_lite.optim.user.trials import check_sharding
    from megatron_lite.verify.user_code import describe_extensions, with_extensions

    original = load_extensions(given)
    config = with_extensions(miniature(original), original, given.extensions)
    if original.extensions.optimizer:
        check_sharding(original, torch.device("cpu"))
    print(describe_miniature(original, config), flush=True)
    if original.extensions.given:
        print(describe_extensions(original, config), flush=True)
    return original, config


def compare_with_one_process(
    config: Config, trace: Callable[[Config], list[TracedTensor]]
) -> list[Difference]:
    from megatron_lite.verify.traces import differences

    (reference,) = run_on_ranks(1, trace, in_one_process(config))
    return differences(config, reference, run_on_ranks(config.layout.world_size, trace, config))
