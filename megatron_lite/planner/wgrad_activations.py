"""What a deferred weight gradient keeps: its layer's input, and the gradient of its output."""

from megatron_lite.planner.activations import Activations
from megatron_lite.spec.model import LayerSpec, MoeSpec
from megatron_lite.spec.wgrads import Product, deferred_dense_products, deferred_expert_products


def deferred_bytes(activations: Activations, layer: LayerSpec) -> int:
    """For one microbatch in a deferring layer, from its backward pass until its `WgradTask`."""
    layout, tokens = activations.layout, activations.tokens
    own_tokens = tokens // (layout.tp if layout.sequence_parallel else 1)
    elements = 0
    for product in deferred_dense_products(layer, layout):
        inputs, outputs = _widths(product, layout.tp)
        is_split = product[0].weight.tp_axis is not None
        elements += own_tokens * inputs + (tokens if is_split else own_tokens) * outputs
    if isinstance(layer.mlp, MoeSpec):
        by_kind = (deferred_expert_products(expert, layout) for expert in layer.mlp.expert_kinds)
        for alike in zip(*by_kind, strict=True):  # one tensor holds the rows of all experts
            elements += activations.moe.rows * max(sum(_widths(p, layout.expert_tp)) for p in alike)
    return elements * activations.size


def _widths(product: Product, tp: int) -> tuple[int, int]:
    """The input's and the output's width on one rank. A frozen product keeps neither."""
    if not any(linear.weight.trains for linear in product):
        return 0, 0
    shapes = [linear.weight.local_shape(tp) for linear in product]
    return shapes[0][1], sum(rows for rows, _ in shapes)
