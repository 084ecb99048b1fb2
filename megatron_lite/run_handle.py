"""What a hook can read of a run and ask of it, and how the ranks agree on what was asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.param_store import ParamStore
from megatron_lite.parallel.transfers import all_reduce_scalars
from megatron_lite.state import Step, check_metric_name
from megatron_lite.telemetry.streams import warn
from megatron_lite.user_code import describe_value


class HookRequests:
    """What this rank's hooks have logged and asked for. All ranks call the methods together.

    `read_weight` is the exception. A rank in it meets the others either there too, or where they
    wait after their own hooks, and they all gather the tensor.
    """

    def __init__(self, model: GPTModel, store: ParamStore, is_attached: bool) -> None:
        self._model, self._parallel, self._store = model, model.parallel, store
        # A run whose hooks take no handle pays for no collective.
        self.is_active = any(self._parallel.host.distinct_objects_async(is_attached)())
        self.metrics: dict[str, float] = {}
        self.save = self.stop = False
        self._names: list[str] = []  # of every metric so far, on any rank
        self._agreed_save = self._agreed_stop = self._is_outside_step = False

    def before_hooks(self) -> None:
        if self.is_active:  # they may read the weights
            self._store.finish_param_sync()

    @contextmanager
    def outside_step(self) -> Iterator[None]:
        """Run hooks that may take any time, so that the ranks wait outside the collectives."""
        self.before_hooks()
        barrier, self._is_outside_step = self._parallel.barrier, True
        try:
            with barrier.sync_errors():
                yield
        finally:
            self._is_outside_step = False
        while self.is_active and self._gather_weights(None):
            if failure := barrier.wait():
                raise failure

    def read_weight(self, name: str) -> Tensor:
        if self._is_outside_step:
            self._parallel.barrier.check_in()
        else:
            self._sum({}, wants_weight=True)
        return self._gather_weights(name)[name]

    def gather(self) -> dict[str, float]:
        """Agree on the requests. Returns each new metric's mean over the ranks that logged it."""
        if not self.is_active:
            return {}
        own, self.metrics = self.metrics, {}
        while True:
            (save, stop, has_new, wants_weight), sums, counts = self._sum(own)
            if not wants_weight:
                break
            self._gather_weights(None)
        if has_new:
            of_ranks = self._parallel.host.distinct_objects_async(list(own))()
            self._names = list(dict.fromkeys(n for ns in (self._names, *of_ranks) for n in ns))
            _, sums, counts = self._sum(own)
        self._agreed_save, self._agreed_stop = save > 0, stop > 0
        totals = zip(self._names, sums, counts, strict=True)
        return {name: total / count for name, total, count in totals if count}

    def applied_to(self, step: Step, is_last: bool) -> Step:
        """The step, with the save and the stop that the ranks have agreed on since the last."""
        if self._agreed_save:
            step, self.save, self._agreed_save = replace(step, save_requested=True), False, False
        if self._agreed_stop and not (is_last or step.stop_reason):
            step = replace(step, stop_reason=f"at iteration {step.iteration}, as a hook asked")
        return step

    def _sum(self, own: dict[str, float], wants_weight: bool = False) -> list[list[float]]:
        flags = [self.save, self.stop, bool(own.keys() - self._names), wants_weight]
        values = [own.get(name, 0.0) for name in self._names]
        counts = [name in own for name in self._names]
        nothing = [torch.zeros(0, device=self._parallel.device)]
        return all_reduce_scalars(self._parallel.world, nothing, flags, values, counts)[1:]

    def _gather_weights(self, wanted: str | None) -> dict[str, Tensor]:
        """The whole of each tensor that any rank wants."""
        names = self._parallel.host.distinct_objects_async(wanted)()
        model, wholes = self._model, {}
        dtype = torch.promote_types(model.dtype, torch.float32)
        for name in sorted(set(filter(None, names))):
            shape = model.spec.parameters[name].shape
            whole = torch.zeros(shape, dtype=dtype, device=self._parallel.device)
            for shard in self._store.sharded_weights(unique=True):
                if shard.name == name:
                    whole[shard.window] = shard.tensor.detach()
            wholes[name] = self._parallel.world.all_reduce_(whole)
        return wholes


class RunHandle:
    """A hook's view of the run, which `TrainingHooks.on_attach` is given."""

    def __init__(self, config: Config, model: GPTModel, requests: HookRequests) -> None:
        self._config, self._model = config, model
        self._requests, self._has_warned = requests, False

    @property
    def config(self) -> Any:
        """Every flag's final value, under its name in Megatron's `args`: `config.hidden_size`."""
        config = self._config
        settled = {
            name: getattr(config.model, name) for name in ("vocab_size", "padded_vocab_size")
        }
        settled["train_iters"] = config.training.train_iters
        return _ReadOnly(**dict(config.flag_values) | settled)

    @property
    def model(self) -> nn.Module:
        """This rank's part of the model. Without a pipeline, `model(input_ids)` gives logits."""
        return self._model

    @property
    def rank(self) -> int:
        return self._model.parallel.rank

    @property
    def weight_names(self) -> list[str]:
        """The logical tensors of the whole model, as --freeze and checkpoints name them."""
        return list(self._model.spec.parameters)

    def get_weight(self, name: str) -> Tensor:
        """A copy of a whole logical tensor, the same in every layout. Any rank may ask alone."""
        if name not in self._model.spec.parameters:
            raise KeyError(f"the model has no tensor {name!r}; `weight_names` lists them")
        return self._requests.read_weight(name)

    def log_metric(self, name: str, value: float | Tensor) -> None:
        """Log a number to the line, the records, TensorBoard and W&B, from any of the ranks."""
        check_metric_name(name)
        if name in self._config.metric_names:
            raise ValueError(f"a block logs {name!r} already; choose another name")
        if value is None or isinstance(value, str):
            raise TypeError(f"the metric {name!r} must be a number, and is {describe_value(value)}")
        self._requests.metrics[name] = float(value.item() if hasattr(value, "item") else value)

    def request_save(self) -> None:
        """Save a checkpoint at the end of this step. One rank's request is enough."""
        self._requests.save = True
        if not (self._config.checkpoint.save or self._has_warned):
            self._has_warned = True
            warn("a hook asked for a save, which has no effect without --save.")

    def request_stop(self) -> None:
        """Save, if the run saves, and stop at the end of this step. One rank's is enough."""
        self._requests.stop = True


class _ReadOnly(SimpleNamespace):
    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"the config is read-only; give {name} as a flag")
