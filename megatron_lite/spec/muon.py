"""What Muon orthogonalises, with which Newton-Schulz coefficients, and at what cost."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from megatron_lite.config import OptimizerConfig
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.spec.update_rules import update_rule

Coefficients = tuple[float, float, float]  # (a, b, c) in X <- aX + (bA + cA^2)X, where A = XX^T

# The values of NVIDIA's emerging-optimizers 0.3.0, which Megatron uses.
COEFFICIENTS: dict[str, tuple[Coefficients, ...]] = {
    "simple": ((3.4445, -4.7750, 2.0315),),
    "quintic": (
        (4.0848, -6.8946, 2.9270), (3.9505, -6.3029, 2.6377), (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046), (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (
        (8.2051, -22.9019, 16.4607), (4.0664, -2.8612, 0.5184), (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853), (2.2779, -1.6198, 0.3985), (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568), (1.8750, -1.2500, 0.3750),
    ),
    "cans": (
        (8.4703, -25.1081, 18.6293), (4.1828, -3.1087, 0.5806), (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074), (2.2737, -1.6447, 0.4162),
    ),
    "aol": (
        (4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ),
    "deepseekv4": ((3.4445, -4.7750, 2.0315),) * 8 + ((2.0, -1.5, 0.5),) * 2,
}  # fmt: skip
_CYCLING = ("quintic", "aol")  # past their last step these start again; the others repeat it

# A rank works on this many elements at a time, or on one matrix if the largest has more.
ROUND_ELEMENTS = 2**25


@dataclass(frozen=True)
class Matrix:
    """One matrix as Muon sees it: logical tensors stacked by rows, as Megatron fuses them.

    Under --muon-tp-mode blockwise it is only one of `blocks` equal TP slices of each.
    """

    parts: tuple[ParamSpec, ...]
    block: int = 0
    blocks: int = 1

    @cached_property
    def shape(self) -> tuple[int, int]:
        shapes = [part.local_shape(self.blocks) for part in self.parts]
        return sum(rows for rows, _ in shapes), shapes[0][1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        """The multiplications of one Newton-Schulz step."""
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)

    def column_shards(self, tp: int) -> int:
        """How many TP shards lie side by side in it: 1 if they are whole rows."""
        part = self.parts[0]
        return part.tp_shards(tp) // self.blocks if part.tp_axis == 1 else 1


def muon_matrices(tensors: Iterable[ParamSpec], config: OptimizerConfig, tp: int) -> list[Matrix]:
    """The matrices that some tensors form, if `tp` ranks split them. Frozen ones are in none."""
    fused: dict[str, list[ParamSpec]] = defaultdict(list)
    for tensor in tensors:
        if tensor.trains and update_rule(tensor, config) == "muon":
            is_split = tensor.in_qkv and not config.muon_no_split_qkv
            fused[tensor.name if is_split else tensor.fused_name or tensor.name].append(tensor)
    matrices = []
    for parts in fused.values():
        # Copies of a KV head need one update, so a block has the query heads of all its copies.
        is_blockwise = config.muon_tp_mode == "blockwise"
        blocks = min(part.tp_shards(tp) for part in parts) if is_blockwise else 1
        matrices += [Matrix(tuple(parts), block, blocks) for block in range(blocks)]
    return matrices


def coefficients(config: OptimizerConfig) -> list[Coefficients]:
    """Those of each Newton-Schulz step in turn."""
    table, steps = COEFFICIENTS[config.muon_coefficient_type], range(config.muon_num_ns_steps)
    if config.muon_coefficient_type in _CYCLING:
        return [table[step % len(table)] for step in steps]
    return [table[min(step, len(table) - 1)] for step in steps]


def update_scale(shape: tuple[int, int], config: OptimizerConfig) -> float:
    rows, columns = shape
    square = {
        "spectral": max(rows, columns),
        "shape_scaling": max(1, rows / columns),
        "unit_rms_norm": rows / columns,
    }[config.muon_scale_mode]
    return math.sqrt(square) * config.muon_extra_scale_factor
