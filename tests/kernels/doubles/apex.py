"""apex's norms, and its Adam kernel, which Transformer Engine has too."""

import torch
import torch.nn.functional as F

from tests.kernels.doubles.shared import state


def multi_tensor_adam(
    chunk_size,
    noop,
    lists,
    lr,
    beta1,
    beta2,
    eps,
    step,
    adam_w_mode,
    bias_correction,
    weight_decay,
    /,
):
    assert noop.dtype == torch.int32 and not noop.any() and chunk_size == 65536
    assert adam_w_mode == bias_correction == 1 and type(step) is int
    state.seen.add("adam")
    for grad, weight, mean, square in zip(*lists, strict=True):
        assert grad.numel() and grad.dtype == weight.dtype == mean.dtype == torch.float32
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight -= lr * (update + weight_decay * weight)


def fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-6):
    state.seen.add("apex LayerNorm")
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


def fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-6):
    state.seen.add("apex RMSNorm")
    return F.rms_norm(input, normalized_shape, weight, eps)
