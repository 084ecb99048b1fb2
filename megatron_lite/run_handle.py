"""What a hook can read of a run and ask of it, and how the ranks agree on what was asked."""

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


class HookRequests:
    """What this rank's hooks have logged and asked for. All ranks call the methods together."""

    def __init__(self, model: GPTModel, store: ParamStore, is_attached: bool) -> None:
        self._parallel, self._store = model.parallel, store
        # A run whose hooks take no handle pays for no collective.
        self.is_active = any(self._parallel.host.distinct_objects_async(is_attached)())
        self.metrics: dict[str, float] = {}
        self.save = self.stop = False
        self._names: list[str] = []  # of every metric so far, on any rank
        self._agreed_save = self._agreed_stop = False

    def before_hooks(self) -> None:
        if self.is_active:  # they may read the weights
            self._store.finish_param_sync()

    def gather(self) -> dict[str, float]:
        """Agree on the requests. Returns each new metric's mean over the ranks that logged it."""
        if not self.is_active:
            return {}
        own, self.metrics = self.metrics, {}
        (save, stop, has_new), sums, counts = self._sum(own)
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

    def _sum(self, own: dict[str, float]) -> list[list[float]]:
        flags = [self.save, self.stop, bool(own.keys() - self._names)]
        values = [own.get(name, 0.0) for name in self._names]
        counts = [name in own for name in self._names]
        nothing = [torch.zeros(0, device=self._parallel.device)]
        return all_reduce_scalars(self._parallel.world, nothing, flags, values, counts)[1:]


class RunHandle:
    """A hook's view of the run, which `TrainingHooks.on_attach` is given."""

    def __init__(
        self,
        config: Config,
        model: GPTModel,
        store: ParamStore,
        requests: HookRequests,
    ) -> None:
        self._config, self._model, self._store = config, model, store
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
        """A copy of a whole logical tensor, the same in every layout. All ranks must call this."""
        if (spec := self._model.spec.parameters.get(name)) is None:
            raise KeyError(f"the model has no tensor {name!r}; `weight_names` lists them")
        dtype = torch.promote_types(self._model.dtype, torch.float32)
        whole = torch.zeros(spec.shape, dtype=dtype, device=self._model.parallel.device)
        for shard in self._store.sharded_weights(unique=True):
            if shard.name == name:
                whole[shard.window] = shard.tensor.detach()
        return self._model.parallel.world.all_reduce_(whole)

    def log_metric(self, name: str, value: float | Tensor) -> None:
        """Log a number to the line, the records, TensorBoard and W&B, from any of the ranks."""
        check_metric_name(name)
        if name in self._config.metric_names:
            raise ValueError(f"a block logs {name!r} already; choose another name")
        if isinstance(value, str):
            raise TypeError(f"the metric {name!r} must be a number, and is a str")
        self._requests.metrics[name] = float(value.item() if isinstance(value, Tensor) else value)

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
