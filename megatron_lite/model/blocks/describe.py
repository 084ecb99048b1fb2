"""Calls the user's --spec, and writes its blocks down in the `ModelConfig`.

The spec, the planner and checkpoints then know the blocks' tensors and FLOPs without their code.
"""

import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from megatron_lite.config import BlockConfig, BlockTensor, Config, ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.fused import seeded
from megatron_lite.model.blocks.public import ParallelLinear
from megatron_lite.spec.blocks import check_blocks
from megatron_lite.spec.freeze import check_freeze
from megatron_lite.spec.tensors import Shape
from megatron_lite.state import check_metric_name
from megatron_lite.user_code import Extension, blaming, describe_value, name_of

_SLOTS = ("attention", "mlp")
_COMPILED = "_orig_mod."  # where `torch.compile` keeps the module that it wraps


class BlockSizes(NamedTuple):
    """The `config` that a spec is given. It holds nothing that a layout or a resume may change."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    max_position_embeddings: int
    norm_epsilon: float
    hidden_dropout: float
    attention_dropout: float
    init_method_std: float


def with_blocks(config: Config) -> Config:
    """The config with the blocks of its --spec, if it has one, checked against its layout."""
    if (spec := config.extensions.spec) is None:
        return config
    blocks: list[BlockConfig] = []
    owners: dict[object, str] = {}
    for layer in range(config.model.num_layers):
        for slot, module in _without_memory(spec, config.model, layer).items():
            block = _describe(spec, layer, slot, module, config.model)
            for part in (module, *module.parameters(), *dict(parallel_layers(module)).values()):
                if (owner := owners.setdefault(part, block.place)) != block.place:
                    raise ConfigError(
                        f"{spec} shares a module or a parameter between {owner} and "
                        f"{block.place}; make new ones in each call."
                    )
            blocks.append(block)
    if not blocks:
        raise ConfigError(f"{spec} returned no block for any layer; they count from 0.")
    config = replace(config, model=replace(config.model, blocks=tuple(blocks)))
    check_blocks(config)
    check_freeze(config)
    return config


def build_blocks(
    spec: Extension, model: ModelConfig, layer: int, seed: int
) -> dict[str, nn.Module]:
    """A layer's blocks, by slot, with the initial values that their constructors draw."""
    sizes = BlockSizes(*(getattr(model, name) for name in BlockSizes._fields))
    with blaming(f"for layer {layer}, {spec}", ConfigError), _seeding_all(seed):
        blocks = spec.target(sizes, layer)
    if blocks is None:
        return {}
    if isinstance(blocks, Mapping) and set(blocks) <= set(_SLOTS):
        given = {slot: blocks[slot] for slot in _SLOTS if blocks.get(slot) is not None}
        if all(isinstance(module, nn.Module) for module in given.values()):
            return given
    shown = describe_value(blocks)
    if isinstance(blocks, Mapping):
        shown = f"{{{', '.join(f'{k!r}: {describe_value(v)}' for k, v in blocks.items())}}}"
    raise ConfigError(
        f"{spec} returned {shown} for layer {layer}; return a dict with an instance of nn.Module "
        'under "attention", "mlp" or both, or None for a built-in layer.'
    )


def parallel_layers(block: nn.Module) -> Iterator[tuple[str, ParallelLinear]]:
    """Each with the prefix of its parameters' names."""
    for name, module in block.named_modules():
        if isinstance(module, ParallelLinear):
            yield (f"{name}." * bool(name)).replace(_COMPILED, ""), module


def parameters_of(block: nn.Module) -> dict[str, nn.Parameter]:
    """By names that `torch.compile` does not change, so that checkpoints load without it too."""
    return {name.replace(_COMPILED, ""): each for name, each in block.named_parameters()}


def logical_shape(shape: Shape) -> Shape:
    """Logical tensors are vectors and matrices, so a convolution's kernel is flattened."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (math.prod(shape),)


@contextmanager
def _seeding_all(seed: int) -> Iterator[None]:
    """Constructors also draw from numpy and `random`, and every rank must get the same values."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(torch.device("cpu"), seed):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _without_memory(spec: Extension, model: ModelConfig, layer: int) -> dict[str, nn.Module]:
    try:
        with torch.device("meta"):
            return build_blocks(spec, model, layer, seed=0)
    except ConfigError:  # the constructor may need real values; a true mistake is raised again
        return build_blocks(spec, model, layer, seed=0)


def _describe(
    spec: Extension, layer: int, slot: Any, module: nn.Module, model: ModelConfig
) -> BlockConfig:
    block = BlockConfig(layer, slot, name_of(getattr(module, _COMPILED[:-1], module)))
    with blaming(f"{spec}: {block}", ConfigError):
        tensors = [*_parallel_tensors(module, model), *_plain_tensors(module)]
        _check_registered(module)
        per_token, per_pair = _flops(module, "flops_per_token"), _flops(module, "flops_per_pair")
        losses = _losses(module)
    return replace(
        block,
        tensors=tuple(tensors),
        flops_per_token=per_token,
        flops_per_pair=per_pair,
        loss_names=tuple(losses),
        loss_coefficients=tuple(losses.values()),
    )


def _parallel_tensors(block: nn.Module, model: ModelConfig) -> Iterator[BlockTensor]:
    for prefix, layer in parallel_layers(block):
        is_row, std = layer.tp_axis == 1, layer.init_std
        if std is None:
            std = model.init_method_std / (math.sqrt(2 * model.num_layers) if is_row else 1)
        shape = (layer.out_features, layer.in_features)
        yield BlockTensor(f"{prefix}weight", shape, layer.tp_axis, float(std))
        if layer.has_bias:
            yield BlockTensor(f"{prefix}bias", shape[:1], None if is_row else 0, 0.0)


def _plain_tensors(block: nn.Module) -> Iterator[BlockTensor]:
    for name, parameter in parameters_of(block).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise TypeError(f"{name} is lazy; give its layer all of its sizes")
        if not (parameter.is_floating_point() and parameter.numel()):
            raise TypeError(f"{name} is empty or not floating-point; make it a buffer")
        shape = logical_shape(tuple(parameter.shape))
        yield BlockTensor(name, shape, trains=parameter.requires_grad)


def _check_registered(block: nn.Module) -> None:
    """torch does not look into lists and dicts, so what they hold would never train."""
    known = {*block.modules(), *block.parameters()}
    for name, value in (pair for module in block.modules() for pair in vars(module).items()):
        items = list(value.values()) if isinstance(value, dict) else value
        for item in items if isinstance(items, list | tuple) else ():
            has_weights = isinstance(item, nn.Module) and _size(item, least_ndim=0)
            if (has_weights or isinstance(item, nn.Parameter)) and item not in known:
                raise TypeError(
                    f"{name} is a plain {type(value).__name__}, so its weights would not be "
                    "trained or saved; make it an nn.ModuleList, ModuleDict or ParameterList"
                )


def _losses(block: nn.Module) -> dict[str, float]:
    """Those that the block or any of its parts declares, with their coefficients."""
    losses: dict[str, float] = {}
    for module in block.modules():
        if not isinstance(own := getattr(module, "auxiliary_losses", {}), Mapping):
            raise TypeError("auxiliary_losses must be a dict of names and coefficients")
        for name, coefficient in own.items():
            check_metric_name(name)
            if losses.setdefault(name, float(coefficient)) != float(coefficient):
                raise ValueError(f"the loss {name!r} has two coefficients; give each its own name")
    return losses


def _flops(block: nn.Module, name: str) -> int | None:
    """What the block declares, or else its parts do. Any other matrices count as by default."""
    if (value := getattr(block, name, None)) is not None:
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise TypeError(f"{name} must be a number of 0 or more, and is {value!r}")
        return round(float(value))
    parts = {part: flops for part in block.children() if (flops := _flops(part, name)) is not None}
    if not parts:
        return None
    rest = _size(block, least_ndim=2) - sum(_size(part, least_ndim=2) for part in parts)
    return sum(parts.values()) + 2 * rest * (name == "flops_per_token")


def _size(module: nn.Module, least_ndim: int) -> int:
    plain = sum(each.numel() for each in module.parameters() if each.ndim >= least_ndim)
    return plain + sum(x.in_features * x.out_features for _, x in parallel_layers(module))
