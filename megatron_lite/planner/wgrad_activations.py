"""What a deferred weight gradient keeps: its layer's input, and the gradient of its output."""

from collections import Counter
from collections.abc import Sequence

from megatron_lite.planner.activations import Activations
from megatron_lite.spec.model import LayerSpec, MoeSpec
from megatron_lite.spec.wgrads import Product, deferred_dense_products, deferred_expert_products


def deferred_bytes(activations: Activations, layers: Sequence[LayerSpec]) -> int:
    """For one microbatch in a chunk's deferring layers, from backward until its `WgradTask`."""
    freezes = activations.config.training.freeze
    kinds = [layer if freezes else type(layer.mlp) for layer in layers]
    examples = dict(zip(kinds, layers, strict=True))
    return sum(n * _of_layer(activations, examples[kind]) for kind, n in Counter(kinds).items())


def _of_layer(activations: Activations, layer: LayerSpec) -> int:
    """FP8 keeps both in one byte an element, and the input gathered."""
    layout, tokens, fp8 = activations.layout, activations.tokens, activations.config.kernels.fp8
    own_tokens = tokens // (layout.tp if layout.sequence_parallel else 1)
    elements = 0
    for product in deferred_dense_products(layer, layout):
        inputs, outputs = _widths(product, layout.tp)
        rows = own_tokens if product[0].weight.tp_axis is None else tokens
        elements += (rows if fp8 else own_tokens) * inputs + rows * outputs
    if isinstance(layer.mlp, MoeSpec):
        by_kind = (deferred_expert_products(expert, layout) for expert in layer.mlp.expert_kinds)
        for alike in zip(*by_kind, strict=True):  # one tensor holds the rows of all experts
            elements += activations.moe.rows * max(sum(_widths(p, layout.expert_tp)) for p in alike)
    return elements * (1 if fp8 else activations.size)


def _widths(product: Product, tp: int) -> tuple[int, int]:
    """The input's and the output's width on one rank. A frozen product keeps neither."""
    if not any(linear.weight.trains for linear in product):
        return 0, 0
    shapes = [linear.weight.local_shape(tp) for linear in product]
    return shapes[0][1], sum(rows for rows, _ in shapes)
