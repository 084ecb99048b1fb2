"""Which weight gradients the zero-bubble schedule defers. The model and the planner both read this.

A deferred product keeps its input and its output's gradient. Those are about as large as the
activations that the backward pass has freed, as long as nothing is deferred that would keep what
recomputation or sequence parallelism has saved.
"""

from functools import lru_cache

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.spec.latent_attention import LatentAttentionSpec
from megatron_lite.spec.model import LayerSpec, MlpSpec, MoeSpec, spec_of
from megatron_lite.spec.stages import layers_of_stages, mtp_stage, recompute_blocks, recomputes_mtp
from megatron_lite.spec.tensors import LinearSpec

Product = tuple[LinearSpec, ...]
"""Matrices that multiply the same input."""


def deferring_layers(config: Config) -> list[list[LayerSpec]]:
    """For each pipeline stage, the layers that defer: those that are not recomputed.

    No stage waits for the first one's backward pass, so that one defers nothing.
    """
    layout, spec, stages = config.layout, spec_of(config), layers_of_stages(config)
    found: list[list[LayerSpec]] = [[] for _ in stages]
    if layout.pipeline_schedule == "1f1b":
        return found
    for stage, numbers in enumerate(stages[1:], start=1):
        for within, recomputed in recompute_blocks(len(numbers), layout):
            if not recomputed:
                found[stage] += (spec.layers[number] for number in numbers[within])
        if stage == mtp_stage(layout) and not recomputes_mtp(layout):
            found[stage] += (depth.layer for depth in spec.mtp)
    return found


def deferred_dense_products(layer: LayerSpec, layout: ParallelConfig) -> list[Product]:
    """The products of a deferring layer, outside its routed experts and users' blocks."""
    attention, mlp = layer.attention, layer.mlp
    columns, rows = list(attention.products), [attention.proj]
    if isinstance(attention, LatentAttentionSpec) and layout.recomputes("mla_up_proj"):
        columns = [attention.down]
    if layer.attention_block:
        columns, rows = [], []
    dense, module = (
        (mlp.shared_expert, "shared_experts") if isinstance(mlp, MoeSpec) else (mlp, "mlp")
    )
    in_recomputed_moe = isinstance(mlp, MoeSpec) and layout.recomputes("moe")
    if dense and not (layer.mlp_block or in_recomputed_moe or layout.recomputes(module)):
        columns.append(dense.fc1)
        rows += [] if layout.recomputes(f"{module}_act") else [dense.down]
    # Under sequence parallelism a row-parallel layer's gradient has been gathered over TP.
    return columns if layout.sequence_parallel else [*columns, *((row,) for row in rows)]


def deferred_expert_products(expert: MlpSpec, layout: ParallelConfig) -> list[Product]:
    if layout.recomputes("moe"):
        return []
    return [expert.fc1] if layout.recomputes("moe_act") else [expert.fc1, (expert.down,)]


def deferred_weights(config: Config) -> frozenset[str]:
    """By name. Frozen ones are included, so that all of a layer's experts are built alike."""
    layout, products = config.layout, []
    for layer in (layer for stage in deferring_layers(config) for layer in stage):
        products += deferred_dense_products(layer, layout)
        for expert in layer.mlp.experts if isinstance(layer.mlp, MoeSpec) else ():
            products += deferred_expert_products(expert, layout)
    return frozenset(linear.weight.name for product in products for linear in product)


def deferred_flops_of_stages(config: Config) -> list[float]:
    """For one token. A stage with none runs whole backward passes."""
    given = config.layout
    # Without the sizes, so that the layout search's candidates share the cache.
    layout = ParallelConfig(
        sequence_parallel=given.sequence_parallel,
        recompute_granularity=given.recompute_granularity,
        recompute_modules=given.recompute_modules,
        moe_layer_recompute=given.moe_layer_recompute,
    )
    return [sum(_flops(layer, layout) for layer in each) for each in deferring_layers(config)]


def zero_bubble_notes(config: Config) -> list[str]:
    """Say why the schedule is that of 1F1B after all, if it is."""
    if config.layout.pipeline_schedule == "1f1b" or any(deferred_flops_of_stages(config)):
        return []
    if config.training.skip_train:
        reason = "--skip-train runs no backward pass"
    elif config.lora:
        reason = "LoRA freezes the matrices, and its adapters' gradients are too small to defer"
    elif not any(layers_of_stages(config)[1:]):
        reason = "all layers are on the first stage, for whose backward pass no stage waits"
    elif not any(deferring_layers(config)):
        reason = (
            "a recomputed layer defers no weight gradients; --recompute-granularity selective or "
            "--recompute-method block leaves some to defer"
        )
    else:
        reason = "the matrices after the first stage are all frozen or recomputed"
    return [f"--pipeline-schedule zero-bubble has no effect, since {reason}"]


@lru_cache(maxsize=4096)
def _flops(layer: LayerSpec, layout: ParallelConfig) -> float:
    def flops(products: list[Product]) -> int:
        weights = (linear.weight for product in products for linear in product)
        return sum(2 * weight.shape[0] * weight.shape[1] for weight in weights if weight.trains)

    total: float = flops(deferred_dense_products(layer, layout))
    if isinstance(moe := layer.mlp, MoeSpec):
        for expert, numbers in moe.expert_kinds.items():
            share = moe.topk * len(numbers) / moe.num_experts
            total += share * flops(deferred_expert_products(expert, layout))
    return total
