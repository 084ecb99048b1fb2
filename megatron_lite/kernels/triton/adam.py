"""AdamW in one pass that also writes the 16-bit weights and clears the gradients."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.adam import Adam, FlatBuffers
from megatron_lite.kernels.narrow_state import dither
from megatron_lite.kernels.triton import launcher
from megatron_lite.kernels.triton.launcher import Read, Updated, Written

BLOCK = 2048


class TritonAdam(Adam):
    """One launch for each set of buffers, however many tensors lie in them."""

    is_single_pass = reads_bf16 = True

    def __init__(self, config: OptimizerConfig, buffers: Sequence[FlatBuffers]) -> None:
        assert all(each.main_params.dtype == torch.float32 for each in buffers)
        super().__init__(config, buffers)
        self._buffers = [
            (each, torch.from_numpy(_cut_into_blocks(each.spans)).to(each.main_params.device))
            for each in buffers
        ]

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        beta1, beta2 = self.config.adam_beta1, self.config.adam_beta2
        for each, blocks in self._buffers:
            launcher.launch(
                _adamw,
                (len(blocks),),
                num_warps=8,
                blocks=blocks,
                main_params=each.main_params,
                grads=each.grads,
                exp_avg=each.moments[0],
                exp_avg_sq=each.moments[1],
                model_params=each.model_params,
                # Worked out here in fp64: in fp32, 1 - 0.999 would be right to four digits only.
                scalars=(
                    float(grad_factor),
                    float(beta1),
                    1.0 - beta1,
                    float(beta2),
                    1.0 - beta2,
                    float(lr * weight_decay),
                    lr / (1 - beta1**step),
                    (1 - beta2**step) ** -0.5,
                    float(self.config.adam_eps),
                ),
                dither=dither(step),
                BLOCK=BLOCK,
            )


def _cut_into_blocks(spans: Sequence[slice]) -> np.ndarray:
    """The start and stop of each program's elements: the spans, cut at multiples of `BLOCK`."""
    blocks = [np.empty((0, 2), np.int64)]
    for span in spans:
        starts = np.arange(span.start // BLOCK * BLOCK, span.stop, BLOCK, dtype=np.int64)
        blocks.append(np.stack([starts, starts + BLOCK], axis=1).clip(span.start, span.stop))
    return np.concatenate(blocks)


@triton.jit(do_not_specialize=["dither"])
def _adamw(
    blocks: Read,
    main_params: Updated,
    grads: Updated,
    exp_avg: Updated,
    exp_avg_sq: Updated,
    model_params: Written,
    scalars: tl.tuple,
    dither: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.load(blocks + 2 * tl.program_id(0))
    stop = tl.load(blocks + 2 * tl.program_id(0) + 1)
    index = start // BLOCK * BLOCK + tl.arange(0, BLOCK)
    if stop - start == BLOCK:  # nearly always; a mask with arbitrary ends would unvectorize it
        _update(main_params, grads, exp_avg, exp_avg_sq, model_params, scalars, dither, index, None)
    else:
        own = (index >= start) & (index < stop)
        _update(main_params, grads, exp_avg, exp_avg_sq, model_params, scalars, dither, index, own)


@triton.jit
def _update(
    main_params: Updated,
    grads: Updated,
    exp_avg: Updated,
    exp_avg_sq: Updated,
    model_params: Written,
    scalars: tl.tuple,
    dither: tl.int32,
    index: tl.tensor,
    mask: tl.tensor,
) -> None:
    grad_factor, beta1, rate1, beta2, rate2, decay, step_size, correction, epsilon = scalars
    grad = tl.load(grads + index, mask).to(tl.float32) * grad_factor
    weight = tl.load(main_params + index, mask)
    mean = tl.load(exp_avg + index, mask).to(tl.float32)
    square = tl.load(exp_avg_sq + index, mask).to(tl.float32)

    mean = beta1 * mean + rate1 * grad
    square = beta2 * square + rate2 * grad * grad
    weight -= decay * weight + step_size * mean / (tl.sqrt(square) * correction + epsilon)

    tl.store(main_params + index, weight, mask)
    _store_moment(exp_avg, index, mean, dither, mask)
    _store_moment(exp_avg_sq, index, square, dither, mask)
    if model_params is not None:
        tl.store(model_params + index, weight, mask)
    # This store depends on no load. Without the barrier, a thread could clear a gradient that
    # another has yet to read, should the compiler share out the two differently.
    tl.debug_barrier()
    tl.store(grads + index, 0.0, mask)


@triton.jit
def _store_moment(
    moment: Written, index: tl.tensor, value: tl.tensor, dither: tl.int32, mask: tl.tensor
) -> None:
    """A bf16 moment is rounded as `narrow_state.round_to_bf16_` rounds it."""
    if moment.dtype.element_ty == tl.bfloat16:
        bits = (value.to(tl.int32, bitcast=True) + dither) >> 16
        value = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    tl.store(moment + index, value, mask)
