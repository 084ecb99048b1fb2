"""The memory that one rank's weights, gradients and optimizer state take throughout a run."""

from collections.abc import Sequence
from typing import NamedTuple

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.planner.activations import BYTES
from megatron_lite.planner.elements import count_elements, dense_elements, expert_elements, total
from megatron_lite.planner.fp8 import cached_fp8_bytes, replaced_elements
from megatron_lite.planner.muon import muon_dense_elements, muon_tally, muon_workspace_bytes
from megatron_lite.spec.kernel_limits import UPDATE_CHUNK
from megatron_lite.spec.model import LayerSpec
from megatron_lite.spec.stages import end_parameters_of_rank
from megatron_lite.spec.update_rules import MOMENTS, UpdateRule, elementwise_rule


class ModelState(NamedTuple):
    """In bytes, on one rank."""

    weights: int
    gradients: int
    optimizer: int
    update: int  # temporaries between the last backward pass and the next forward pass


class Shards(NamedTuple):
    """The number of ranks that share one copy of each."""

    weights: int  # of matrices
    gradients: int  # likewise
    optimizer: int
    instance: int  # the ranks of one optimizer instance


def shards_of(layout: ParallelConfig) -> tuple[Shards, Shards]:
    """The sharding of the dense parameters, and that of the experts."""

    def among(replicas: int, instances: int) -> Shards:
        ranks = replicas // instances if layout.use_distributed_optimizer else 1
        return Shards(
            weights=ranks if layout.shards_params else 1,
            gradients=ranks if layout.shards_grads else 1,
            optimizer=replicas if layout.shards_outer_optimizer else ranks,
            instance=ranks,
        )

    dense = among(layout.dp * layout.cp, layout.optimizer_instances)
    return dense, among(layout.expert_dp, layout.expert_optimizer_instances)


def gradient_size(config: Config) -> int:
    return _stored_size(config, config.optimizer.main_grads_dtype)


def model_state(config: Config, rank: int, layers: Sequence[LayerSpec]) -> ModelState:
    """The fullest rank of pipeline stage `rank`, which holds `layers`."""
    layout, size, grad_size = config.layout, BYTES[config.kernels.dtype], gradient_size(config)
    ends = count_elements(dict.fromkeys(end_parameters_of_rank(config, rank), 1), layout.tp)
    dense = total([ends, *(dense_elements(layer, layout.tp) for layer in layers)])
    kinds = (dense, expert_elements(layers, layout))
    matrices = muon_tally(config, end_parameters_of_rank(config, rank), layers)
    rule, replaced = elementwise_rule(config.optimizer), replaced_elements(config, layers)
    update = muon_workspace_bytes(config, matrices, grad_size)
    weights = gradients = optimizer = 0
    for count, shards, in_fp8 in zip(kinds, shards_of(layout), replaced, strict=True):
        whole_grads = count.trained - count.trained_matrices * (shards.gradients > 1)
        weights += (count.held - count.matrices + count.matrices // shards.weights) * size
        weights -= (in_fp8 - in_fp8 // shards.instance) * size
        gradients += (whole_grads + (count.trained - whole_grads) // shards.gradients) * grad_size
        optimizer += count.trained * _optimizer_size(config, rule) // shards.optimizer
        if config.cluster.distributed_backend == "gloo" and shards.optimizer > 1:
            update = max(update, whole_grads * grad_size)  # gloo reduce-scatters a copy
    if matrices:
        saved = _optimizer_size(config, rule) - _optimizer_size(config, "muon")
        counts = muon_dense_elements(matrices), kinds[1].trained_matrices
        for elements, shards in zip(counts, shards_of(layout), strict=True):
            optimizer -= elements * saved // shards.optimizer
    update = max(update, _widened_bytes(config, optimizer))
    return ModelState(weights + cached_fp8_bytes(config, layers), gradients, optimizer, update)


def _optimizer_size(config: Config, rule: UpdateRule) -> int:
    """Bytes for each trained element: the moments, and the master copy of a 16-bit weight."""
    settings, size = config.optimizer, BYTES[config.kernels.dtype]
    master = 4 if size < 4 else 0
    dtypes = {"exp_avg": settings.exp_avg_dtype, "exp_avg_sq": settings.exp_avg_sq_dtype}
    moments = ("first", "second") if rule == "user" else MOMENTS[rule]  # a guess: Adam's
    return master + sum(_stored_size(config, dtypes.get(name, "fp32")) for name in moments)


def _widened_bytes(config: Config, optimizer_bytes: int) -> int:
    """A CPU updates bf16 state through fp32 copies of at most two chunks. Triton needs none."""
    settings = config.optimizer
    if config.cluster.distributed_backend == "nccl":
        return 0
    dtypes = (settings.main_grads_dtype, settings.exp_avg_dtype, settings.exp_avg_sq_dtype)
    return min(dtypes.count("bf16") * 2 * UPDATE_CHUNK["cpu"] * 4, optimizer_bytes)


def _stored_size(config: Config, dtype: str) -> int:
    return 2 if dtype == "bf16" else max(4, BYTES[config.kernels.dtype])
