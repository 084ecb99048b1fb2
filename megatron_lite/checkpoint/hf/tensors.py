"""Which of our logical tensors each tensor of a transformers model holds. Read both ways."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from megatron_lite.checkpoint.chunks import FusedTensor
from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_families import ModelFamily
from megatron_lite.spec.model import OUTPUT, model_spec
from megatron_lite.spec.tensors import ParamSpec, Shape

LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class HfTensor:
    """A stack of experts has a slice for each, by its index. Any other has one, with no index."""

    slices: dict[tuple[int, ...], FusedTensor] = field(default_factory=dict)

    @property
    def shape(self) -> Shape:
        index, fused = next(iter(self.slices.items()))
        return (len(self.slices), *fused.shape) if index else fused.shape


def hf_tensors(family: ModelFamily, model: ModelConfig) -> dict[str, HfTensor]:
    """By key, in the order of the forward pass."""
    spec = model_spec(model)
    linears = {linear.weight.name for layer in spec.layers for linear in layer.linears}
    tensors: defaultdict[str, HfTensor] = defaultdict(HfTensor)
    for name, param in spec.parameters.items():
        key, index = _locate(family, param)
        empty = FusedTensor([], transposed=family.transposed and name in linears)
        tensors[key].slices.setdefault(index, empty).parts.append(param)
    return dict(tensors)


def _locate(family: ModelFamily, param: ParamSpec) -> tuple[str, tuple[int, ...]]:
    """The key of the tensor that holds `param`, and its expert's index if those are stacked."""
    if param.name == OUTPUT:
        return LM_HEAD, ()
    layer, name = re.split(r"^(?:layers\.(\d+)\.)?", param.name)[1:]
    expert = re.findall(r"\.(\d+)\.", name)
    name = re.sub(r"\.\d+\.", ".{e}.", name)
    module, _, kind = name.rpartition(".")
    theirs = family.tensors.get(name) or f"{family.modules[module]}.{kind}"
    prefix = family.prefix + (f"{family.layers}.{layer}." if layer else "")
    if "{e}" in theirs:
        return prefix + theirs.format(e=expert[0]), ()
    return prefix + theirs, tuple(map(int, expert))
