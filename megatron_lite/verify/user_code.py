"""The user's extensions in a miniature, and what their blocks give out on each rank."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config import Config, Extensions
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.fused import default_generator
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.blocks.describe import BlockSizes, with_blocks
from megatron_lite.model.blocks.host import UserBlock
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.gpt import GPTModel
from megatron_lite.user_code import Extension
from megatron_lite.verify.small_model import original_layers

_ROUNDING = 1e-12  # a gradient below this is only rounding, whose sign depends on the layout


def with_extensions(small: Config, original: Config, named: Extensions) -> Config:
    """Add the extensions as their flags `named` them, which each rank then imports."""
    spec, optimizer = named.spec, named.optimizer
    if spec:
        layers = original_layers(original, small.model.num_layers)
        numbers = tuple(int(layer.name.rpartition(".")[2]) for layer in layers)
        spec = replace(spec, target=_SmallSpec(spec, numbers, original.model.num_layers))
    if optimizer:
        optimizer = replace(optimizer, target=_ComparableOptimizer(optimizer))
    try:
        return with_blocks(replace(small, extensions=Extensions(spec, named.loss, optimizer)))
    except ConfigError as error:
        raise ConfigError(
            f"verify shrinks the model to a hidden size of {small.model.hidden_size}, so a block "
            f"must take its sizes from `config`: {error}"
        ) from error


def describe_extensions(original: Config, small: Config) -> str:
    kept, every = ({block.name for block in each.model.blocks} for each in (small, original))
    given = original.extensions
    others = (each.name for each in (given.loss, given.optimizer) if each)
    missed = f"; NOT checked, for want of layers: {', '.join(sorted(every - kept))}"
    return f"with your {', '.join([*sorted(kept), *others])}{missed * bool(every - kept)}"


@dataclass(frozen=True)
class _SmallSpec:
    """Asks the spec about the original of each of the miniature's layers, and turns dropout off."""

    spec: Extension
    numbers: tuple[int, ...]
    num_layers: int

    def __call__(self, sizes: BlockSizes, layer: int) -> Any:
        sizes = sizes._replace(num_layers=self.num_layers)
        blocks = self.spec.loaded().target(sizes, self.numbers[layer])
        for block in (block for block in (blocks or {}).values() if block is not None):
            for module in block.modules():
                if isinstance(module, nn.modules.dropout._DropoutNd):
                    module.p = 0.0
                elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
                    module.dropout = 0.0
            _refuse_random_draws(block)
        return blocks


def _refuse_random_draws(block: nn.Module) -> None:
    """They differ between layouts, and the mismatch would name a tensor that is not at fault."""
    states: list[Tensor] = []

    @torch.compiler.disable
    def look(_: nn.Module, inputs: tuple[Tensor], *output: Tensor) -> None:
        states.append(default_generator(inputs[0].device).get_state())
        if output and not states.pop().equal(states.pop()):
            raise ValueError(
                "it draws random numbers, which verify cannot compare; use nn.Dropout, or draw "
                "only if config.hidden_dropout or config.attention_dropout is above 0"
            )

    block.register_forward_pre_hook(look)
    block.register_forward_hook(look)


@dataclass(frozen=True)
class _ComparableOptimizer:
    """Clears the gradients that are only rounding, which an adaptive step would blow up."""

    optimizer: Extension

    def __call__(self, groups: list[dict[str, Any]]) -> Any:
        def clear_rounding(optimizer: torch.optim.Optimizer, *_: object) -> None:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                # A copy: some optimizers overwrite the gradient, which is compared after the step.
                parameter.grad = parameter.grad.masked_fill(parameter.grad.abs() < _ROUNDING, 0)

        result = self.optimizer.loaded().target(groups)
        for each in result if isinstance(result, list | tuple) else [result]:
            each.register_step_pre_hook(clear_rounding)
        return result


@contextmanager
def block_outputs(model: GPTModel) -> Iterator[dict[str, float]]:
    """For each user's block, the sum of its squared outputs in the forward passes within.

    A fault in a forward pass changes every gradient, so only this shows where it begins. All ranks
    enter together, and the result is filled in at the end.
    """
    blocks, parallel = model.config.model.blocks, model.parallel
    sums = torch.zeros(len(blocks), dtype=torch.float64, device=parallel.device)
    copies = 1 if model.tp_region.sequence_parallel else parallel.tp.size

    def add(module: Any, inputs: tuple[Tensor, ForwardContext], out: LinearOutput) -> None:
        real_tH = out.values[: len(inputs[1].own_ids)]
        sums[blocks.index(module.spec.config)] += real_tH.square().sum() / copies

    result: dict[str, float] = {}
    with ExitStack() as stack:
        for module in (module for module in model.modules() if isinstance(module, UserBlock)):
            stack.callback(module.register_forward_hook(add).remove)
        yield result
    totals = parallel.world.all_reduce_(sums).tolist()
    result |= {f"the output of {block}": total for block, total in zip(blocks, totals, strict=True)}
