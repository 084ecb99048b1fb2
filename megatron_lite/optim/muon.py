"""Muon: SGD with momentum, whose update to each matrix is orthogonalised.

The momentum and the weights are updated element by element, in the store's flat ranges, as Adam's
are. Only the orthogonalisation needs whole matrices, and it happens in the spent gradient buffers:
the ranks send their pieces of a matrix to its one owner, which sends the result back.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_lite.config import Config, OptimizerConfig
from megatron_lite.kernels.adam import Adam, FlatBuffers
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.newton_schulz import newton_schulz
from megatron_lite.optim.muon_plan import Place, assign_rounds, pieces_of
from megatron_lite.parallel.buckets import ParamAndGradBucket
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.spec.muon import Matrix, coefficients, muon_matrices, update_scale
from megatron_lite.spec.ranks import expert_rank_groups, rank_groups
from megatron_lite.spec.tensors import ParamSpec

_Tensors = dict[ParamSpec, tuple[Place, Tensor]]  # each with its bucket's gradient buffer


class Muon(Adam):
    """Called as an `Adam` is. `buffers` are those of the buckets that `orthogonalize` acts on."""

    def __init__(
        self,
        config: OptimizerConfig,
        buffers: Sequence[FlatBuffers],
        orthogonalize: "Orthogonalizer",
    ) -> None:
        super().__init__(config, buffers)
        self._orthogonalize = orthogonalize

    def __call__(self, *, step: int, lr: float, weight_decay: float, grad_factor: float) -> None:
        if not self.tensors:  # a rank that holds only padding may still own matrices
            self._orthogonalize()
            return
        weights, grads, momenta = self.tensors
        beta = self.config.muon_momentum
        torch._foreach_mul_(momenta, beta)
        torch._foreach_add_(momenta, grads, alpha=(1 - beta) * grad_factor)
        if self.config.muon_nesterov:
            torch._foreach_mul_(grads, (1 - beta) * grad_factor)
            torch._foreach_add_(grads, momenta, alpha=beta)
        else:
            torch._foreach_copy_(grads, momenta)
        self._orthogonalize()
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, grads, alpha=-lr)


class _Batch(NamedTuple):
    """The matrices of one shape that this rank owns in a round, in a range of its workspace."""

    span: slice
    shape: tuple[int, int]
    column_shards: int


class _Held(NamedTuple):
    """A piece that this rank holds, of a matrix that another owns."""

    peer: int
    grads: Tensor
    is_copy: bool


class _Owned(NamedTuple):
    """A piece that another rank holds, of a matrix that this one owns."""

    peer: int
    span: slice
    is_copy: bool


@dataclass
class _Round:
    """This rank's part in one round. Both ends list the pieces between them in the same order."""

    dtype: torch.dtype
    batches: list[_Batch]
    held: list[_Held] = field(default_factory=list)
    owned: list[_Owned] = field(default_factory=list)
    local: list[tuple[Tensor, slice]] = field(default_factory=list)  # both held and owned


class Orthogonalizer:
    """Replaces each matrix in the buckets' gradient buffers by its scaled orthogonalisation.

    All ranks that hold or replicate the matrices call it together, and share the work.
    """

    def __init__(
        self, buckets: Sequence[ParamAndGradBucket], config: Config, parallel: ParallelContext
    ) -> None:
        self._buckets, self._config, self._parallel = buckets, config, parallel
        self._steps = coefficients(config.optimizer)
        self._rounds = list(_plan(buckets, config, parallel.rank))

    def __call__(self) -> None:
        for each in self._rounds:
            self._run(each)
        for bucket in self._buckets:  # each rank now has the result in its `dp_shard` alone
            whole, own = bucket.main_grads, bucket.grads[bucket.dp_shard]
            if len(own) < len(whole):
                bucket.sharding.across.all_gather_async(whole, own).wait()

    def _run(self, work: _Round) -> None:
        length = work.batches[-1].span.stop if work.batches else 0
        workspace = torch.empty(length, dtype=work.dtype, device=self._parallel.device)
        self._exchange(
            [(peer, grads) for peer, grads, is_copy in work.held if not is_copy],
            [(peer, workspace[span]) for peer, span, is_copy in work.owned if not is_copy],
        )
        in_grads = [grads for grads, _ in work.local]
        in_workspace = [workspace[span] for _, span in work.local]
        if work.local:
            torch._foreach_copy_(in_workspace, in_grads)
        for batch in work.batches:
            self._orthogonalize_(workspace[batch.span], batch)
        if work.local:
            torch._foreach_copy_(in_grads, in_workspace)
        self._exchange(
            [(peer, workspace[span]) for peer, span, _ in work.owned],
            [(peer, grads) for peer, grads, _ in work.held],
        )

    def _orthogonalize_(self, flat: Tensor, batch: _Batch) -> None:
        settings, (rows, columns), shards = self._config.optimizer, batch.shape, batch.column_shards
        stored = flat.view(-1, shards, rows, columns // shards).transpose(1, 2)
        result = newton_schulz(
            stored.flatten(2).to(accumulation_dtype(flat.dtype)),
            self._steps,
            settings.muon_fp32_matmul_prec,
        )
        stored.copy_(result.unflatten(2, (shards, -1)))
        flat.mul_(update_scale(batch.shape, settings))

    def _exchange(
        self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]
    ) -> None:
        if sends or receives:
            self._parallel.world.batch_isend_irecv(sends, receives).wait()


def _plan(buckets: Sequence[ParamAndGradBucket], config: Config, rank: int) -> Iterator[_Round]:
    """The rounds of the dense matrices, then those of the experts, which other ranks may hold."""
    layout = config.layout
    holders = {  # in each group, TP varies fastest
        False: (layout.tp, rank_groups(layout, "tp", "cp", "dp")),
        True: (layout.expert_tp, expert_rank_groups(layout, "etp", "edp")),
    }
    alike: dict[tuple[int, tuple[int, ...], torch.dtype], _Tensors] = defaultdict(dict)
    for is_expert, (tp, groups) in holders.items():
        ranks = next(group for group in groups if rank in group)
        for bucket in buckets:
            length = bucket.dp_shard.stop - bucket.dp_shard.start
            for shard in bucket.shards:
                if shard.spec.is_expert == is_expert:
                    place = Place(bucket.start_of(shard), length, bucket.sharding.holders)
                    alike[tp, ranks, bucket.grads.dtype][shard.spec] = place, bucket.grads
    for (tp, ranks, dtype), tensors in alike.items():
        for assigned in assign_rounds(muon_matrices(tensors, config.optimizer, tp), len(ranks)):
            owners = {matrix: ranks[owner] for owner, matrix in assigned}
            yield _route(owners, tensors, tp, ranks, rank, dtype)


def _route(
    owners: Mapping[Matrix, int],
    tensors: _Tensors,
    tp: int,
    ranks: Sequence[int],
    rank: int,
    dtype: torch.dtype,
) -> _Round:
    batches, starts = _lay_out([matrix for matrix in owners if owners[matrix] == rank], tp)
    work = _Round(dtype, batches)
    for matrix, owner in owners.items():
        for piece in pieces_of(matrix, tp, [tensors[part][0] for part in matrix.parts]):
            holder = ranks[piece.replica * tp + piece.tp_rank]
            if rank not in (holder, owner):
                continue
            grads, start = tensors[piece.tensor][1][piece.in_bucket], starts.get(matrix, 0)
            span = slice(start + piece.in_matrix.start, start + piece.in_matrix.stop)
            if holder == owner:
                work.local.append((grads, span))
            elif holder == rank:
                work.held.append(_Held(owner, grads, piece.is_copy))
            else:
                work.owned.append(_Owned(holder, span, piece.is_copy))
    return work


def _lay_out(matrices: Sequence[Matrix], tp: int) -> tuple[list[_Batch], dict[Matrix, int]]:
    """Batch matrices by shape in a flat workspace. Returns the batches, and each matrix's start."""
    alike = defaultdict(list)
    for matrix in matrices:
        alike[matrix.shape, matrix.column_shards(tp)].append(matrix)
    batches, starts, end = [], {}, 0
    for (shape, shards), members in alike.items():
        first = end
        for matrix in members:
            starts[matrix], end = end, end + matrix.size
        batches.append(_Batch(slice(first, end), shape, shards))
    return batches, starts
