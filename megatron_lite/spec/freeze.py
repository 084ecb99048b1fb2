"""Checks and reports --freeze, whose shell patterns are matched against logical tensor names."""

import math
from difflib import get_close_matches
from fnmatch import fnmatchcase

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.spec.model import spec_of


def check_freeze(config: Config) -> None:
    if not config.training.freeze:
        return
    spec = spec_of(config)
    names = list(spec.parameters)
    for pattern in config.training.freeze:
        if not any(fnmatchcase(name, pattern) for name in names):
            nearest = get_close_matches(pattern[:100], names, n=3, cutoff=0.3)
            examples = dict.fromkeys(
                [*nearest, names[0], spec.layers[-1].mlp.up.weight.name, names[-1]]
            )
            raise ConfigError(
                f"--freeze {pattern[:100]!r} matches no tensor. A pattern must match a whole name, "
                f"such as {', '.join(examples)}; quote it for the shell, as in 'layers.0.*'."
            )
    if len(spec.frozen) == len(names) and not config.training.skip_train:
        raise ConfigError(
            "--freeze matches every tensor, which leaves nothing to train; narrow the patterns, "
            "or only evaluate with --skip-train."
        )


def describe_frozen(config: Config) -> str:
    """The end of a line that counts the model's parameters. Empty if none is frozen."""
    frozen = [p.shape for p in spec_of(config).parameters.values() if not p.trains]
    return f"; {sum(map(math.prod, frozen)):,} frozen, in {len(frozen)} tensors" if frozen else ""
