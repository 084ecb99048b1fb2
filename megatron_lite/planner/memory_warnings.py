"""Warnings for Megatron's memory savers that are accepted and ignored, with the bytes at stake."""

from collections.abc import Container, Iterator

from megatron_lite.config import Config
from megatron_lite.planner.activations import Activations
from megatron_lite.planner.memory import format_bytes, memory_per_stage
from megatron_lite.planner.summary import guess_vocabulary
from megatron_lite.spec.model import spec_of

_RECOMPUTE = "--recompute-granularity full"


def memory_warnings(config: Config, hints: Container[str]) -> list[str]:
    """`hints` are the ignored flags that the run was given."""
    if not config.model.padded_vocab_size:
        config = config.with_vocabulary(guess_vocabulary(config))
    return [
        f"WARNING: {flag} is ignored, so a device may need up to {format_bytes(at_stake)} more "
        f"for activations. If the job does not fit, add {remedy}"
        for flag, at_stake, remedy in _ignored_savers(config, hints)
        if at_stake > 0
    ]


def _ignored_savers(config: Config, hints: Container[str]) -> Iterator[tuple[str, int, str]]:
    """Each flag, the most that it could save, and the flag that does its job here."""
    layout = config.layout
    if layout.fine_grained_activation_offloading:
        yield "--fine-grained-activation-offloading", _activations(config), _RECOMPUTE
    if layers := layout.cpu_offloading_num_layers:
        yield f"--cpu-offloading-num-layers {layers}", _activations(config), _RECOMPUTE
    is_unsplit = layout.recompute_granularity == "full" and not layout.sequence_parallel
    if (flag := "--distribute-saved-activations") in hints and is_unsplit:
        # It splits recomputed layers' inputs over TP. A first stage holds a whole model's worth.
        inputs = config.model.num_layers * Activations(config, on_gpu=True).hidden_bytes
        yield flag, inputs - inputs // layout.tp, "--sequence-parallel"
    if (flag := "--mtp-loss-early-backward") in hints:
        yield (
            flag,
            Activations(config, on_gpu=True).saved((), False, spec_of(config).mtp),
            _RECOMPUTE,
        )


def _activations(config: Config) -> int:
    return max(stage.activations for stage in memory_per_stage(config))
