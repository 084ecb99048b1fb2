"""Tries a user's optimizer on small tensors, to see if a layout or a resume changes its updates.

An element-wise update is the same on any shard. One that reads a whole matrix, as Adafactor and
Shampoo do, cannot go with TP or ZeRO. One that reads several tensors rules out PP and EP too.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.fused import seeded
from megatron_lite.optim.user.build import build_optimizers
from megatron_lite.optim.user.tracked import TrackedOptimizer
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.user_code import blaming

_STEPS = 4
_LR = 0.1  # so large that no update is lost in the rounding of the weights
_MAX_SIZE = 256  # of a dimension. Some optimizers factor only matrices of 128 or more


def check_sharding(config: Config, device: torch.device) -> None:
    """Refuse a layout under which the optimizer would make other updates than in one process."""
    layout, is_sparse = config.layout, config.model.num_experts > 0
    zero = "--use-megatron-fsdp or --use-torch-fsdp2" if layout.shards_grads else None
    cut_tensors = {
        "--tensor-model-parallel-size": layout.tp > 1,
        "--expert-tensor-parallel-size": is_sparse and layout.expert_tp > 1,
        zero or "--use-distributed-optimizer": layout.use_distributed_optimizer,
    }
    cut_model = {
        "--pipeline-model-parallel-size": layout.pp > 1,
        "--expert-model-parallel-size": layout.ep > 1,
    }
    if not any((cut_tensors | cut_model).values()):
        return
    specs = _one_of_each_kind(config)
    usual = _trial(config, specs, device)
    # Every other tensor gets other gradients, and the rest must not notice.
    first, second = (_trial(config, specs, device, disturbed=parity) for parity in (0, 1))
    beside_others = [(second, first)[index % 2][index] for index in range(len(specs))]
    if name := _first_difference(specs, usual, beside_others):
        flags = [flag for flag, is_used in (cut_tensors | cut_model).items() if is_used]
        reads, works = "other tensors", "Data and context parallelism"
    elif any(cut_tensors.values()) and (
        name := _first_difference(specs, usual, _trial(config, specs, device, _quarters))
    ):
        flags = [flag for flag, is_used in cut_tensors.items() if is_used]
        reads, works = "the whole tensor", "Data, context, pipeline and expert parallelism"
    else:
        return
    raise ConfigError(
        f"{config.extensions.optimizer} cannot be sharded: its update of {name} depends on "
        f"{reads}, which no rank holds under {' and '.join(flags)}. Leave that out, or use an "
        f"element-wise optimizer. {works} work with this one."
    )


def resumes_exactly(config: Config, device: torch.device) -> bool:
    """Whether a new optimizer, given what a checkpoint holds, goes on as the old one would."""
    specs = _one_of_each_kind(config)
    with suppress(ConfigError):  # it may need the real shapes; a true mistake shows in the run
        resumed = _trial(config, specs, device, resume_at=_STEPS // 2)
        return not _first_difference(specs, _trial(config, specs, device), resumed)
    return True


def _one_of_each_kind(config: Config) -> list[ParamSpec]:
    trained = (parameter for parameter in spec_of(config).tally if parameter.trains)
    return list({re.sub(r"\d+", "", spec.name): spec for spec in trained}.values())


def _quarters(x: Tensor) -> Sequence[Tensor]:
    return [part for rows in x.chunk(2) for part in rows.chunk(2, dim=-1)]


def _trial(
    config: Config,
    specs: Sequence[ParamSpec],
    device: torch.device,
    cut: Callable[[Tensor], Sequence[Tensor]] = lambda x: [x],
    disturbed: int | None = None,
    resume_at: int | None = None,
) -> list[Tensor]:
    """The change in each tensor over a few steps, when the optimizer is given it in pieces."""
    generator = torch.Generator().manual_seed(0)

    def draw(spec: ParamSpec) -> Tensor:
        shape = [min(size or _MAX_SIZE, _MAX_SIZE) for size in spec.shape]  # 0 in verify
        return torch.randn(shape, generator=generator).to(device)

    starts = [0.01 * draw(spec) for spec in specs]
    pieces = [[nn.Parameter(part.contiguous().clone()) for part in cut(x)] for x in starts]
    named = [(spec, part) for spec, parts in zip(specs, pieces, strict=True) for part in parts]
    optimizers: list[TrackedOptimizer] = []
    for step in range(_STEPS):
        if step in (0, resume_at):
            states = {part: values for each in optimizers for part, values in each.states()}
            with seeded(device, 0):
                optimizers = list(map(TrackedOptimizer, build_optimizers(config, named)))
            for each in optimizers:
                each.restore(states)
                for group, _ in each.groups:
                    group["lr"] = _LR
        for index, (spec, parts) in enumerate(zip(specs, pieces, strict=True)):
            grad = draw(spec) * (3 + step if index % 2 == disturbed else 1)
            for part, own in zip(parts, cut(grad), strict=True):
                part.grad = own.contiguous()
        with blaming(f"a trial step of {config.extensions.optimizer}", ConfigError):
            for each in optimizers:
                with seeded(device, step):
                    each.optimizer.step()
    ends = [x.clone() for x in starts]
    for end, parts in zip(ends, pieces, strict=True):
        for view, part in zip(cut(end), parts, strict=True):
            view.copy_(part.detach())
    return [end - start for start, end in zip(starts, ends, strict=True)]


def _first_difference(
    specs: Sequence[ParamSpec], expected: Sequence[Tensor], found: Sequence[Tensor]
) -> str | None:
    """The name of a tensor whose change differs by more than fp32 rounds its weights."""
    for spec, first, second in zip(specs, expected, found, strict=True):
        if (first - second).abs().max() > 1e-5 * first.abs().max() + 1e-8:
            return spec.name
    return None
