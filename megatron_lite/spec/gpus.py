"""GPUs' memory and dense peak TFLOP/s. Figures quoted "with sparsity" are twice these."""

import re
from typing import NamedTuple

from megatron_lite.config import KernelConfig

# The least compute capability on which Transformer Engine runs each FP8 recipe.
_RECIPE_CAPABILITIES = {"delayed": 8.9, "tensorwise": 8.9, "blockwise": 9.0, "mxfp8": 10.0}


class Gpu(NamedTuple):
    name: str  # the words that a device's name must contain
    gib: int  # what the driver reports, to the nearest GiB
    fp32: float  # without TF32, which torch leaves off
    half: float
    fp8: float | None
    capability: float  # CUDA's compute capability

    def peak_tflops(self, kernels: KernelConfig) -> float | None:
        if kernels.fp8:
            return self.fp8
        return self.half if kernels.dtype in ("bfloat16", "float16") else self.fp32

    @property
    def fp8_recipes(self) -> list[str]:
        return [name for name, least in _RECIPE_CAPABILITIES.items() if self.capability >= least]


GPUS = (  # the first match wins
    Gpu("A100-40GB", 40, 19.5, 312, None, 8.0),
    Gpu("A100", 80, 19.5, 312, None, 8.0),
    Gpu("H100-PCIe", 80, 51, 756, 1513, 9.0),
    Gpu("H100-NVL", 94, 60, 835, 1671, 9.0),
    Gpu("H100", 80, 67, 989, 1979, 9.0),
    Gpu("H200-NVL", 140, 60, 835, 1671, 9.0),
    Gpu("H200", 140, 67, 989, 1979, 9.0),
    Gpu("GB200", 185, 80, 2500, 5000, 10.0),
    Gpu("B200", 179, 75, 2250, 4500, 10.0),
    Gpu("L40S", 45, 91.6, 362, 733, 8.9),
)


def find_gpu(device_name: str) -> Gpu | None:
    """None for a MIG slice, and for an unlisted device."""
    words = _words(device_name)
    if "mig" in words:
        return None
    return next((gpu for gpu in GPUS if _words(gpu.name) <= words), None)


def precision_name(kernels: KernelConfig) -> str:
    return "fp8" if kernels.fp8 else kernels.dtype


def _words(name: str) -> set[str]:
    return {re.sub(r"(?<=\d)gb?$", "", word) for word in re.findall(r"[a-z0-9]+", name.lower())}
