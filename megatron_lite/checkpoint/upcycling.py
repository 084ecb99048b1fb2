"""Upcycling: a sparse model's first weights, read from a dense model's a slice at a time.

Each MLP is cut into u slices, and expert e copies slice e mod u. Runs of u experts share a row of
the router, so a token takes whole sets of slices. See https://arxiv.org/abs/2410.07524.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from megatron_lite.checkpoint.chunks import Slices, StoredChunk, StoredChunks, narrow
from megatron_lite.checkpoint.initial_values import initial_chunks
from megatron_lite.config import ModelConfig
from megatron_lite.spec.model import MlpSpec, model_spec
from megatron_lite.spec.tensors import ParamSpec


def upcycle(dense: StoredChunks, model: ModelConfig, seed: int) -> StoredChunks:
    """Routers, shared experts and the expert bias have no dense original, and start anew."""
    spec, dense_spec = model_spec(model), model_spec(model.without_experts())
    slices, scale = model.ffn_hidden_size // model.moe_ffn_hidden_size, _weight_scale(model)
    chunks: dict[str, Sequence[StoredChunk]] = {}
    for name, param in spec.parameters.items():
        is_old = name in dense_spec.parameters
        chunks[name] = dense[name] if is_old else initial_chunks(param, spec, seed)
    for number, moe in spec.moe_layers.items():
        mlp = dense_spec.all_layers[number].mlp
        assert isinstance(mlp, MlpSpec)
        for param in filter(None, (moe.router.weight, moe.router.bias)):
            chunks[param.name] = initial_chunks(param, spec, seed, repeats=slices)
        for index, expert in enumerate(moe.experts):
            for param, whole in zip(_parameters(expert), _parameters(mlp), strict=True):
                chunks[param.name] = _slice(param, dense[whole.name], index % slices, scale)
    return chunks


def _weight_scale(model: ModelConfig) -> float:
    """Megatron's factor for each matrix, which makes up for the router's weights on the outputs."""
    slices = model.ffn_hidden_size // model.moe_ffn_hidden_size
    share = model.moe_router_topk / model.num_experts if model.moe_router_pre_softmax else 1
    degree = 3 if model.gated_linear_unit or model.activation == "squared_relu" else 2
    return float((slices / share) ** (1 / degree))


def _parameters(mlp: MlpSpec) -> Iterator[ParamSpec]:
    return (p for linear in (*mlp.fc1, mlp.down) for p in (linear.weight, linear.bias) if p)


def _slice(
    param: ParamSpec, whole: Sequence[StoredChunk], index: int, scale: float
) -> Sequence[StoredChunk]:
    """The MLP is cut where TP would cut it. Its output's bias is copied as it is."""
    if (axis := param.tp_axis) is None:
        return whole

    def read(chunk: StoredChunk, slices: Slices) -> Tensor:
        return scale * chunk.read(slices).double()

    parts = narrow(whole, axis, index * param.shape[axis], param.shape[axis])
    return [replace(part, read=partial(read, part)) for part in parts]
