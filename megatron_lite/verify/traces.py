"""A trace of a few real steps under one layout, and where two traces differ."""

import contextlib
import io
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatron_lite import training
from megatron_lite.config import Config
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.run import start_run
from megatron_lite.spec.model import Shape, logical_shapes
from megatron_lite.verify.probe import probe_recipe

Array = NDArray[np.float64]


@dataclass(frozen=True)
class TracedTensor:
    """What one rank saw of one quantity."""

    kind: str  # "loss", "gradients", "norm" or "weights"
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


def trace_rank(config: Config) -> list[TracedTensor]:
    """Take the run's steps with the loop's own `train_step`, then evaluate."""
    # With no momentum, the optimizer's first moment is the gradient that the update used.
    config = replace(config, optimizer=replace(config.optimizer, adam_beta1=0.0, sgd_momentum=0.0))
    boxes: list[TracedTensor] = []
    with (
        contextlib.redirect_stdout(io.StringIO()),
        start_run(config, probe_recipe, (), time.perf_counter, ()) as run,
    ):
        progress = run.start
        for iteration in range(1, run.last_iteration + 1):
            step = training.train_step(run, progress, next(run.batches))
            progress = progress.after(step)
            boxes.append(
                TracedTensor("loss", iteration, "training loss", (), np.array(step.loss, float))
            )
            moments = run.optimizer.sharded_moments() if run.optimizer else []
            boxes += _boxes("gradients", iteration, (s for s in moments if "_sq." not in s.name))
            boxes.append(
                TracedTensor(
                    "norm", iteration, "gradient norm", (), np.array(step.grad_norm, float)
                )
            )
            boxes += _boxes("weights", iteration, run.store.sharded_weights())
        (score,) = training.evaluate(run, progress, "valid")
        boxes.append(
            TracedTensor("loss", progress.iteration, "validation loss", (), np.array(score.loss))
        )
    return boxes


def whole_tensors(
    config: Config, boxes: Iterable[TracedTensor]
) -> dict[tuple[str, int, str], Array]:
    """Join boxes by kind, iteration and name. What no box covers is NaN."""
    shapes = logical_shapes(config.model)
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
        sizes[kind] = max(sizes.get(kind, 0.0), float(np.abs(whole).max()))
    # From the output down, as backward goes: a fault shows in its own tensor and all that follow.
    place = {name: index for index, name in enumerate(reversed(logical_shapes(config.model)))}
    kinds = list(sizes)
    order = sorted(worst, key=lambda k: (k[1], kinds.index(k[0]), place.get(k[2], len(place))))
    return [
        Difference(
            *key, float(np.nan_to_num(worst[key] / sizes[key[0]], nan=np.inf, posinf=np.inf))
        )
        for key in order
    ]


def _boxes(kind: str, iteration: int, shards: Iterable[ShardedTensor]) -> Iterator[TracedTensor]:
    for shard in shards:
        name = shard.name.removeprefix("exp_avg.").removeprefix("momentum.")
        yield TracedTensor(
            kind, iteration, name, shard.offset, shard.tensor.cpu().numpy().astype(np.float64)
        )


def _window(box: TracedTensor) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(box.offset, box.values.shape, strict=True))
