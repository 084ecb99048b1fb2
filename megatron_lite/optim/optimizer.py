"""AdamW, SGD or Muon over the parameter store's master weights. It owns only the moments."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.kernels.adam import Adam, FlatBuffers, TorchAdam
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.narrow_state import new_moment, update_in_fp32
from megatron_lite.optim.loss_scale import LossScale
from megatron_lite.optim.muon import Muon, Orthogonalizer
from megatron_lite.optim.rules import Lion, Sgd
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.schedules.learning_rate import Rates
from megatron_lite.spec.update_rules import MOMENTS, UpdateRule, update_rule


class _GroupKey(NamedTuple):
    """What the parameters of one group have in common."""

    rule: UpdateRule
    has_decay: bool
    has_decoupled_lr: bool


class Optimizer:
    def __init__(
        self,
        store: ParamStore,
        config: Config,
        parallel: ParallelContext,
        adam: type[Adam] = TorchAdam,
    ) -> None:
        self._store, self._settings, self._parallel = store, config.optimizer, parallel
        self.loss_scale = LossScale.initial(config)
        self.updates = 0
        settings = config.optimizer
        self._rule_of = {b: update_rule(b.shards[0].spec, settings) for b in store.trained}
        self._moments = {
            bucket: {name: new_moment(name, bucket.main_params, settings) for name in MOMENTS[rule]}
            for bucket, rule in self._rule_of.items()
        }

        groups = self._param_groups()
        self._rules: dict[_GroupKey, Adam] = {}
        if matrices := [bucket for bucket, rule in self._rule_of.items() if rule == "muon"]:
            key = _GroupKey("muon", has_decay=True, has_decoupled_lr=False)
            orthogonalize = Orthogonalizer(matrices, config, parallel)
            self._rules[key] = Muon(settings, groups.pop(key, []), orthogonalize)
        elementwise: dict[str, type[Adam]] = {"adam": adam, "sgd": Sgd, "lion": Lion}
        for key, buffers in groups.items():
            if key.rule in elementwise:  # the rest are a `UserOptimizer`'s
                self._rules[key] = update_in_fp32(elementwise[key.rule], settings, buffers)
        self._is_single_pass = settings.optimizer == "adam" and adam.is_single_pass
        self._unique_grads = [
            b.view(b.main_grads, p) for b in store.trained for p in b.slices(unique=True)
        ]

    def start(self) -> None:
        """Called once the weights have their first values, and any state is loaded."""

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
            bucket.view(bucket.main_params, part)
            for bucket in self._store.buckets
            for part in bucket.slices(unique=True)
            if part.shard.spec.role != "buffer"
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
            self._update(rates, grad_factor)
        self._store.publish(after_single_pass=self._is_single_pass)

    def sharded_moments(self, unique: bool = False) -> list[ShardedTensor]:
        """Named as in `exp_avg.layers.0.mlp.up.weight`. Frozen tensors have none."""
        return [
            shard
            for bucket, buffers in self._moments.items()
            for name, buffer in buffers.items()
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

    def _update(self, rates: Rates, grad_factor: float) -> None:
        for (_, has_decay, has_decoupled_lr), update in self._rules.items():
            update(
                step=self.updates,
                lr=rates.embedding_lr if has_decoupled_lr else rates.lr,
                weight_decay=rates.weight_decay if has_decay else 0.0,
                grad_factor=grad_factor,
            )

    def _param_groups(self) -> dict[_GroupKey, list[FlatBuffers]]:
        groups = defaultdict(list)
        for bucket, rule in self._rule_of.items():
            own, spans = bucket.optimizer_range, defaultdict(list)
            for part in bucket.slices():
                spec, within = part.shard.spec, part.in_bucket
                span = slice(within.start - own.start, within.stop - own.start)
                decays = spec.has_weight_decay(self._settings)
                spans[_GroupKey(rule, decays, spec.has_decoupled_lr)].append(span)
            moments = list(self._moments[bucket].values())
            model_params = bucket.model_params if bucket.has_master else None
            for key in spans:
                groups[key].append(
                    FlatBuffers(
                        bucket.main_params, bucket.main_grads, moments, model_params, spans[key]
                    )
                )
        return groups


def _sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    dtype = accumulation_dtype(tensors[0].dtype)  # frozen weights may be narrower than the rest
    if device.type == "cuda":
        return torch.stack(torch._foreach_norm(list(tensors), dtype=dtype)).double().square().sum()
    # A CPU adds up a long fp32 vector in order, which would round its later terms away.
    chunks = (chunk.to(dtype) for tensor in tensors for chunk in tensor.split(2**20))
    return torch.stack([chunk.dot(chunk) for chunk in chunks]).double().sum()
