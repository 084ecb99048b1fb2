"""The table of peak TFLOP/s."""

import pytest

from megatron_lite.config import Fp8Config, KernelConfig
from megatron_lite.telemetry.peaks import describe_peak, peak_tflops


@pytest.mark.parametrize(
    ("name", "bf16", "fp8"),
    [
        ("NVIDIA A100-SXM4-80GB", 312, None),
        ("NVIDIA H100 80GB HBM3", 989, 1979),
        ("NVIDIA H100 PCIe", 756, 1513),
        ("NVIDIA H100 NVL", 835, 1671),
        ("NVIDIA H200", 989, 1979),
        ("NVIDIA B200", 2250, 4500),
        ("NVIDIA GB200", 2500, 5000),
        ("nvidia l40s", 362, 733),
        ("NVIDIA RTX A1000", None, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None, None),
        ("this CPU", None, None),
    ],
)
def test_the_peak_is_the_dense_one_for_the_precision(name, bf16, fp8):
    assert peak_tflops(name, KernelConfig("bfloat16")) == bf16
    assert peak_tflops(name, KernelConfig("bfloat16", fp8=Fp8Config())) == fp8
    assert peak_tflops(name, KernelConfig("float32")) is None
    assert (f"{bf16} TFLOP/s" if bf16 else "not known") in describe_peak(
        name, KernelConfig("float16")
    )
