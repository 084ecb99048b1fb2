"""AdamW or SGD over the parameter store's master weights. It owns only the moments."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels.adam import choose_adam
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.schedules.learning_rate import Rates

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum",)}


class Optimizer:
    def __init__(self, store: ParamStore, config: Config, parallel: ParallelContext) -> None:
        self._store, self._settings, self._parallel = store, config.optimizer, parallel
        self._adam = choose_adam(config.optimizer, parallel.device)
        self.loss_scale = LossScale.initial(config)
        self.updates = 0
        self._moments = {
            name: {bucket: torch.zeros_like(bucket.main_params) for bucket in store.trained}
            for name in MOMENTS[config.optimizer.optimizer]
        }

        # Each parameter group is a list of weights, one of gradients, and one for each moment.
        rows: dict[tuple[bool, bool], list[list[Tensor]]] = defaultdict(list)
        for bucket in store.trained:
            for part in bucket.slices():
                weight, grad = bucket.view(bucket.main_params, part), bucket.grads[part.in_bucket]
                moments = [bucket.view(moment[bucket], part) for moment in self._moments.values()]
                spec = part.shard.spec
                rows[spec.has_weight_decay, spec.has_decoupled_lr].append([weight, grad, *moments])
        self._param_groups = {key: list(map(list, zip(*r, strict=True))) for key, r in rows.items()}
        self._unique_grads = [
            b.grads[p.in_bucket] for b in store.trained for p in b.slices(unique=True)
        ]

    def squared_grad_norm(self) -> Tensor:
        """This rank's term of the sum over the job, in which each parameter counts once."""
        with self._parallel.recorder.span("optimizer-clip-main-grad"):
            return _sum_of_squares(self._unique_grads, self._parallel.device)

    def count_zero_grads(self) -> Tensor:
        """This rank's term of the job's count."""
        with self._parallel.recorder.span("optimizer-count-zeros"):
            zeros = torch.zeros((), dtype=torch.int64, device=self._parallel.device)
            for grad in self._unique_grads:
                zeros += len(grad) - grad.count_nonzero()
            return zeros

    def params_norm(self) -> float:
        """The L2 norm of all the model's weights, frozen ones included."""
        weights = [
            b.view(b.main_params, p) for b in self._store.buckets for p in b.slices(unique=True)
        ]
        squares = _sum_of_squares(weights, self._parallel.device)
        [[total]] = all_reduce_scalars(self._parallel.world, [squares])
        return math.sqrt(total)

    def update_loss_scale(self, finite: bool) -> None:
        self.loss_scale = self.loss_scale.after(finite, self._settings)

    def step(self, rates: Rates, grad_factor: float, grad_norm: float) -> None:
        """Clip and apply the gradient: the buffers times `grad_factor`, of norm `grad_norm`."""
        if self._settings.clip_grad > 0:
            grad_factor *= min(1.0, self._settings.clip_grad / (grad_norm + 1e-6))
        self.updates += 1
        self._store.finish_param_sync()
        with self._parallel.recorder.span("optimizer-inner-step"):
            for (has_decay, has_decoupled_lr), operands in self._param_groups.items():
                lr = rates.embedding_lr if has_decoupled_lr else rates.lr
                decay = rates.weight_decay if has_decay else 0.0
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
        self._store.publish()

    def sharded_moments(self, unique: bool = False) -> list[ShardedTensor]:
        """Named as in `exp_avg.layers.0.mlp.up.weight`. Frozen tensors have none."""
        return [
            shard
            for name, buffers in self._moments.items()
            for bucket, buffer in buffers.items()
            for shard in bucket.sharded_tensors(buffer, unique, f"{name}.")
        ]

    def state_dict(self) -> dict[str, Any]:
        """The state besides the moments, as JSON."""
        scale = self.loss_scale
        state = {"value": scale.value, "good_steps": scale.good_steps, "credit": scale.credit}
        return {"updates": self.updates, "loss_scale": state if scale.dynamic else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        if self.loss_scale.dynamic and state["loss_scale"]:
            self.loss_scale = replace(self.loss_scale, **state["loss_scale"])

    def _sgd(self, operands: list[list[Tensor]], lr: float, decay: float, factor: float) -> None:
        weights, grads, momenta = operands
        torch._foreach_mul_(momenta, self._settings.sgd_momentum)
        torch._foreach_add_(momenta, grads, alpha=factor)
        torch._foreach_add_(momenta, weights, alpha=decay)
        torch._foreach_add_(weights, momenta, alpha=-lr)


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    dtype = accumulation_dtype(tensors[0].dtype)  # frozen weights may be narrower than the rest
    if device.type == "cuda":
        return torch.stack(torch._foreach_norm(list(tensors), dtype=dtype)).double().square().sum()
    # A CPU adds up a long fp32 vector in order, which would round its later terms away.
    chunks = (chunk.to(dtype) for tensor in tensors for chunk in tensor.split(2**20))
    return torch.stack([chunk.dot(chunk) for chunk in chunks]).double().sum()
