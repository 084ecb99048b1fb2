"""What `verify` prints: the miniature that it runs, and whether that matches one process."""

from collections.abc import Sequence

from megatron_lite.config import Config
from megatron_lite.spec.stages import layers_per_stage
from megatron_lite.verify.traces import Difference

# Rounding in fp64 gives about 1e-13. A wrong scale or a missing sum gives 1e-4 or more.
TOLERANCE = 1e-9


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


def describe_miniature(config: Config) -> str:
    layout, model, training = config.layout, config.model, config.training
    microbatches = training.global_batch_size // (training.micro_batch_size * layout.dp)
    return (
        f"shrunk to {layout.world_size} ranks (TP {layout.tp}, CP {layout.cp}, DP {layout.dp}, "
        f"PP {layout.pp}); layers per stage {layers_per_stage(config)}, "
        f"{model.num_attention_heads} heads in {model.num_query_groups} groups, "
        f"{microbatches} microbatches; fp64, local kernels, dropout off"
    )
