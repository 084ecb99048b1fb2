"""Steps a user's optimizer. Gradient norms, clipping, the loss scale and the schedule stay ours."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels.fused import seeded
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.optim.user import state
from megatron_lite.optim.user.build import (
    build_optimizers,
    peak_lr,
    peak_weight_decay,
    unused_settings,
)
from megatron_lite.optim.user.tracked import TrackedOptimizer
from megatron_lite.optim.user.trials import check_sharding, resumes_exactly
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.sharded_tensor import ShardedTensor
from megatron_lite.schedules.learning_rate import Rates
from megatron_lite.spec.model import spec_of
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.user_code import blaming


@dataclass(frozen=True)
class _Piece:
    """A rectangle of a logical tensor that this rank updates. It is the optimizer's parameter."""

    spec: ParamSpec
    weights: ShardedTensor
    grad: ShardedTensor
    is_saved: bool  # by this rank, of those that update it


class UserOptimizer(Optimizer):
    def __init__(
        self,
        store: ParamStore,
        config: Config,
        parallel: ParallelContext,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(store, config, parallel)
        self._config, self._extension = config, config.extensions.optimizer
        check_sharding(config, parallel.device)
        self._pieces: dict[Tensor, _Piece] = {
            nn.Parameter(piece.weights.tensor): piece for piece in _pieces(store, config)
        }
        self._say, self._optimizers = say, list[TrackedOptimizer]()
        self._loaded: dict[Tensor, dict[str, Any]] = {}  # a checkpoint's states, until `start`

    def start(self) -> None:
        """Build the user's optimizer only now, since its constructor may copy the weights."""
        config, device = self._config, self._parallel.device
        warnings = []
        if config.checkpoint.save and not resumes_exactly(config, device):
            warnings.append(
                f"{self._extension} keeps state that a checkpoint does not hold, so no resume is "
                "exact; keep it in self.state[parameter]"
            )
        named = [(piece.spec, parameter) for parameter, piece in self._pieces.items()]
        with seeded(device, config.training.seed):
            self._optimizers = list(map(TrackedOptimizer, build_optimizers(config, named)))
        for each in self._optimizers:
            warnings += unused_settings(config, each.optimizer)
            each.restore(self._loaded)
        self._loaded = {}
        for warning in dict.fromkeys(warnings):
            self._say(f"WARNING: {warning}")

    def gradients(self) -> list[ShardedTensor]:
        """Those that the last step gave the optimizer."""
        return [piece.grad for piece in self._pieces.values()]

    def sharded_moments(self, unique: bool = False) -> list[ShardedTensor]:
        shards = [
            shard
            for piece, values in self._states()
            if piece.is_saved or not unique
            for key, value in values.items()
            for shard in state.tensors_in(value, piece.weights, key)
        ]
        return list(map(state.storable, shards)) if unique else shards

    def state_dict(self) -> dict[str, Any]:
        """All ranks call this, and rank 0 gets every tensor's state."""
        with self._parallel.barrier.sync_errors():
            nodes = self._encode_states()
        shapes = {shard.name: shard.shape for shard in self.sharded_moments(unique=True)}
        of_ranks = self._parallel.host.gather_object((nodes, shapes)) or []
        return super().state_dict() | {
            "states": {name: node for nodes, _ in of_ranks for name, node in nodes.items()},
            "shapes": {name: shape for _, shapes in of_ranks for name, shape in shapes.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._loaded = {
            parameter: state.decode(saved["states"][piece.weights.name], piece.weights)
            for parameter, piece in self._pieces.items()
        }

    def _update(self, rates: Rates, grad_factor: float) -> None:
        config, decay = self._config, peak_weight_decay(self._config)
        # The schedule scales the rates that each group was built with.
        for group, initial in (pair for each in self._optimizers for pair in each.groups):
            pieces = (self._pieces[parameter] for parameter in group["params"])
            is_embedding = all(piece.spec.has_decoupled_lr for piece in pieces)
            lr = rates.embedding_lr if is_embedding else rates.lr
            peak = peak_lr(config, is_embedding)
            for key, value, of_flags in (
                ("lr", lr, peak),
                ("weight_decay", rates.weight_decay, decay),
            ):
                if of_flags and initial.get(key) is not None:
                    group[key] = value * (initial[key] / of_flags)
        for parameter, piece in self._pieces.items():
            parameter.grad = piece.grad.tensor.to(parameter.dtype).mul_(grad_factor)
        # Replicas must draw the same noise, and so must a resumed run.
        seed = config.training.seed + self.updates
        with blaming(f"a step of {self._extension}"), seeded(self._parallel.device, seed):
            for each in self._optimizers:
                each.optimizer.step()
            for parameter, piece in self._pieces.items():
                parameter.grad, weights = None, piece.weights.tensor
                if parameter.data_ptr() != weights.data_ptr():  # it assigned to `data`
                    parameter.data = weights.copy_(parameter.detach().view_as(weights))
        if self.updates == 1 and config.checkpoint.save and config.checkpoint.save_optim:
            self._encode_states()  # fail now, and not hours later at the first save

    def _states(self) -> Iterator[tuple[_Piece, dict[str, Any]]]:
        for states in (self._loaded.items(), *(each.states() for each in self._optimizers)):
            yield from ((self._pieces[parameter], values) for parameter, values in states)

    def _encode_states(self) -> dict[str, state.Node]:
        with blaming(f"saving {self._extension}"):
            saved = ((piece.weights, values) for piece, values in self._states() if piece.is_saved)
            return {weights.name: state.encode(values, weights) for weights, values in saved}


def _pieces(store: ParamStore, config: Config) -> Iterator[_Piece]:
    specs = spec_of(config).parameters
    for bucket in store.trained:
        is_first = bucket.sharding.optimizer_across or bucket.sharding.across.rank == 0
        main = {shard.spec.name for shard in bucket.shards if shard.is_main_replica}
        weights, grads = (
            bucket.sharded_tensors(x, unique=False) for x in (bucket.main_params, bucket.main_grads)
        )
        for own, grad in zip(weights, grads, strict=True):
            yield _Piece(specs[own.name], own, grad, is_first and own.name in main)
