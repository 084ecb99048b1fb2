"""Optimizer updates on bf16 gradients and moments. The arithmetic stays in fp32.

Moments are stored with stochastic rounding. Rounding to nearest would stall them: with a beta2 of
0.999 the second moment falls by at most 0.1% in a step, and bf16 drops any change under 0.2%.
The noise is a function of the step alone, so no layout changes it and a checkpoint needs no state.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.adam import Adam, FlatBuffers
from megatron_lite.spec.kernel_limits import UPDATE_CHUNK


def new_moment(name: str, main_params: Tensor, config: OptimizerConfig) -> Tensor:
    """Zeros for the moment `name` of these master weights, in the type that the flags ask for."""
    dtypes = {"exp_avg": config.exp_avg_dtype, "exp_avg_sq": config.exp_avg_sq_dtype}
    is_narrow = dtypes.get(name) == "bf16"
    return torch.zeros_like(main_params, dtype=torch.bfloat16 if is_narrow else None)


def dither(step: int) -> int:
    """The step's rounding noise, uniform over the 16 bits that bf16 drops.

    It advances by the golden ratio, which covers the range more evenly than random draws do, so
    more of the rounding errors cancel.
    """
    return step * 0x9E3779B97F4A7C15 % 2**64 >> 48


def round_to_bf16_(x: Tensor, noise: int) -> Tensor:
    """Round fp32 values to ones that bf16 holds. Over all values of `noise` it is unbiased."""
    x.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return x


def update_in_fp32(
    rule: type[Adam], config: OptimizerConfig, buffers: Sequence[FlatBuffers]
) -> Adam:
    """Build the update `rule` for `buffers`, on fp32 copies if it cannot read bf16 ones."""
    dtypes = {tensor.dtype for each in buffers for tensor in (each.grads, *each.moments)}
    if rule.reads_bf16 or torch.bfloat16 not in dtypes:
        return rule(config, buffers)
    return _ChunkedUpdate(rule, config, buffers)


class _ChunkedUpdate(Adam):
    """Upcasts to fp32 a chunk at a time, since copies of whole buffers would undo the saving."""

    def __init__(
        self, rule: type[Adam], config: OptimizerConfig, buffers: Sequence[FlatBuffers]
    ) -> None:
        super().__init__(config, buffers)
        self._rule = rule
        self._chunks = list(_chunks(self.tensors, UPDATE_CHUNK[self.tensors[0][0].device.type]))

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        for weights, *stored in self._chunks:
            lengths = [len(piece) for piece in weights]
            wide = [_widen(pieces, weights[0].dtype) for pieces in stored]
            columns = [
                pieces if copy is None else copy.split(lengths)
                for pieces, copy in zip(stored, wide, strict=True)
            ]
            buffers = [
                FlatBuffers(weight, grad, moments, None, [slice(None)])
                for weight, grad, *moments in zip(weights, *columns, strict=True)
            ]
            update = self._rule(self.config, buffers)
            update(step=step, lr=lr, weight_decay=weight_decay, grad_factor=grad_factor)
            for pieces, copy in zip(stored[1:], wide[1:], strict=True):  # the moments
                if copy is not None:
                    rounded = round_to_bf16_(copy.float(), dither(step))
                    torch._foreach_copy_(pieces, rounded.split(lengths))


def _widen(pieces: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    """A copy of the pieces end to end in `dtype`, or None if they have that type already."""
    if pieces[0].dtype == dtype:
        return None
    lengths = [len(piece) for piece in pieces]
    wide = pieces[0].new_empty(sum(lengths), dtype=dtype)
    torch._foreach_copy_(wide.split(lengths), pieces)
    return wide


def _chunks(columns: list[list[Tensor]], size: int) -> Iterator[list[list[Tensor]]]:
    """Regroup matching lists of tensors into such lists of at most `size` elements each."""
    rows: list[tuple[Tensor, ...]] = []
    room = size
    for tensors in zip(*columns, strict=True):
        for row in zip(*(tensor.split(size) for tensor in tensors), strict=True):
            if len(row[0]) > room:
                yield [list(column) for column in zip(*rows, strict=True)]
                rows, room = [], size
            rows.append(row)
            room -= len(row[0])
    yield [list(column) for column in zip(*rows, strict=True)]
