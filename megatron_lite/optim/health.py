"""Checks on the numbers themselves: replicas that have drifted, and values that are not finite."""

import hashlib
import math

import torch
from torch import Tensor

from megatron_lite.errors import TrainingError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore

EXTREME_WEIGHT = 1e4  # far above those of any trained model


def check_replicas(store: ParamStore, parallel: ParallelContext, iteration: int) -> None:
    """Fail on all ranks unless every data-parallel replica has the same weights, bit for bit."""
    store.finish_param_sync()
    tables = []
    for replicas in dict.fromkeys([parallel.dp_cp, parallel.expert_dp]):
        shards = [
            s for bucket in store.buckets if bucket.replicas is replicas for s in bucket.shards
        ]
        hashes = [_hash(s.parameter.detach()[s.rows.start : s.rows.stop]) for s in shards]
        if hashes:
            table = replicas.all_gather(torch.tensor([hashes], device=parallel.device)).cpu()
            tables.append((replicas, shards, table))
    with parallel.barrier.sync_errors():
        for replicas, shards, table in tables:
            usual = table.mode(dim=0).values
            for replica, index in (table != usual).nonzero().tolist():
                other = table[:, index].tolist().index(usual[index])
                raise TrainingError(
                    f"after iteration {iteration}, {shards[index].spec.name} on rank "
                    f"{replicas.ranks[replica]} differs from its replica on rank "
                    f"{replicas.ranks[other]}. Check those devices, and resume from a checkpoint."
                )


def locate_non_finite(
    store: ParamStore, parallel: ParallelContext, own_loss: float
) -> tuple[str, bool]:
    """Say where a step went wrong, and whether only its gradient did. All ranks call this."""
    tensors = (
        part.shard.spec.name
        for bucket in store.trained
        for part in bucket.slices(unique=True)
        if not bucket.grads[part.in_bucket].isfinite().all()
    )
    # A bad loss points to the batch. A bad gradient has already been summed over the replicas.
    own = "the loss" if not math.isfinite(own_loss) else next(tensors, None)
    findings = parallel.host.all_gather_object(own)
    found = [(what != "the loss", rank, what) for rank, what in enumerate(findings) if what]
    if not found:  # every element is finite, and the sum of their squares is not
        return "the gradient norm is not finite", True
    is_gradient, rank, what = min(found)
    return f"{'the gradient of ' * is_gradient}{what} is not finite on rank {rank}", is_gradient


def largest_weight(store: ParamStore, parallel: ParallelContext) -> tuple[float, str]:
    """The model's largest magnitude, with NaN as infinite, and its tensor. All ranks call this."""
    own = (0.0, "")
    for shard in store.sharded_weights(unique=True):
        if shard.tensor.numel():
            size = torch.linalg.vector_norm(shard.tensor.detach(), math.inf).item()
            own = max(own, (math.inf if math.isnan(size) else size, shard.name))
    return max(parallel.host.all_gather_object(own))


def describe_extreme_weights(store: ParamStore, parallel: ParallelContext) -> str:
    """A sentence on the worst tensor, after a space, or nothing if no weight is extreme."""
    size, name = largest_weight(store, parallel)
    if size == math.inf:
        return f" {name} holds values that are not finite."
    return f" {name} holds values as large as {size:.1e}." if size > EXTREME_WEIGHT else ""


def _hash(tensor: Tensor) -> int:
    digest = hashlib.sha256(tensor.cpu().view(torch.uint8).numpy().data).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
