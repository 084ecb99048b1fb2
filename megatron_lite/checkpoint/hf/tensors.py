"""Which of our logical tensors each tensor of a transformers model holds. Read both ways."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from megatron_lite.checkpoint.chunks import FusedTensor
from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_families import ModelFamily
from megatron_lite.spec.model import OUTPUT, model_spec
from megatron_lite.spec.tensors import ParamSpec, Shape


@dataclass(frozen=True)
class HfTensor:
    """One tensor of a transformers model. A stack of experts has a slice for each, by index."""

    slices: dict[tuple[int, ...], FusedTensor] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        index, fused = next(iter(self.slices.items()))
        return (len(self.slices), *fused.shape) if index else fused.shape

    @property
    def is_buffer(self) -> bool:
        return next(iter(self.slices.values())).parts[0].role == "buffer"


def hf_tensors(family: ModelFamily, model: ModelConfig) -> dict[str, HfTensor]:
    """The model's tensors by transformers' key, in the order of the forward pass."""
    tensors: defaultdict[str, HfTensor] = defaultdict(HfTensor)
    for param in model_spec(model).parameters.values():
        key, target, index = _locate(family, param, model.num_layers)
        turn = {"row": 1, "head": model.kv_channels}.get(family.interleaved.get(target, ""))
        transposed = target in family.transposed and len(param.shape) == 2
        empty = FusedTensor([], param.shape[0] // turn if turn else 1, transposed)
        tensors[key].slices.setdefault(index, empty).parts.append(param)
    return dict(tensors)


def mtp_copies(family: ModelFamily, model: ModelConfig) -> dict[str, str]:
    """Each MTP module's copy of the embedding and the head, mapped to the original's key."""
    embedding = f"{family.prefix}{family.modules['embedding.word']}.weight"
    head = embedding if model.tied_embeddings else family.lm_head
    return {
        layer_prefix(family, model.num_layers + depth) + name: original
        for depth in range(mtp_modules(model))
        for name, original in (
            ("embed_tokens.weight", embedding),
            ("shared_head.head.weight", head),
        )
    }


def mtp_modules(model: ModelConfig) -> int:
    return min(model.mtp_num_layers, 1) if model.mtp_use_repeated_layer else model.mtp_num_layers


def layer_prefix(family: ModelFamily, number: int) -> str:
    return f"{family.prefix}{family.layers}.{number}."


def _locate(
    family: ModelFamily, param: ParamSpec, num_layers: int
) -> tuple[str, str, tuple[int, ...]]:
    """The key that holds `param`, its target in the table, and its index in a stack of experts."""
    if param.name == OUTPUT:
        return family.lm_head, "", ()
    name, prefix = param.name, family.prefix
    if match := re.fullmatch(r"(layers|mtp)\.(\d+)\.(layer\.)?(.+)", name):
        stack, number, in_layer, name = match.groups()
        # MTP's modules are numbered on from the last layer.
        prefix = layer_prefix(family, int(number) + (num_layers if stack == "mtp" else 0))
        name = f"mtp.{name}" if stack == "mtp" and not in_layer else name
    expert = re.findall(r"\.(\d+)\.", name)
    name = re.sub(r"\.\d+\.", ".{e}.", name)
    module, _, kind = name.rpartition(".")
    target = family.tensors.get(name) or family.modules[module]
    theirs = target if name in family.tensors else f"{target}.{kind}"
    if "{e}" in theirs:
        return prefix + theirs.format(e=expert[0]), target, ()
    return prefix + theirs, target, tuple(map(int, expert))
