"""Your own torch.optim optimizer. It takes pretraining's flags.

The same function goes with any command as `--optimizer examples/own_optimizer.py:rmsprop`.
"""

import sys
from typing import Any

import torch

import megatron_lite


def rmsprop(groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """Each group has `params`, `param_names`, and the `lr` and `weight_decay` of the flags."""
    return torch.optim.RMSprop(groups, alpha=0.95, eps=1e-6, momentum=0.9)


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], optimizer=rmsprop)
