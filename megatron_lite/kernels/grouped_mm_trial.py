"""The start-up trial of `grouped_mm`: a few experts, against a loop in fp32."""

import math

import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels import libraries
from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.gradients import attach_main_grad
from megatron_lite.kernels.grouped_mm import GroupedMMLinear
from megatron_lite.kernels.interface import TokensPerExpert
from megatron_lite.spec.kernel_limits import grouped_mm_obstacle

# Each expert's rows, and its matrix. On sm_100, an empty one's gradient may stay unwritten.
TRIAL_ROWS, TRIAL_SHAPE, TRIAL_TOLERANCE = (131, 0, 1, 18, 0), (136, 144), 1e-2


def find_grouped_mm_problem(config: Config, device: torch.device) -> str | None:
    """Why `grouped_mm` cannot run this model's experts here, or None if it can."""
    if obstacle := grouped_mm_obstacle(config):
        return obstacle
    if libraries.compute_capability(device) < (9, 0):  # there it is a loop, with a read each time
        return "it needs compute capability 9.0"
    try:
        with torch.enable_grad():
            pairs = _trial(FusedOps(config.model), device)
        for ours, theirs in pairs:
            error, size = (ours - theirs).norm().item(), theirs.norm().item()
            if not error <= TRIAL_TOLERANCE * size < math.inf:  # also where either is NaN
                return f"its trial differed from a loop by {error:.3g} in a result of {size:.3g}"
    except Exception as error:  # torch may have been built without the kernel for this GPU
        return f"its trial raised {libraries.describe_error(error)}"
    return None


def _trial(ops: FusedOps, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The output and both gradients, each beside that of a loop in fp32."""
    generator, (outputs, inputs) = torch.Generator().manual_seed(0), TRIAL_SHAPE

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    x, grad = draw(sum(TRIAL_ROWS), inputs).requires_grad_(), draw(sum(TRIAL_ROWS), outputs)
    stacked = draw(len(TRIAL_ROWS), outputs, inputs)
    weights, totals = [nn.Parameter(w) for w in stacked], torch.zeros_like(stacked).float()
    for weight, total in zip(weights, totals, strict=True):
        attach_main_grad(weight, total)
    tokens = TokensPerExpert(torch.tensor(TRIAL_ROWS, device=device))
    out = GroupedMMLinear(weights, [], ops)(x, tokens)
    (grad_x,) = torch.autograd.grad(out, x, grad)

    wide_x, wide = (t.detach().float().requires_grad_() for t in (x, stacked))
    looped = torch.cat([rows @ w.T for rows, w in zip(wide_x.split(TRIAL_ROWS), wide, strict=True)])
    expected = looped, *torch.autograd.grad(looped, (wide_x, wide), grad.float())
    return list(zip((out, grad_x, totals), expected, strict=True))
