"""GPUs' dense peak TFLOP/s, for MFU. Figures quoted "with sparsity" are twice these."""

import re

from megatron_lite.config import KernelConfig

# Words that the device's name must contain, then 16-bit and FP8 TFLOP/s. The first match wins.
_PEAKS: tuple[tuple[set[str], float, float | None], ...] = (
    ({"a100"}, 312, None),
    ({"h100", "pcie"}, 756, 1513),
    ({"h100", "nvl"}, 835, 1671),
    ({"h100"}, 989, 1979),
    ({"h200", "nvl"}, 835, 1671),
    ({"h200"}, 989, 1979),
    ({"gb200"}, 2500, 5000),
    ({"b200"}, 2250, 4500),
    ({"l40s"}, 362, 733),
)


def peak_tflops(device_name: str, kernels: KernelConfig) -> float | None:
    """The dense peak, or None for a MIG slice and for an unlisted device or precision."""
    words = set(re.findall(r"[a-z0-9]+", device_name.lower()))
    if "mig" in words:
        return None
    for wanted, half, fp8 in _PEAKS:
        if wanted <= words:
            if kernels.fp8:
                return fp8
            return half if kernels.dtype in ("bfloat16", "float16") else None
    return None


def describe_peak(device_name: str, kernels: KernelConfig) -> str:
    precision = "fp8" if kernels.fp8 else kernels.dtype
    basis = f"the dense {precision} peak of {device_name}"
    if peak := peak_tflops(device_name, kernels):
        return f"MFU is measured against {peak:g} TFLOP/s, {basis}"
    return f"MFU is not reported: {basis} is not known"
