"""The peak tensor memory of each pipeline rank.

The estimate is for GPUs, unless the run asks for gloo. It leaves out what is not a tensor: the CUDA
context, NCCL's buffers, kernels' workspaces and the allocator's slack. Experts are taken to receive
equal numbers of tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from megatron_lite.config import Config
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.fsdp_buffers import fsdp_buffer_bytes
from megatron_lite.planner.generation import generation_bytes
from megatron_lite.planner.model_state import model_state
from megatron_lite.planner.steps import microbatches_per_step
from megatron_lite.planner.wgrad_activations import deferred_bytes
from megatron_lite.schedules.pipeline import Action, peak_in_flight, task_order, with_wgrad_tasks
from megatron_lite.spec.model import LayerSpec, spec_of
from megatron_lite.spec.stages import layers_of_stages, mtp_rank, mtp_stage
from megatron_lite.spec.wgrads import deferring_layers

GIB = 2**30
# A pipeline rank holds a message that it has received, and two that are being sent.
MESSAGES_IN_FLIGHT = 3


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on one rank."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # with the temporaries of the moment at which they peak
    gathered: int = 0  # under ZeRO-2 and 3, the whole weights and gradients of the running layers

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.gathered


def memory_per_stage(config: Config) -> Iterator[MemoryEstimate]:
    """The fullest rank of each pipeline stage in turn. The config must have its vocabulary."""
    layout, spec, stages = config.layout, spec_of(config), layers_of_stages(config)
    activations = Activations(config, on_gpu=config.cluster.distributed_backend == "nccl")
    deferring = deferring_layers(config)
    for rank in range(layout.pp):
        chunks = [spec.layers[own.start : own.stop] for own in stages[rank :: layout.pp]]
        layers = [layer for chunk in chunks for layer in chunk]
        if rank == mtp_rank(layout):  # a repeated layer counts once
            layers += {depth.name: depth.layer for depth in spec.mtp}.values()
        state = model_state(config, rank, layers)
        gathered = fsdp_buffer_bytes(config, activations, rank, chunks)
        deferred = [deferred_bytes(activations, each) for each in deferring[rank :: layout.pp]]
        peak = _peak_activations(config, activations, rank, chunks, deferred)
        generating = generation_bytes(config, activations.on_gpu, stages[rank :: layout.pp])
        working = max(peak, generating, state.update - gathered)
        yield MemoryEstimate(state.weights, state.gradients, state.optimizer, working, gathered)


def peak_memory(config: Config) -> int:
    return max(memory.total for memory in memory_per_stage(config))


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / 2**20:.1f} MiB"


def _peak_activations(
    config: Config,
    activations: Activations,
    rank: int,
    chunks: Sequence[Sequence[LayerSpec]],
    deferred: Sequence[int],
) -> int:
    """`deferred` is what each chunk keeps of a microbatch for its deferred weight gradients."""
    layout, microbatches = config.layout, microbatches_per_step(config)
    depths, mtp_at = spec_of(config).mtp, mtp_stage(layout)
    stages = range(rank, layout.pp * len(chunks), layout.pp)
    mtp = [depths if stage == mtp_at else () for stage in stages]
    is_last = rank == layout.pp - 1
    transient = max(activations.transient(c, is_last, m) for c, m in zip(chunks, mtp, strict=True))
    if layout.pp > 1:  # MTP on a stage of its own sends on the states of every depth
        width = 1 + len(depths) * (mtp_at <= stages[-1] and mtp_at < layout.pp * len(chunks) - 1)
        # The loss has counted those states already, and here they are the message received.
        is_counted = is_last and width > 1 and mtp_at < stages[-1]
        transient += (MESSAGES_IN_FLIGHT - is_counted) * width * activations.hidden_bytes
    if config.training.skip_train:
        return transient
    kept = [activations.saved(layers, rank == i == 0, mtp[i]) for i, layers in enumerate(chunks)]
    if len(chunks) == 1 and not any(deferred):
        return min(microbatches, layout.pp - rank) * kept[0] + transient
    # The schedule repeats itself from the third group of microbatches on.
    group = layout.microbatch_group_size or layout.pp
    order: Iterable[Action]
    order = task_order(rank, layout.pp, len(chunks), min(microbatches, 3 * group), group)
    order = with_wgrad_tasks(order, rank, len(chunks)) if any(deferred) else order
    return int(peak_in_flight(order, kept, deferred)) + transient
