"""`megatron-lite verify`: prove on this machine that a layout computes what one process does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from megatron_lite.arguments.parse import parse
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.config import Config
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.verify.miniature import in_one_process, miniature

if TYPE_CHECKING:
    from megatron_lite.verify.traces import Difference, TracedTensor

# Rounding in fp64 gives about 1e-13. A wrong scale or a missing sum gives 1e-4 or more.
TOLERANCE = 1e-9

USAGE = """\
usage: megatron-lite verify [--world-size N] FLAGS...

Takes the flags of a pretraining or SFT launch script as they are. Shrinks the model and the layout
while keeping their structure, trains it in fp64 on real ranks of this machine and in one process,
and compares loss, gradients and updated weights. Exits 1 if they differ.

  --world-size N   ranks of the real job (default: TP x CP x PP, so no data parallelism)
"""


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(USAGE, end="")
        return 0
    config = miniature(parse(argv, recipe=None, world_size=None, planning=True).config)
    from megatron_lite.verify.traces import trace_rank

    print(_describe(config), flush=True)
    return report(compare_with_one_process(config, trace_rank))


def compare_with_one_process(
    config: Config, trace: Callable[[Config], list[TracedTensor]]
) -> list[Difference]:
    from megatron_lite.verify.traces import differences

    (reference,) = run_on_ranks(1, trace, in_one_process(config))
    return differences(config, reference, run_on_ranks(config.layout.world_size, trace, config))


def report(found: Sequence[Difference]) -> int:
    print("largest difference from one process, relative to the largest value of its kind:")
    for kind in dict.fromkeys(difference.kind for difference in found):
        worst = max((d for d in found if d.kind == kind), key=lambda d: d.relative)
        print(f"  {kind:<10} {worst.relative:.1e}  ({worst.name}, step {worst.iteration})")
    wrong = [difference for difference in found if difference.relative > TOLERANCE]
    if not wrong:
        print(f"match: everything is within {TOLERANCE:.0e}")
        return 0
    first = next((d for d in wrong if d.kind != "loss"), wrong[0])
    print(
        f"MISMATCH: the first tensor that differs is {first.name} ({first.kind}, step "
        f"{first.iteration}), by {first.relative:.1e}; the limit is {TOLERANCE:.0e}"
    )
    return 1


def _describe(config: Config) -> str:
    layout, model, training = config.layout, config.model, config.training
    microbatches = training.global_batch_size // (training.micro_batch_size * layout.dp)
    return (
        f"shrunk to {layout.world_size} ranks (TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, "
        f"PP {layout.pp}); layers per stage {layers_per_stage(config)}, "
        f"{model.num_attention_heads} heads in {model.num_query_groups} groups, "
        f"{microbatches} microbatches; fp64, local kernels, dropout off"
    )
