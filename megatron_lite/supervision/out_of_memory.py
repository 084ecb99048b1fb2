"""The message for a failed allocation. Its advice depends on which memory ran out, and for what."""

import traceback
from dataclasses import replace
from pathlib import Path

import torch

from megatron_lite.config import Config
from megatron_lite.errors import TrainingError
from megatron_lite.planner.savings import memory_advice
from megatron_lite.planner.summary import describe_plan

_PACKAGE = Path(__file__).parent.parent
_MORE_MEMORY = "Give the job more host memory, or start fewer ranks on each node"


def explain_out_of_memory(error: Exception, config: Config, device: torch.device) -> Exception:
    """Replace an out-of-memory error by one with advice. Return any other as it is."""
    # torch's CPU allocator has no exception class of its own.
    on_host = isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    )
    if not (on_host or isinstance(error, torch.OutOfMemoryError)):
        return error
    advice = _host_advice(error, config, device) if on_host else None
    if advice is None and config.model.padded_vocab_size:  # no plan without the tokenizer
        cluster = replace(config.cluster, distributed_backend="gloo" if on_host else "nccl")
        config = replace(config, cluster=cluster)
        advice = f"{describe_plan(config)}\n\n{memory_advice(config)}"
    cause = str(error) or type(error).__name__
    return TrainingError(f"out of memory: {cause}\n\n{advice or ''}".rstrip())


def _host_advice(error: Exception, config: Config, device: torch.device) -> str | None:
    """The advice where the memory was not for training's tensors, or None where it was."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
    parts = {file.relative_to(_PACKAGE).parts[0] for file in files if _PACKAGE in file.parents}
    if not parts.isdisjoint({"data", "recipes"}):
        return f"The data needed it, not the model, whose flags will not help. {_MORE_MEMORY}."
    if "checkpoint" in parts:
        copy = ", or leave out --async-save, which keeps a copy" * config.checkpoint.async_save
        return f"Loading or saving a checkpoint needed it. {_MORE_MEMORY}{copy}."
    if device.type == "cuda":
        return f"The host's memory ran out, not the GPU's. {_MORE_MEMORY}."
    return None
