"""Weight gradients, added in place to the buffer that the optimizer reduces: fp32, or bf16."""

import torch
from torch import Tensor, nn


def main_grad(parameter: Tensor) -> Tensor:
    """The parameter's slice of the gradient buffer, under the name Transformer Engine uses."""
    grad: Tensor = vars(parameter)["main_grad"]
    return grad


def attach_main_grad(parameter: nn.Parameter, grad: Tensor) -> None:
    """Send all of a parameter's gradient to `grad`, also the part that comes from autograd."""
    vars(parameter)["main_grad"] = grad
    parameter.register_post_accumulate_grad_hook(_move_to_main_grad)


def _move_to_main_grad(parameter: Tensor) -> None:
    if parameter.grad is not None:
        main_grad(parameter).add_(parameter.grad)
        parameter.grad = None


def accumulate_embedding_grad_(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """`total[rows] += values`, in an order that repeats, so that replicas stay identical."""
    if total.dtype == torch.bfloat16:
        # In bf16 a frequent token's sum would stop growing after 256 terms. So each row is summed
        # in fp32, in a slot that all of its tokens share; `unique` would wait for the device.
        in_order = rows.sort().values
        slots, sums = torch.searchsorted(in_order, rows), total[in_order].float()
        accumulate_embedding_grad_(sums, slots, values)
        total.index_put_((rows,), sums.bfloat16()[slots])
    elif total.is_cuda:  # where `index_add_` uses atomic additions
        total.index_put_((rows,), values.to(total.dtype), accumulate=True)
    else:
        total.index_add_(0, rows, values.to(total.dtype))
