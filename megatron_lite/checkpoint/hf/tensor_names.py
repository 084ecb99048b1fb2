"""Maps our logical tensors to the tensors of a transformers model, for import and export."""

import re
from dataclasses import dataclass

from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_families import MODEL_FAMILIES
from megatron_lite.spec.model import Shape, logical_shapes

LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class FusedTensor:
    """One transformers tensor: one or more logical tensors, concatenated along their rows."""

    parts: dict[str, Shape]
    transposed: bool  # GPT-2 keeps the matrices of its layers as [in, out]

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        joined = (sum(shape[0] for shape in shapes), *shapes[0][1:])
        return joined[::-1] if self.transposed else joined


def hf_tensors(model_type: str, model: ModelConfig) -> dict[str, FusedTensor]:
    family = MODEL_FAMILIES[model_type]
    fused: dict[str, FusedTensor] = {}
    for name, shape in logical_shapes(model).items():
        layer, module, kind = re.split(r"^(?:layers\.(\d+)\.)?(.*)\.", name)[1:]
        prefix = family.prefix + (f"{family.layers}.{layer}." if layer else "")
        key = LM_HEAD if module == "output" else f"{prefix}{family.modules[module]}.{kind}"
        transposed = family.transposed and bool(layer) and len(shape) == 2
        fused.setdefault(key, FusedTensor({}, transposed)).parts[name] = shape
    return fused
