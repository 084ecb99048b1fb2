"""The angles of rotary position embeddings."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from megatron_lite.config import YarnScaling
from megatron_lite.kernels.fused import Rotary
from megatron_lite.spec.rotary import RotarySpec


class RotaryEmbedding:
    """Makes a microbatch's cosines and sines, once for each kind of RoPE that the layers have."""

    def __init__(
        self, specs: Iterable[RotarySpec | None], device: torch.device, dtype: torch.dtype
    ) -> None:
        kinds = dict.fromkeys(spec for spec in specs if spec)
        self._frequencies = {spec: rotary_frequencies(spec).to(device, dtype) for spec in kinds}

    def __call__(self, positions_T: Tensor) -> dict[RotarySpec | None, Rotary]:
        """Each table is [T, 1, pairs]."""
        tables: dict[RotarySpec | None, Rotary] = {}
        for spec, frequencies_P in self._frequencies.items():
            angles_T1P = positions_T[:, None, None] * frequencies_P
            cos, sin, gain = angles_T1P.cos(), angles_T1P.sin(), spec.amplitude
            tables[spec] = (cos, sin) if gain == 1 else (cos * gain, sin * gain)
        return tables


def rotary_frequencies(spec: RotarySpec) -> Tensor:
    """Radians per position for each pair of channels, in fp64."""
    omega = spec.base ** (-torch.arange(0, spec.channels, 2, dtype=torch.float64) / spec.channels)
    if scaling := spec.llama_scaling:
        turns = scaling.original_max_position_embeddings * omega / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
        omega = omega * (kept + (1 - kept) / scaling.factor)
    if yarn := spec.yarn:
        low, high = _correction_range(spec, yarn)
        pairs = torch.arange(len(omega), dtype=torch.float64)
        stretched = ((pairs - low) / (high - low or 0.001)).clamp(0, 1)
        omega = omega * (1 - stretched + stretched / yarn.factor)
    return omega / (spec.interpolation_factor or 1)


def _correction_range(spec: RotarySpec, yarn: YarnScaling) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the original context."""
    low, high = (
        spec.channels
        * math.log(yarn.original_max_position_embeddings / (2 * math.pi * turns), spec.base)
        / 2
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.round_to_int:
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, spec.channels - 1)
