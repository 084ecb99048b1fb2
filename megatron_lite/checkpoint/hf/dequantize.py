"""Presents block-FP8 and MXFP4 tensors as plain ones, which are dequantized as slices are read."""

from functools import partial

import torch
from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices
from megatron_lite.checkpoint.hf.files import StoredTensor
from megatron_lite.errors import CheckpointError
from megatron_lite.formats.huggingface import Quantization

MXFP4_BLOCK = 32  # the values that share a scale, two to a byte
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a 4-bit float's three low bits
_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_FP8_SCALE_TYPES = ("F32", "BF16", "F16", "F8_E8M0", "U8")


def dequantized(
    stored: dict[str, StoredTensor], quantization: Quantization
) -> dict[str, StoredTensor]:
    """Replace each pair of quantized values and scales by the fp32 tensor that they stand for."""
    plain = dict(stored)
    for key, values in stored.items():
        if quantization.method == "fp8" and values.dtype in _FP8_TYPES:
            sides = zip(values.shape[-2:], quantization.block, strict=False)
            grid = (*values.shape[:-2], *(-(-size // side) for size, side in sides))
            scales = _scales(plain, key, f"{key}_scale_inv", grid, _FP8_SCALE_TYPES)
            read = partial(_read_fp8, values, scales, quantization.block)
            plain[key] = StoredTensor(values.path, values.shape, "F32", read)
        if quantization.method == "mxfp4" and key.endswith("_blocks"):
            if values.dtype != "U8" or values.shape[3:] != (MXFP4_BLOCK // 2,):
                raise CheckpointError(f"{values.path}: {key} is not a stack of MXFP4 blocks")
            name, (experts, rows, blocks, _) = key.removesuffix("_blocks"), values.shape
            scales = _scales(plain, key, f"{name}_scales", (experts, rows, blocks), ("U8",))
            read = partial(_read_mxfp4, plain.pop(key), scales)
            plain[name] = StoredTensor(
                values.path, (experts, blocks * MXFP4_BLOCK, rows), "F32", read
            )
    return plain


def _scales(
    stored: dict[str, StoredTensor],
    key: str,
    scales_key: str,
    shape: tuple[int, ...],
    dtypes: tuple[str, ...],
) -> StoredTensor:
    """Take a tensor's scales out of `stored`."""
    if (scales := stored.pop(scales_key, None)) is None:
        raise CheckpointError(
            f"{stored[key].path}: {key} is quantized, but there is no {scales_key}"
        )
    if scales.shape != shape or len(shape) < 2 or scales.dtype not in dtypes:
        raise CheckpointError(
            f"{scales.path}: {scales_key} is {scales.dtype} {list(scales.shape)}, and "
            f"config.json's quantization_config calls for {dtypes[0]} {list(shape)}"
        )
    return scales


def _read_fp8(
    values: StoredTensor, scales: StoredTensor, block: tuple[int, int], slices: Slices
) -> Tensor:
    """Each block has one scale. The last blocks of a matrix may be cut short."""
    *stack, rows, columns = slices
    factors = _factors(scales.read((*stack, _blocks(rows, block[0]), _blocks(columns, block[1]))))
    for axis, wanted, side in ((-2, rows, block[0]), (-1, columns, block[1])):
        block_of_each = torch.arange(wanted.start, wanted.stop) // side - wanted.start // side
        factors = factors.index_select(axis, block_of_each)
    return factors.mul_(values.read(slices).float())


def _read_mxfp4(values: StoredTensor, scales: StoredTensor, slices: Slices) -> Tensor:
    """The plain tensor is [experts, in, out], but its blocks are stored as [experts, out, in]."""
    experts, inputs, outputs = slices
    blocks = (experts, outputs, _blocks(inputs, MXFP4_BLOCK))
    packed = values.read((*blocks, slice(0, MXFP4_BLOCK // 2)))
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
    floats = torch.tensor([*_E2M1, *(-value for value in _E2M1)])[codes.int()]
    floats = floats.mul_(_factors(scales.read(blocks))[..., None]).flatten(-2)
    return floats.narrow(-1, inputs.start % MXFP4_BLOCK, inputs.stop - inputs.start).mT


def _blocks(wanted: slice, side: int) -> slice:
    return slice(wanted.start // side, -(-wanted.stop // side))


def _factors(scales: Tensor) -> Tensor:
    """A scale of one byte is E8M0: an exponent with a bias of 127."""
    return scales.view(torch.float8_e8m0fnu).float() if scales.itemsize == 1 else scales.float()
