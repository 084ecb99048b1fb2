"""The kernels that an eager operator launches on CUDA, and the bytes that each moves.

The rule is one kernel that reads each input once and writes each output once. The exceptions are
listed here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "set_", "_local_scalar_dense", "record_stream")
# These take only the shape and dtype of their first argument, or overwrite it without reading it.
FIRST_ARGUMENT_UNREAD = (
    *("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"),
    *("_foreach_copy_", "_foreach_zero_", "zeros_like", "ones_like", "full_like"),
    *("new_zeros", "new_ones", "new_full"),
)
# These touch only the indexed elements of their first argument.
GATHERS = ("index_select", "gather", "embedding", "index")
SCATTERS = ("scatter_", "scatter_add_", "index_put_", "index_add_", "index_copy_")
NORM_BACKWARDS = ("native_layer_norm_backward", "rms_norm_backward")


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def nbytes(*values: Any) -> int:
    """The bytes of the device tensors among `values`. A broadcast dimension counts once."""
    return sum(
        tensor.itemsize
        * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors_in(values)
        if not tensor.is_cpu
    )


def launches(
    operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Iterator[tuple[str, int]]:
    """The name and the bytes of each kernel of one call."""
    name, schema = operator.overloadpacket.__name__, operator._schema
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name.startswith(NO_KERNEL):
        return
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
    given |= kwargs
    changed = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    written = [given.get(argument.name) for argument in changed] or result
    unread = {argument.name for argument in changed if argument.is_out}
    if name in FIRST_ARGUMENT_UNREAD or given.get("beta") == 0:
        unread.add(schema.arguments[0].name)
    read = [value for key, value in given.items() if key not in unread]
    total = nbytes(read, written)

    if name in GATHERS:
        total = nbytes(read[1:]) + 2 * nbytes(result)
    elif name in SCATTERS:
        adds = "add" in name or given.get("accumulate", False)
        touched = tensors_in(read)[-1].numel() * args[0].itemsize
        total = nbytes(read[1:]) + (1 + adds) * touched
    elif name == "_fused_adamw_" and given.get("grad_scale") is None:
        total -= nbytes(given["grads"])  # it writes them back only where it has unscaled them
    elif name in NORM_BACKWARDS:
        # A second kernel reads the input and the gradient again, for the gain and the bias.
        yield f"{name} (gain)", nbytes(args[:2], result[1:])
        total -= nbytes(result[1:])
    if total:
        yield name, total
