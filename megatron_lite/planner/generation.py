"""The memory that --eval-prompts needs on one rank, between two steps.

The prompts' lengths are not known without the tokenizer, so this is the most for any that fit in
--seq-length with their new tokens.
"""

from collections.abc import Sequence
from dataclasses import replace

from megatron_lite.config import Config, PretrainConfig
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.attention_activations import CoreAttentionActivations
from megatron_lite.spec.kv_cache import MAX_EVAL_ROWS, eval_batch_shape, spare_columns
from megatron_lite.spec.model import spec_of


def generation_bytes(config: Config, on_gpu: bool, stages: Sequence[range]) -> int:
    """The key-value cache of these layers, and the forward pass over the prompts that fills it."""
    if not config.evaluation.prompts:
        return 0
    shapes = _largest_batches(config)
    scoring = replace(
        config, training=replace(config.training, skip_train=True), recipe=PretrainConfig()
    )
    layers = [spec_of(scoring).layers[number] for own in stages for number in own]
    activations, cache = Activations(scoring, on_gpu), 0
    for core in {layer.attention.core for layer in layers}:
        attention = CoreAttentionActivations(scoring, core, on_gpu, activations.size)
        kept = [(rows, min(length, (core.window or length) + 1)) for rows, length in shapes]
        tokens = max(rows * (length + spare_columns(length)) for rows, length in kept)
        count = sum(layer.attention.core == core for layer in layers)
        cache += count * tokens * attention.kv // attention.tokens * activations.size
    return cache + activations.transient(layers, head=False)


def _largest_batches(config: Config) -> set[tuple[int, int]]:
    """For each number of rows, the longest that they can be."""
    length, new = config.training.seq_length, config.evaluation.max_new_tokens
    tokens = config.evaluation.micro_batch_size * length
    lengths = (min(tokens // rows, length) for rows in range(1, MAX_EVAL_ROWS + 1))
    return {eval_batch_shape(config, max(1, each - new)) for each in lengths}
