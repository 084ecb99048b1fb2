"""The model's logical tensors: their names and shapes, whatever the layout or the kernels.

Initial weights, checkpoints and imports all speak in these names. Matrices are [out, in], heads
are in their natural order, and the embeddings have no padding rows.
"""

import math

from megatron_lite.config import ModelConfig

Shape = tuple[int, ...]

WORD_EMBEDDING = "embedding.word.weight"
POSITION_EMBEDDING = "embedding.position.weight"
OUTPUT = "output.weight"


def logical_shapes(model: ModelConfig) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {WORD_EMBEDDING: (model.vocab_size, model.hidden_size)}
    if model.position_embedding_type == "learned_absolute":
        shapes[POSITION_EMBEDDING] = (model.max_position_embeddings, model.hidden_size)
    one_layer = layer_shapes(model)
    for layer in range(model.num_layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in one_layer.items()}
    shapes |= _norm(model, "final_norm", model.hidden_size)
    if not model.tied_embeddings:
        shapes[OUTPUT] = (model.vocab_size, model.hidden_size)
    return shapes


def layer_shapes(model: ModelConfig) -> dict[str, Shape]:
    hidden, ffn = model.hidden_size, model.ffn_hidden_size
    query = model.num_attention_heads * model.kv_channels
    key = model.num_query_groups * model.kv_channels
    shapes = _norm(model, "attention_norm", hidden)
    for name, rows in (("q", query), ("k", key), ("v", key)):
        shapes |= _linear(f"attention.{name}", rows, hidden, model.qkv_bias)
    if model.qk_layernorm:
        shapes |= _norm(model, "attention.q_norm", model.kv_channels)
        shapes |= _norm(model, "attention.k_norm", model.kv_channels)
    shapes |= _linear("attention.proj", hidden, query, model.projection_bias)
    shapes |= _norm(model, "mlp_norm", hidden)
    if model.activation == "swiglu":
        shapes |= _linear("mlp.gate", ffn, hidden, model.mlp_bias)
    shapes |= _linear("mlp.up", ffn, hidden, model.mlp_bias)
    return shapes | _linear("mlp.down", hidden, ffn, model.mlp_bias)


def count_parameters(model: ModelConfig) -> int:
    return sum(math.prod(shape) for shape in logical_shapes(model).values())


def _linear(name: str, rows: int, columns: int, bias: bool) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {f"{name}.weight": (rows, columns)}
    return shapes | ({f"{name}.bias": (rows,)} if bias else {})


def _norm(model: ModelConfig, name: str, size: int) -> dict[str, Shape]:
    kinds = ("weight", "bias") if model.normalization == "LayerNorm" else ("weight",)
    return {f"{name}.{kind}": (size,) for kind in kinds}
