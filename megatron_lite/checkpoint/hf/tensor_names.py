"""Maps our logical tensors to the tensors of a transformers model, for import and export."""

import re
from dataclasses import dataclass

from megatron_lite.config import ModelConfig
from megatron_lite.spec.model import Shape, logical_shapes

LM_HEAD = "lm_head.weight"

_GPT2 = {
    "embedding.word": "wte",
    "embedding.position": "wpe",
    "attention_norm": "ln_1",
    "attention.q": "attn.c_attn",
    "attention.k": "attn.c_attn",
    "attention.v": "attn.c_attn",
    "attention.proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "final_norm": "ln_f",
}
_LLAMA = {
    "embedding.word": "embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.proj": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "final_norm": "norm",
}
_PHI3 = (
    _LLAMA
    | dict.fromkeys(("attention.q", "attention.k", "attention.v"), "self_attn.qkv_proj")
    | dict.fromkeys(("mlp.gate", "mlp.up"), "mlp.gate_up_proj")
)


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


def base_prefix(model_type: str) -> str:
    return "transformer." if model_type == "gpt2" else "model."


def hf_tensors(model_type: str, model: ModelConfig) -> dict[str, FusedTensor]:
    modules = {"gpt2": _GPT2, "phi3": _PHI3}.get(model_type, _LLAMA)
    layers = "h" if model_type == "gpt2" else "layers"
    fused: dict[str, FusedTensor] = {}
    for name, shape in logical_shapes(model).items():
        layer, module, kind = re.split(r"^(?:layers\.(\d+)\.)?(.*)\.", name)[1:]
        prefix = base_prefix(model_type) + (f"{layers}.{layer}." if layer else "")
        key = LM_HEAD if module == "output" else f"{prefix}{modules[module]}.{kind}"
        transposed = model_type == "gpt2" and bool(layer) and len(shape) == 2
        fused.setdefault(key, FusedTensor({}, transposed)).parts[name] = shape
    return fused
