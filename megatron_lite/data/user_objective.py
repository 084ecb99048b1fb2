"""`Loss`, which users subclass, and the objective that runs one."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from megatron_lite.data.batch import NO_TARGET, MicroBatch
from megatron_lite.data.objective import Objective
from megatron_lite.errors import ConfigError, TrainingError
from megatron_lite.user_code import Extension, blaming, describe_value


class Loss:
    """Subclass this, and override either method or both.

    The loss of a batch is the sum of `token_weights * token_losses` over its targets, divided by
    their number.
    """

    def token_weights(self, tokens: Tensor, labels: Tensor) -> Tensor:
        """A weight for each position of one sample. A label of -100 is no target. On the CPU."""
        return torch.ones(len(labels))

    def token_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A loss for each row of `logits`, which is [targets, vocabulary], in fp32.

        The rows are any of the targets, so no row's loss may depend on another row.
        """
        return F.cross_entropy(logits, labels, reduction="none")


class UserObjective(Objective):
    """A `Loss`, or a function that stands for its `token_losses`."""

    metric_names = ("cross_entropy",)

    def __init__(self, extension: Extension) -> None:
        self._extension, loss = extension, extension.target
        with blaming(extension, ConfigError):
            loss = loss() if isinstance(loss, type) else loss
        self._weights, self._losses = (_override(loss, f"token_{x}") for x in ("weights", "losses"))
        if not (self._weights or self._losses or isinstance(loss, Loss)) and callable(loss):
            self._losses = loss
        if not (self._weights or self._losses):
            raise ConfigError(
                f"{extension} overrides neither token_weights nor token_losses; give a subclass of "
                "megatron_lite.Loss that does, or a function of the logits and the labels."
            )
        if isinstance(loss, torch.nn.Module) and any(p.requires_grad for p in loss.parameters()):
            raise ConfigError(
                f"{extension} has parameters, which nothing would train; put them in a block of "
                "--spec, or freeze them."
            )
        self.function_of_logits = self._losses_and_grad if self._losses else None

    def token_weights(self, batch: MicroBatch) -> NDArray[np.float64] | None:
        """It is asked about one sample at a time, so that packing cannot change its answer."""
        if self._weights is None:
            return None
        weights, what = np.zeros(len(batch.labels)), f"token_weights of {self._extension}"
        for start, stop in pairwise(accumulate(batch.sample_lengths, initial=0)):
            sample = (torch.tensor(ids[start:stop]) for ids in (batch.tokens, batch.labels))
            with blaming(what):
                own = self._weights(*sample)
                _check_shape(what, own, stop - start, "position")
                weights[start:stop] = torch.as_tensor(own).detach().to("cpu", torch.float64).numpy()
        if not np.isfinite(weights[batch.labels != NO_TARGET]).all():
            raise TrainingError(f"{what} returned a weight that is not finite.")
        return weights

    def metric_sums(self, losses_N: Tensor, labels_N: Tensor) -> Mapping[str, Tensor]:
        return {"cross_entropy": losses_N.sum(dtype=torch.float64)}

    def _losses_and_grad(
        self, logits_NV: Tensor, labels_N: Tensor, needs_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        assert self._losses is not None
        what, leaf_NV = f"token_losses of {self._extension}", logits_NV.detach()
        with blaming(what), torch.set_grad_enabled(needs_grad):
            # Copies, which it may overwrite.
            losses_N = self._losses(leaf_NV.requires_grad_(needs_grad).clone(), labels_N.clone())
            _check_shape(what, losses_N, len(labels_N), "row of the logits")
            if not needs_grad:
                return torch.as_tensor(losses_N), None
            return losses_N.detach(), torch.autograd.grad(losses_N.sum(), leaf_NV)[0]


def _override(loss: Any, name: str) -> Callable[[Tensor, Tensor], Any] | None:
    method = getattr(loss, name, None)
    return None if getattr(method, "__func__", None) is getattr(Loss, name) else method


def _check_shape(what: str, values: Any, length: int, unit: str) -> None:
    if tuple(getattr(values, "shape", (-1,))) != (length,):
        raise TrainingError(
            f"{what} returned {describe_value(values)}; it must return a tensor with one value for "
            f"each {unit}, of shape [{length}]."
        )
