"""The peak TFLOP/s against which a run's MFU is measured."""

from megatron_lite.config import KernelConfig
from megatron_lite.spec.gpus import find_gpu, precision_name


def peak_tflops(device_name: str, kernels: KernelConfig) -> float | None:
    """The dense peak of the tensor cores, or None for an unlisted device and in fp32."""
    gpu = find_gpu(device_name)
    uses_tensor_cores = kernels.fp8 or kernels.dtype in ("bfloat16", "float16")
    return gpu.peak_tflops(kernels) if gpu and uses_tensor_cores else None


def describe_peak(device_name: str, kernels: KernelConfig) -> str:
    basis = f"the dense {precision_name(kernels)} peak of {device_name}"
    if peak := peak_tflops(device_name, kernels):
        return f"MFU is measured against {peak:g} TFLOP/s, {basis}"
    return f"MFU is not reported: {basis} is not known"
