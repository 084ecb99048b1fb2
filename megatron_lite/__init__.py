"""A Megatron-style trainer for GPT pretraining and SFT whose numbers can be trusted.

The names in `__all__` are public. Every module of the package is internal.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"
__all__ = [
    "Block",
    "ColumnParallelLinear",
    "Error",
    "Loss",
    "MetricLogger",
    "RowParallelLinear",
    "RunHandle",
    "RunResult",
    "TrainingHooks",
    "finetune",
    "pretrain",
]

_HOMES = {
    "Block": "model.blocks.public",
    "ColumnParallelLinear": "model.blocks.public",
    "Error": "errors",
    "Loss": "data.user_objective",
    "MetricLogger": "metric_logger",
    "RowParallelLinear": "model.blocks.public",
    "RunHandle": "run_handle",
    "RunResult": "state",
    "TrainingHooks": "hooks",
    "finetune": "api",
    "pretrain": "api",
}


def __getattr__(name: str) -> Any:
    """Export lazily, so that `--help` and a mistyped flag never wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
