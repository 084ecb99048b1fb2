"""Where Megatron keeps each logical tensor: one table, which import and export both read."""

import re
from dataclasses import dataclass

from megatron_lite.checkpoint.chunks import FusedTensor
from megatron_lite.config import ModelConfig
from megatron_lite.spec.model import model_spec
from megatron_lite.spec.tensors import ParamSpec, Shape

WORD_EMBEDDING = "embedding.word_embeddings.weight"
# Where a key lacks the number of its layer or expert, as those are stacked along leading axes.
STACKED_AXIS = re.compile(r"(?:(?<=^decoder\.layers\.)|(?<=\.experts\.experts\.))(?=\D)")
_STACKED_NUMBER = re.compile(r"(?:(?<=^decoder\.layers\.)|(?<=\.experts\.experts\.))(\d+)\.")

# The start of our name, and the starts of Megatron's keys. Two keys are Transformer Engine's
# and then the local layers', which differ where Transformer Engine fuses a norm into a linear.
_Prefixes = dict[str, tuple[str, ...]]
_FC1_NORM, _OWN_NORM = "mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."
_OUTSIDE_LAYERS: _Prefixes = {
    "embedding.word.": ("embedding.word_embeddings.",),
    "embedding.position.": ("embedding.position_embeddings.",),
    "final_norm.": ("decoder.final_layernorm.",),
    "output.": ("output_layer.",),
    **{f"mtp.{{}}.{x}.": (f"mtp.layers.{{}}.{x}.",) for x in ("enorm", "hnorm", "eh_proj")},
    "mtp.{}.final_norm.": ("mtp.layers.{}.final_layernorm.",),
}
_LAYERS = {"layers.{}.": "decoder.layers.{}.", "mtp.{}.layer.": "mtp.layers.{}.transformer_layer."}
_ANY_LAYER: _Prefixes = {
    "attention.": ("self_attention.core_attention.",),  # the sinks
    "attention.proj.": ("self_attention.linear_proj.",),
    "mlp.router.": ("mlp.router.",),
    "mlp.shared_gate.": ("mlp.shared_experts.gate_",),
    **{
        f"{ours}.{matrix}.": (f"{theirs}.linear_{fc}.",)
        for ours, theirs in (
            ("mlp", "mlp"),
            ("mlp.experts.{}", "mlp.experts.experts.{}"),
            ("mlp.shared_expert", "mlp.shared_experts"),
        )
        for matrix, fc in (("gate", "fc1"), ("up", "fc1"), ("down", "fc2"))
    },
}
_QKV = ("q", "gate", "k", "v")  # the order of the rows of each query group
_ATTENTION: _Prefixes = {
    "attention_norm.": ("self_attention.linear_qkv.layer_norm_",),
    **{f"attention.{x}.": ("self_attention.linear_qkv.",) for x in _QKV},
    **{f"attention.{x}_norm.": (f"self_attention.{x}_layernorm.",) for x in "qk"},
}
_LATENT_ATTENTION: _Prefixes = {
    "attention_norm.": ("input_layernorm.",),
    **{
        f"attention.{x}.": (f"self_attention.linear_{x}_proj.",)
        for x in ("q", "q_down", "q_up", "kv_down", "kv_up")
    },
    **{
        f"attention.{x}_norm.": (
            f"self_attention.linear_{x}_up_proj.layer_norm_",
            f"self_attention.{x}_layernorm.",
        )
        for x in ("q", "kv")
    },
}
_MLP_NORM = {  # by whether the layer has latent attention, and whether it has experts
    (False, False): (_FC1_NORM,),
    (False, True): (_OWN_NORM, _FC1_NORM),
    (True, False): (_FC1_NORM, _OWN_NORM),
    (True, True): (_OWN_NORM,),
}


@dataclass(frozen=True)
class MegatronTensor:
    """One layer's or one expert's tensor. Its keys have that layer's and that expert's number."""

    keys: tuple[str, ...]  # a checkpoint needs only one of them
    fused: FusedTensor


def megatron_tensors(model: ModelConfig) -> list[MegatronTensor]:
    parameters, is_latent = model_spec(model).parameters, model.multi_latent_attention
    tables = {
        is_sparse: _ANY_LAYER
        | (_LATENT_ATTENTION if is_latent else _ATTENTION)
        | {"mlp_norm.": _MLP_NORM[is_latent, is_sparse]}
        for is_sparse in (False, True)
    }
    parts: dict[tuple[str, ...], list[ParamSpec]] = {}
    for name, param in parameters.items():
        layer, module, kind = re.split(r"^(layers\.\d+\.|mtp\.\d+\.layer\.)?(.*\.)", name)[1:]
        table = tables[f"{layer}mlp.router.weight" in parameters] if layer else _OUTSIDE_LAYERS
        start = _LAYERS[_without_numbers(layer)] if layer else ""
        numbers = re.findall(r"\d+", name)
        keys = (f"{start}{prefix}{kind}" for prefix in table[_without_numbers(module)])
        parts.setdefault(tuple(key.format(*numbers) for key in keys), []).append(param)
    return [MegatronTensor(keys, _fused(keys[0], parts[keys], model)) for keys in parts]


def stacked(key: str, model: ModelConfig) -> tuple[str, Shape, Shape]:
    """The key of the stack that holds a tensor, its index there, and the stack's leading axes.

    Experts are always stacked, and layers unless some are dense and some sparse.
    """
    index, counts = [], []

    def take(number: re.Match[str]) -> str:
        is_layer = number.start() == len("decoder.layers.")
        if is_layer and model.moe_layer_freq:
            return number[0]
        index.append(int(number[1]))
        counts.append(model.num_layers if is_layer else model.num_experts)
        return ""

    return _STACKED_NUMBER.sub(take, key), tuple(index), tuple(counts)


def _fused(key: str, parts: list[ParamSpec], model: ModelConfig) -> FusedTensor:
    if not key.endswith((".linear_qkv.weight", ".linear_qkv.bias")):
        return FusedTensor(parts)
    ordered = sorted(parts, key=lambda part: _QKV.index(part.name.split(".")[-2]))
    return FusedTensor(ordered, model.num_query_groups)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "{}", name)
