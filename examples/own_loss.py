"""Your own token weights, and your own function of the logits. It takes pretraining's flags.

The same class goes with any command as `--loss examples/own_loss.py:SmoothedLoss`.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor

import megatron_lite


class SmoothedLoss(megatron_lite.Loss):
    def token_weights(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """A sample's first targets have little context, and so count for less."""
        return (torch.arange(1, len(labels) + 1) / 8).clamp(max=1)

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Label smoothing, and a z-loss that keeps the logits small."""
        smoothed = F.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
        return smoothed + 1e-4 * logits.logsumexp(dim=-1).square()


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], loss=SmoothedLoss())
