"""How a rank's parameters map onto the model's logical tensors.

This is all that the optimizer knows about the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from megatron_lite.parallel.group import Group
from megatron_lite.spec.model import Shape


@dataclass(frozen=True, eq=False)
class ParamShardSpec:
    """A run of a parameter's rows that is one box of one logical tensor.

    A fused matrix has several parts. The padding rows of a vocabulary are in none, and so are
    never initialised, updated, counted or saved.
    """

    parameter: nn.Parameter
    rows: range
    name: str
    shape: Shape  # of the logical tensor
    offset: Shape  # of this box in it
    is_main_replica: bool = (
        True  # False for a copy, within one model replica, of another rank's box
    )
    grad_reduce_group: Group | None = (
        None  # ranks that each hold only a share of this box's gradient
    )


class ShardedModule(nn.Module):
    """A module that can say which parts it holds."""

    own_shard_specs: Sequence[ParamShardSpec] = ()

    def shard_specs(self) -> list[ParamShardSpec]:
        modules = (module for module in self.modules() if isinstance(module, ShardedModule))
        return [part for module in modules for part in module.own_shard_specs]
