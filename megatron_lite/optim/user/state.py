"""A torch optimizer's state for one parameter, as JSON and logical tensors. Nothing is pickled.

Each value becomes a node whose `kind` says how to rebuild it. A tensor with the parameter's shape
is `sharded` as the parameter is, and so loads under any layout.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.parallel.sharded_tensor import ShardedTensor

Node = dict[str, Any]


def encode(value: Any, weights: ShardedTensor) -> Node:
    """Describe a value of the state of `weights`. Raises TypeError if it cannot be saved."""
    if value is None or isinstance(value, bool | int | float | str):
        return {"kind": "value", "value": value}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"kind": kind, "items": [encode(item, weights) for item in value]}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"kind": "dict", "items": {k: encode(item, weights) for k, item in value.items()}}
    if not isinstance(value, Tensor) or value.is_complex():
        raise TypeError(
            f"its state for {weights.name} holds a {type(value).__name__}, and a checkpoint takes "
            "only real tensors, numbers and strings, in lists and dicts"
        )
    node = {"dtype": str(value.dtype).removeprefix("torch.")}
    if _is_scalar(value, weights):
        on_host = value.device != weights.tensor.device or value.is_cpu
        return {"kind": "scalar", **node, "value": value.tolist(), "on_host": on_host}
    if value.shape == weights.tensor.shape:
        return {"kind": "sharded", **node}
    if weights.tensor.shape != weights.shape:
        raise TypeError(
            f"its state for {weights.name} has a tensor of another shape, and so cannot be "
            "sharded; leave out tensor parallelism and the distributed optimizer"
        )
    return {"kind": "whole", **node, "shape": list(value.shape)}


def decode(node: Node, weights: ShardedTensor) -> Any:
    """The value that a node describes. Its tensors, but for scalars, are still to be filled."""
    match kind := node["kind"]:
        case "value":
            return node["value"]
        case "list" | "tuple":
            items = [decode(item, weights) for item in node["items"]]
            return items if kind == "list" else tuple(items)
        case "dict":
            return {key: decode(item, weights) for key, item in node["items"].items()}
    dtype, like = getattr(torch, node["dtype"]), weights.tensor
    if kind == "scalar":
        device = "cpu" if node["on_host"] else like.device
        return torch.tensor(node["value"], dtype=dtype, device=device)
    return like.new_empty(node.get("shape", like.shape), dtype=dtype)


def tensors_in(value: Any, weights: ShardedTensor, path: str) -> Iterator[ShardedTensor]:
    """A state's tensors, but for scalars, named as in `state.square_avg.layers.0.mlp.up.weight`."""
    if isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, weights, f"{path}.{key}")
    elif isinstance(value, Tensor) and value.numel() and not _is_scalar(value, weights):
        name = f"{path}.{weights.name}"
        if value.shape == weights.tensor.shape:
            yield replace(weights, name=name, tensor=value)
        else:
            yield ShardedTensor(name, (math.prod(value.shape),), (0,), value.reshape(-1))


def storable(shard: ShardedTensor) -> ShardedTensor:
    """In a type that the checkpoint's files have, and that holds its values exactly."""
    values = shard.tensor.detach()
    if not values.is_floating_point() or values.itemsize < 2:
        values = values.to(torch.float32 if values.itemsize <= 2 else torch.float64)
    return replace(shard, tensor=values.contiguous())


def _is_scalar(value: Tensor, weights: ShardedTensor) -> bool:
    """A step count is as often `torch.zeros(1)` as a tensor of no dimensions."""
    return value.numel() == 1 and value.shape != weights.tensor.shape
