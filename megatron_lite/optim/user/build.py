"""Calls the user's optimizer class or function with parameter groups, and checks its result."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.spec.tensors import ParamSpec
from megatron_lite.user_code import blaming, describe_value

Named = tuple[ParamSpec, Tensor]
"""A logical tensor, and all or a rectangular part of its values."""


def peak_weight_decay(config: Config) -> float:
    return max(config.schedule.start_weight_decay, config.schedule.end_weight_decay)


def peak_lr(config: Config, is_embedding: bool) -> float:
    decoupled = config.schedule.decoupled_lr
    return decoupled if is_embedding and decoupled is not None else config.schedule.lr


def build_optimizers(config: Config, tensors: Sequence[Named]) -> list[torch.optim.Optimizer]:
    """The user's optimizer or list of them, which must hold each of the tensors once."""
    extension = config.extensions.optimizer
    assert extension is not None
    if not tensors:  # as on a stage that is frozen
        return []
    alike: dict[tuple[float, float], list[Named]] = defaultdict(list)
    for spec, tensor in tensors:
        decays = spec.has_weight_decay(config.optimizer)
        rates = peak_lr(config, spec.has_decoupled_lr), decays * peak_weight_decay(config)
        alike[rates].append((spec, tensor))
    groups = [
        {
            "params": [tensor for _, tensor in members],
            "param_names": [spec.name for spec, _ in members],
            "lr": lr,
            "weight_decay": weight_decay,
        }
        for (lr, weight_decay), members in alike.items()
    ]
    if isinstance(extension.target, torch.optim.Optimizer):
        raise ConfigError(f"{extension} is built already; give its class, or a function of groups.")
    with blaming(extension, ConfigError):
        result = extension.target(groups)
    optimizers = list(result) if isinstance(result, list | tuple) else [result]
    if not all(isinstance(each, torch.optim.Optimizer) for each in optimizers):
        raise ConfigError(
            f"{extension} returned {describe_value(result)}; given a list of parameter groups, it "
            "must return a torch.optim.Optimizer, or a list of them."
        )
    held = Counter(p for each in optimizers for group in each.param_groups for p in group["params"])
    for spec, tensor in tensors:
        if (count := held[tensor]) != 1:
            raise ConfigError(
                f"{extension} holds {spec.name} {count} times; it must hold each parameter that it "
                "is given once. --freeze leaves tensors out of training."
            )
    return optimizers


def unused_settings(config: Config, optimizer: torch.optim.Optimizer) -> Iterator[str]:
    """Warnings of a rate that the user gave, in a flag or in code, and that does not count."""
    extension, signature = config.extensions.optimizer, inspect.signature(type(optimizer).__init__)
    if peak_weight_decay(config) and "weight_decay" not in optimizer.defaults:
        yield f"{extension} has no weight_decay, so --weight-decay has no effect"
    for key, flag in (("lr", "--lr"), ("weight_decay", "--weight-decay")):
        value, parameter = optimizer.defaults.get(key), signature.parameters.get(key)
        is_given = parameter is not None and value != parameter.default
        if is_given and all(group.get(key) != value for group in optimizer.param_groups):
            yield f"the {key}={value} of {extension} has no effect: {flag} sets each group's"
