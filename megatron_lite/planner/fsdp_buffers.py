"""The whole weights and gradients that ZeRO-2 and ZeRO-3 hold for the layers that are running."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from megatron_lite.config import Config
from megatron_lite.planner.activations import BYTES, Activations
from megatron_lite.planner.elements import Elements, count_elements, dense_elements, expert_elements
from megatron_lite.planner.fp8 import replaced_elements
from megatron_lite.planner.model_state import gradient_size, shards_of
from megatron_lite.planner.steps import microbatches_per_step
from megatron_lite.spec.model import LayerSpec, spec_of
from megatron_lite.spec.stages import mtp_stage, recompute_blocks
from megatron_lite.spec.tensors import ParamSpec


class Segment(NamedTuple):
    """The bytes of what is made whole at once: the embedding, a layer or the output layer."""

    weights: int = 0
    gradients: int = 0


def fsdp_buffer_bytes(
    config: Config, activations: Activations, rank: int, chunks: Sequence[Sequence[LayerSpec]]
) -> int:
    """What they add to the activations' peak, which they may also move to another moment."""
    quantizing = max(_being_quantized(config, layers) for layers in chunks)
    if not config.layout.shards_grads:
        return quantizing
    stages = range(rank, config.layout.pp * len(chunks), config.layout.pp)
    by_stage = zip(stages, chunks, strict=True)
    return quantizing + max(_of_stage(config, activations, *each) for each in by_stage)


def _being_quantized(config: Config, layers: Sequence[LayerSpec]) -> int:
    """Under --fp8-param-gather, two segments' 16-bit weights in a step's first forward pass."""
    if not config.layout.fp8_param_gather:
        return 0
    largest = 0
    for block, _ in recompute_blocks(len(layers), config.layout):
        kinds = zip(replaced_elements(config, layers[block]), shards_of(config.layout), strict=True)
        largest = max(largest, sum(count for count, shards in kinds if shards.instance > 1))
    return 2 * largest * BYTES[config.kernels.dtype]


def _of_stage(
    config: Config, activations: Activations, stage: int, layers: Sequence[LayerSpec]
) -> int:
    layout, spec = config.layout, spec_of(config)
    is_first, is_last = stage == 0, stage == layout.pp * layout.virtual_stages - 1
    mtp = spec.mtp if stage == mtp_stage(layout) else ()
    words = _of_tensors(config, [spec.word_embedding])
    # A tied embedding that a stage also looks up stays whole, and is then no segment's own.
    is_kept = is_last and config.model.tied_embeddings and (is_first or bool(mtp))
    kept, words = (words, Segment()) if is_kept else (Segment(), words)
    embedding = _sum([words, _of_tensors(config, [spec.position_embedding])] * is_first)
    output = _of_tensors(config, [spec.output.weight] * (is_last and not is_kept))
    sizes = _of_layers(config, layers)
    body = [_sum(sizes[block]) for block, _ in recompute_blocks(len(layers), layout)]
    for depth in mtp:
        projection = _of_tensors(config, [depth.eh_proj.weight])
        body.append(_sum([words, projection, *_of_layers(config, [depth.layer])]))

    # The next segment's weights arrive, and the last one's gradients leave, while one computes.
    sums_in_fp32 = layout.ddp_reduce_scatter_with_fp32_accumulation and gradient_size(config) == 2
    leaving = 2 if sums_in_fp32 or not activations.on_gpu else 1  # an all-to-all needs a copy
    before = [Segment(), *body]
    in_layers = max(
        (
            earlier.weights + sum(own) + leaving * later.gradients
            for earlier, own, later in zip(before, body, [*body[1:], output], strict=False)
        ),
        default=0,
    )
    at_loss = sum(output) + before[-1].weights
    first, last_grads = [*body, output][0], embedding.gradients
    next_pass = (embedding.weights + first.weights) * (microbatches_per_step(config) > 1)
    at_input = max(
        last_grads + leaving * first.gradients,
        next_pass + leaving * last_grads,
        leaving * kept.gradients - sum(kept),
    )

    peak = activations.transient(layers, is_last, mtp)
    saved = 0 if config.training.skip_train else activations.saved(layers, is_first, mtp)
    return sum(kept) + max(
        in_layers + activations.transient(layers, False, mtp) - peak,
        at_loss + activations.transient((), is_last) - peak,
        at_input - saved - peak,  # by then the microbatch has freed its activations
        0,
    )


def _of_layers(config: Config, layers: Sequence[LayerSpec]) -> list[Segment]:
    layout = config.layout
    counts = [(dense_elements(each, layout.tp), expert_elements([each], layout)) for each in layers]
    segments = {count: _segment(config, *count) for count in set(counts)}  # most layers are alike
    return [segments[count] for count in counts]


def _of_tensors(config: Config, parameters: Iterable[ParamSpec | None]) -> Segment:
    tally = dict.fromkeys(filter(None, parameters), 1)
    return _segment(config, count_elements(tally, config.layout.tp), Elements())


def _segment(config: Config, dense: Elements, experts: Elements) -> Segment:
    kinds = list(zip((dense, experts), shards_of(config.layout), strict=True))
    weights = sum(count.matrices for count, shards in kinds if shards.weights > 1)
    gradients = sum(count.trained_matrices for count, shards in kinds if shards.gradients > 1)
    return Segment(weights * BYTES[config.kernels.dtype], gradients * gradient_size(config))


def _sum(segments: Iterable[Segment]) -> Segment:
    return Segment(*map(sum, zip(*segments, strict=True)))
