"""The work in one step: its batch, microbatches and FLOPs."""

import math

from megatron_lite.config import Config
from megatron_lite.schedules.batch_size import all_batch_sizes
from megatron_lite.spec.flops import model_flops, sample_counts
from megatron_lite.spec.model import spec_of


def largest_batch(config: Config) -> int:
    if config.training.skip_train:
        return config.evaluation.global_batch_size
    return all_batch_sizes(config.training)[-1]


def microbatches_per_step(config: Config) -> int:
    """At the largest batch size; in SFT, if no two conversations could be packed together."""
    return math.ceil(largest_batch(config) / (config.micro_batch_size * config.layout.dp))


def flops_per_step(config: Config) -> int:
    spec = spec_of(config)
    sample = sample_counts(spec, config.training.seq_length)
    return largest_batch(config) * config.recipe.sequences_per_sample * model_flops(spec, sample)
