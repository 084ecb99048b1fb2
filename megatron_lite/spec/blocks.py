"""The spec of a user's own attention or MLP block, and what cannot go with one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.config import BlockConfig, BlockTensor, Config
from megatron_lite.errors import ConfigError
from megatron_lite.spec.tensors import ParamSpec, TensorBuilder
from megatron_lite.user_code import is_same_name


@dataclass(frozen=True)
class BlockSpec:
    name: str
    config: BlockConfig
    needs_dgrad: bool
    tensors: tuple[ParamSpec, ...]  # in the order of `config.tensors`

    @property
    def trains(self) -> bool:
        return any(tensor.trains for tensor in self.tensors)


def block_spec(builder: TensorBuilder, block: BlockConfig) -> BlockSpec:
    # In a block with parallel layers, every TP rank has a partial gradient of what is not split.
    copies, dgrad = "tp" if block.is_parallel else "sp", builder.upstream_trains

    def param(tensor: BlockTensor) -> ParamSpec:
        return builder.param(
            f"{block.place}.{tensor.name}",
            tensor.shape,
            "matrix" if len(tensor.shape) > 1 else "bias",
            trains=tensor.trains,
            tp_axis=tensor.tp_axis,
            replica_group=copies if tensor.tp_axis is None else None,
            init_std=tensor.init_std or None,
            in_user_block=True,
        )

    return BlockSpec(block.place, block, dgrad, tuple(map(param, block.tensors)))


def check_blocks(config: Config) -> None:
    model, tp, spec = config.model, config.layout.tp, config.extensions.spec
    for block in model.blocks:
        sizes = {t.name: t.shape[t.tp_axis] for t in block.tensors if t.tp_axis is not None}
        if uneven := next((name for name, size in sizes.items() if size % tp), None):
            raise ConfigError(
                f"--tensor-model-parallel-size {tp} does not divide the {sizes[uneven]} features "
                f"of {uneven} in {block}; choose a divisor of {math.gcd(*sizes.values())}."
            )
    own_mlps = {block.layer for block in model.blocks if block.slot == "mlp"}
    pattern = model.moe_layer_freq or [1] * model.num_layers
    if model.num_experts and own_mlps >= {n for n, sparse in enumerate(pattern) if sparse}:
        raise ConfigError(f"{spec} replaces every layer's experts; leave out --num-experts.")
    if config.checkpoint.moe_use_upcycling:
        raise ConfigError(
            f"{spec} cannot go with --moe-use-upcycling; upcycle first, and give that run's "
            "checkpoint to --pretrained-checkpoint."
        )


def check_same_blocks(
    saved: Sequence[BlockConfig], blocks: Sequence[BlockConfig], source: str, spec: str | None
) -> None:
    """Each block of a checkpoint needs its code again. `spec` is the name that it records."""
    by_place = {block.place: block for block in blocks}
    for block in saved:
        ours = by_place.get(block.place)
        if not (ours and is_same_name(ours.name, block.name)):
            there = f"has {ours.name}" if ours else "has the built-in one"
            raise ConfigError(
                f"{source} holds {block}, where this run {there}. A checkpoint never imports code, "
                f"so name it again: it was trained with --spec {spec}."
            )
        theirs, own = ({t.name: list(t.shape) for t in each.tensors} for each in (block, ours))
        if name := next((n for n in theirs | own if theirs.get(n) != own.get(n)), None):
            raise ConfigError(
                f"{block} has changed since {source} was saved: its {name} is "
                f"{theirs.get(name, 'missing')} there and {own.get(name, 'missing')} here. Give "
                "the code that it was trained with."
            )
