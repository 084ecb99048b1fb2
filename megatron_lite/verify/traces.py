"""A trace of a few real steps under one layout, and whether two traces match."""

import contextlib
import io
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_lite import training
from megatron_lite.config import Config
from megatron_lite.optim.user.optimizer import UserOptimizer
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.reference import score_starting_weights
from megatron_lite.run import Run, WorkloadBuilder, start_run
from megatron_lite.spec.model import logical_shapes
from megatron_lite.spec.tensors import Shape
from megatron_lite.state import Progress
from megatron_lite.telemetry.lines import mtp_loss_names
from megatron_lite.verify.probe import probe_recipe
from megatron_lite.verify.user_code import block_outputs

Array = NDArray[np.float64]

# Rounding in fp64 gives about 1e-13. A wrong scale or a missing sum gives 1e-4 or more.
TOLERANCE = 1e-9
# bf16 rounds by up to 4e-3 at each of a gradient's additions, over microbatches and ranks.
BF16_TOLERANCE = 3e-2


@dataclass(frozen=True)
class TracedTensor:
    """What one rank saw of one quantity."""

    kind: str  # "outputs", "loss", "gradients", "norm" or "weights"
    iteration: int
    name: str
    offset: Shape
    values: Array


@dataclass(frozen=True)
class Difference:
    kind: str
    iteration: int
    name: str
    relative: float


def trace_rank(config: Config, recipe: WorkloadBuilder = probe_recipe) -> list[TracedTensor]:
    """Take the run's steps with the loop's own `train_step`, then evaluate."""
    # With no momentum, the optimizer's first moment is the gradient that the update used.
    optimizer = replace(config.optimizer, adam_beta1=0.0, sgd_momentum=0.0, muon_momentum=0.0)
    config = replace(config, optimizer=optimizer)
    trace: list[TracedTensor] = []

    def add_scalar(kind: str, name: str, value: float | None) -> None:
        trace.append(TracedTensor(kind, progress.iteration, name, (), np.array(value, float)))

    def add_shards(kind: str, shards: Iterable[ShardedTensor]) -> None:
        for shard in shards:
            name = shard.name.removeprefix("exp_avg.").removeprefix("momentum.")
            values = shard.tensor.to("cpu", torch.float64, copy=True).numpy()
            trace.append(TracedTensor(kind, progress.iteration, name, shard.offset, values))

    with (
        contextlib.redirect_stdout(io.StringIO()),
        start_run(config, recipe, (), time.perf_counter, ()) as run,
    ):
        progress = run.start
        score_starting_weights(run)
        while progress.iteration < run.last_iteration:
            outputs = _block_outputs(run, progress) if config.model.blocks else {}
            step = training.train_step(run, progress, next(run.batches))
            progress = progress.after(step)
            for name, value in outputs.items():
                add_scalar("outputs", name, value)
            add_scalar("loss", "training loss", step.loss)
            names = {name: name for name in config.metric_names} | mtp_loss_names(config)
            for key, name in names.items():
                add_scalar("loss", name, step.metrics[key])
            add_shards("gradients", _gradients(run))
            add_scalar("norm", "gradient norm", step.grad_norm)
            add_shards("weights", run.store.sharded_weights())
        (score,) = training.evaluate(run, progress, "valid")
        add_scalar("loss", "validation loss", score.loss)
        for name, value in score.metrics.items():
            add_scalar("loss", f"validation {name}", value)
    return trace


def _block_outputs(run: Run, progress: Progress) -> dict[str, float]:
    with block_outputs(run.model) as outputs:
        training.evaluate(run, progress, "valid")
    return outputs


def _gradients(run: Run) -> list[ShardedTensor]:
    if isinstance(run.optimizer, UserOptimizer):
        return run.optimizer.gradients()
    moments = run.optimizer.sharded_moments() if run.optimizer else []
    return [moment for moment in moments if "_sq." not in moment.name]


def whole_tensors(
    config: Config, boxes: Iterable[TracedTensor]
) -> dict[tuple[str, int, str], Array]:
    """Join boxes by kind, iteration and name. What no box covers is NaN."""
    shapes = logical_shapes(config.model, config.lora)
    wholes: dict[tuple[str, int, str], Array] = {}
    for box in boxes:
        key = (box.kind, box.iteration, box.name)
        if key not in wholes:
            wholes[key] = np.full(shapes.get(box.name, ()), np.nan)
        wholes[key][_window(box)] = box.values
    return wholes


def differences(
    config: Config, reference: Sequence[TracedTensor], ranks: Sequence[Sequence[TracedTensor]]
) -> list[Difference]:
    """For each quantity, the worst that any rank has, in the order in which a step makes them.

    Every rank's own copy is compared, so replicas that drift apart show too. A difference is
    relative to the largest value of its kind: some gradients, such as that of a key's bias, are
    nothing but rounding.
    """
    boxes = [box for rank in ranks for box in rank]
    expected, joined = whole_tensors(config, reference), whole_tensors(config, boxes)
    worst = {key: np.abs(joined.get(key, np.nan) - whole).max() for key, whole in expected.items()}
    for box in boxes:
        key = (box.kind, box.iteration, box.name)
        worst[key] = np.maximum(worst[key], np.abs(box.values - expected[key][_window(box)]).max())

    sizes: dict[str, float] = {}
    for (kind, _, _), whole in expected.items():
        sizes[kind] = max(sizes.get(kind, sys.float_info.min), float(np.abs(whole).max()))
    # From the output down, as backward goes: a fault shows in its own tensor and all that follow.
    names = reversed(logical_shapes(config.model, config.lora))
    place = {name: index for index, name in enumerate(names)}
    kinds = list(sizes)
    order = sorted(worst, key=lambda k: (k[1], kinds.index(k[0]), place.get(k[2], len(place))))
    relative = (np.nan_to_num(worst[k] / sizes[k[0]], nan=np.inf, posinf=np.inf) for k in order)
    return [Difference(*key, float(value)) for key, value in zip(order, relative, strict=True)]


def report(found: Sequence[Difference], tolerance: float = TOLERANCE) -> int:
    """Print the verdict, and return the exit code."""
    print("largest difference from one process, relative to the largest value of its kind:")
    for kind in dict.fromkeys(difference.kind for difference in found):
        worst = max((d for d in found if d.kind == kind), key=lambda d: d.relative)
        print(f"  {kind:<10} {worst.relative:.1e}  ({worst.name}, step {worst.iteration})")
    wrong = [difference for difference in found if difference.relative > tolerance]
    if not wrong:
        print(f"match: everything is within {tolerance:.0e}")
        return 0
    first = next((d for d in wrong if d.kind != "loss"), wrong[0])
    print(
        f"MISMATCH: the first tensor that differs is {first.name} ({first.kind}, step "
        f"{first.iteration}), by {first.relative:.1e}; the limit is {tolerance:.0e}"
    )
    return 1


def _window(box: TracedTensor) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(box.offset, box.values.shape, strict=True))
