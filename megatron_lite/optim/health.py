"""Checks on the numbers themselves: replicas that have drifted, and values that are not finite."""

import hashlib
import math
from collections import defaultdict

import torch
from torch import Tensor

from megatron_lite.errors import TrainingError
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.param_store import ParamStore

EXTREME_WEIGHT = 1e4  # far above those of any trained model


def check_replicas(store: ParamStore, parallel: ParallelContext, iteration: int) -> None:
    """Fail on all ranks unless every data-parallel replica has the same weights, bit for bit."""
    store.finish_param_sync()
    hashes: defaultdict[Group, dict[str, int]] = defaultdict(dict)
    for bucket in store.buckets:
        first = bucket.shards[0].spec
        if bucket.sharding.weights:  # under ZeRO-3 only other optimizer instances have a copy
            if (across := bucket.sharding.across).size > 1:
                hashes[across][f"the bucket of {first.name}"] = _hash(bucket.weights_shard)
            continue
        for s in bucket.shards:
            replicas = parallel.expert_dp if s.spec.is_expert else parallel.dp_cp
            rows = torch.atleast_1d(s.parameter.detach())[s.rows.start : s.rows.stop]
            hashes[replicas][s.spec.name] = _hash(rows)
    tables = []
    for replicas in sorted(hashes, key=lambda group: group.name):
        own = torch.tensor([list(hashes[replicas].values())], device=parallel.device)
        tables.append((replicas, list(hashes[replicas]), replicas.all_gather(own).cpu()))
    with parallel.barrier.sync_errors():
        for replicas, names, table in tables:
            usual = table.mode(dim=0).values
            for replica, index in (table != usual).nonzero().tolist():
                other = table[:, index].tolist().index(usual[index])
                raise TrainingError(
                    f"after iteration {iteration}, {names[index]} on rank "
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
        if not bucket.view(bucket.main_grads, part).isfinite().all()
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
