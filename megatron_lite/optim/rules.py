"""The element-wise update rules besides AdamW. Each is called as an `Adam` is."""

import torch

from megatron_lite.kernels.adam import Adam
from megatron_lite.spec.kernel_limits import UPDATE_CHUNK


class Sgd(Adam):
    """SGD with momentum and L2 weight decay."""

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        weights, grads, momenta = self.tensors
        torch._foreach_mul_(momenta, self.config.sgd_momentum)
        torch._foreach_add_(momenta, grads, alpha=grad_factor)
        torch._foreach_add_(momenta, weights, alpha=weight_decay)
        torch._foreach_add_(weights, momenta, alpha=-lr)


class Lion(Adam):
    """Lion: the sign of a mix of the momentum and the gradient, with decoupled weight decay."""

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        weights, grads, momenta = self.tensors
        beta1, beta2 = self.config.lion_beta1, self.config.lion_beta2
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_mul_(grads, grad_factor)
        size = UPDATE_CHUNK[
            "cpu" if weights[0].is_cpu else "cuda"
        ]  # or the mix would copy an embedding
        for tensors in zip(weights, grads, momenta, strict=True):
            for weight, grad, momentum in zip(*(t.split(size) for t in tensors), strict=True):
                weight.add_(momentum.lerp(grad, 1 - beta1).sign_(), alpha=-lr)
        torch._foreach_lerp_(momenta, grads, 1 - beta2)
