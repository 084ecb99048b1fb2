"""Checks on the numbers themselves: replicas that have drifted, and values that are not finite."""

import hashlib
import math

import torch
from torch import Tensor

from megatron_lite.errors import TrainingError
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore


def check_replicas(store: ParamStore, parallel: ParallelContext, iteration: int) -> None:
    """Fail on all ranks unless every data-parallel replica has the same weights, bit for bit."""
    store.finish_param_sync()
    replicas = parallel.dp_cp
    shards = [shard for bucket in store.buckets for shard in bucket.shards]
    hashes = [_hash(s.parameter.detach()[s.rows.start : s.rows.stop]) for s in shards]
    table = replicas.all_gather(torch.tensor([hashes], device=parallel.device)).cpu()
    usual = table.mode(dim=0).values
    with parallel.barrier.sync_errors():
        for replica, index in (table != usual).nonzero().tolist():
            other = table[:, index].tolist().index(usual[index])
            raise TrainingError(
                f"after iteration {iteration}, {shards[index].spec.name} on rank "
                f"{replicas.ranks[replica]} differs from its replica on rank "
                f"{replicas.ranks[other]}. Check those devices, and resume from a checkpoint."
            )


def non_finite_error(
    store: ParamStore, scale: LossScale, parallel: ParallelContext, iteration: int, own_loss: float
) -> TrainingError:
    """Find where a step went wrong. All ranks call this, and all get the same error."""
    tensors = (
        part.shard.spec.name
        for bucket in store.trained
        for part in bucket.slices(unique=True)
        if not bucket.grads[part.in_bucket].isfinite().all()
    )
    # A bad loss points to the batch. A bad gradient has already been summed over the replicas.
    own = "the loss" if not math.isfinite(own_loss) else next(tensors, None)
    place = None
    if findings := parallel.world_gloo.gather_object(own):
        found = [(what != "the loss", rank, what) for rank, what in enumerate(findings) if what]
        is_gradient, rank, what = min(found, default=(False, 0, "the gradient norm"))
        place = f"{'the gradient of ' * is_gradient}{what} is not finite on rank {rank}"
    advice = (
        f"Look at the batch with --show-batch {iteration}; --iterations-to-skip {iteration} passes "
        "over it."
    )
    if scale.dynamic:
        advice = (
            f"That makes {scale.overflows_at_minimum} overflows in a row at --min-loss-scale "
            f"{scale.value:g}. Resume with a lower minimum or --lr, or with --bf16."
        )
    elif scale.value > 1:
        advice = (
            f"--loss-scale {scale.value:g} may be too large; lower it or leave it out. {advice}"
        )
    return TrainingError(
        f"at iteration {iteration}, {parallel.world_gloo.broadcast_object(place)}. {advice}"
    )


def _hash(tensor: Tensor) -> int:
    digest = hashlib.sha256(tensor.cpu().view(torch.uint8).numpy().data).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
