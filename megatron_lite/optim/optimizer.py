"""The update of the weights, on fp32 master copies of this rank's range of each bucket."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels.adam import choose_adam
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.parallel.buckets import Bucket, BucketSlice
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import DataParallel
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.schedules.learning_rate import Rates
from megatron_lite.spec.model import OUTPUT, WORD_EMBEDDING

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum",)}


class Optimizer:
    def __init__(
        self, blocks: Sequence[ShardedModule], config: Config, parallel: ParallelContext
    ) -> None:
        self._settings, self._parallel = config.optimizer, parallel
        self._adam = choose_adam(config.optimizer, parallel.device)
        self.data_parallel = DataParallel(blocks, config.layout, parallel)
        self.buckets = self.data_parallel.buckets
        self.loss_scale = LossScale.initial(config)
        self.updates = 0

        self._moments = () if config.training.skip_train else MOMENTS[config.optimizer.optimizer]
        # By whether they are decayed, and whether they follow the embeddings' learning rate.
        groups: dict[tuple[bool, bool], list[list[Tensor]]] = defaultdict(list)
        for bucket in self.buckets:
            bucket.state |= {moment: bucket.owned_zeros() for moment in self._moments}
            for piece in bucket.pieces(bucket.optimizer_range):
                kind = len(piece.part.shape) > 1, piece.part.name in (WORD_EMBEDDING, OUTPUT)
                groups[kind].append(self._operands(bucket, piece))
        self._groups = {
            kind: list(map(list, zip(*rows, strict=True))) for kind, rows in groups.items()
        }

        unique = [(bucket, piece) for bucket in self.buckets for piece in bucket.unique_pieces()]
        self._unique_grads = [bucket.grads[piece.span] for bucket, piece in unique]
        self._unique_weights = [bucket.view("", piece) for bucket, piece in unique]

    def squared_grad_norm(self) -> Tensor:
        """This rank's term of the sum over the job, in which each parameter counts once."""
        with self._parallel.recorder.span("optimizer-clip-main-grad"):
            return _sum_of_squares(self._unique_grads, self._parallel.device)

    def count_zero_grads(self) -> Tensor:
        """This rank's term, likewise."""
        with self._parallel.recorder.span("optimizer-count-zeros"):
            zeros = torch.zeros((), dtype=torch.int64, device=self._parallel.device)
            for grad in self._unique_grads:
                zeros += len(grad) - grad.count_nonzero()
            return zeros

    def params_norm(self) -> float:
        squares = _sum_of_squares(self._unique_weights, self._parallel.device)
        [[total]] = all_reduce_scalars(self._parallel.world, [squares])
        return math.sqrt(total)

    def record_gradient(self, finite: bool) -> None:
        self.loss_scale = self.loss_scale.after(finite, self._settings)

    def update(self, rates: Rates, grad_factor: float, grad_norm: float) -> None:
        """Step along the buffers times `grad_factor`, whose norm is `grad_norm`, after clipping."""
        recorder = self._parallel.recorder
        if self._settings.clip_grad > 0:
            grad_factor *= min(1.0, self._settings.clip_grad / (grad_norm + 1e-6))
        self.updates += 1
        self.data_parallel.finish_param_sync()
        with recorder.span("optimizer-inner-step"):
            for (decayed, is_embedding), operands in self._groups.items():
                lr = rates.embedding_lr if is_embedding else rates.lr
                decay = rates.weight_decay if decayed else 0.0
                if self._settings.optimizer == "sgd":
                    self._sgd(operands, lr, decay, grad_factor)
                else:
                    self._adam(
                        *operands,
                        step=self.updates,
                        lr=lr,
                        weight_decay=decay,
                        grad_factor=grad_factor,
                    )
        self.publish_weights()

    def publish_weights(self) -> None:
        """Make the master weights the model's, on every replica."""
        with self._parallel.recorder.span("optimizer-copy-main-to-model-params"):
            for bucket in self.buckets:
                if bucket.has_master:
                    bucket.weights[bucket.optimizer_range].copy_(bucket.state[""])
        self.data_parallel.start_param_sync()

    def weight_shards(self, unique: bool = False) -> list[ShardedTensor]:
        """The master weights: all that this rank holds, or only its `unique` share of the job's."""
        self.data_parallel.finish_param_sync()
        return [shard for bucket in self.buckets for shard in bucket.shards("", unique)]

    def moment_shards(self, unique: bool = False) -> list[ShardedTensor]:
        return [
            s for m in self._moments for bucket in self.buckets for s in bucket.shards(m, unique)
        ]

    def scalars(self) -> dict[str, Any]:
        scale = self.loss_scale
        state = {"value": scale.value, "good_steps": scale.good_steps, "credit": scale.credit}
        return {"updates": self.updates, "loss_scale": state if scale.dynamic else None}

    def load_scalars(self, scalars: dict[str, Any]) -> None:
        self.updates = scalars["updates"]
        if self.loss_scale.dynamic and scalars["loss_scale"]:
            self.loss_scale = replace(self.loss_scale, **scalars["loss_scale"])

    def _operands(self, bucket: Bucket, piece: BucketSlice) -> list[Tensor]:
        moments = [bucket.view(moment, piece) for moment in self._moments]
        return [bucket.view("", piece), bucket.grads[piece.span], *moments]

    def _sgd(self, operands: list[list[Tensor]], lr: float, decay: float, factor: float) -> None:
        weights, grads, momenta = operands
        torch._foreach_mul_(momenta, self._settings.sgd_momentum)
        torch._foreach_add_(momenta, grads, alpha=factor)
        torch._foreach_add_(momenta, weights, alpha=decay)
        torch._foreach_add_(weights, momenta, alpha=-lr)


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if device.type == "cuda":
        return torch.stack(torch._foreach_norm(list(tensors))).double().square().sum()
    # A CPU adds a long fp32 vector up in order, and so would lose its later terms.
    runs = [run for tensor in tensors for run in tensor.split(2**20)]
    return torch.stack([run.dot(run) for run in runs]).double().sum()
