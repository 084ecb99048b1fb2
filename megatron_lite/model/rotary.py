"""The angles of rotary position embeddings."""

import math

import torch
from torch import Tensor

from megatron_lite.config import ModelConfig


def rotary_frequencies(model: ModelConfig) -> Tensor:
    """Radians per position for each pair of channels, in fp64."""
    channels = int(model.kv_channels * model.rotary_percent)
    omega = model.rotary_base ** (-torch.arange(0, channels, 2, dtype=torch.float64) / channels)
    if scaling := model.rope_scaling:
        turns = scaling.original_max_position_embeddings * omega / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        omega = omega * (kept + (1 - kept) / scaling.factor)
    return omega / (model.rotary_seq_len_interpolation_factor or 1)


def rotary_table(positions_T: Tensor, frequencies_P: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines as [T, 1, pairs], in the precision of the frequencies."""
    angles_T1P = positions_T[:, None, None] * frequencies_P
    return angles_T1P.cos(), angles_T1P.sin()
