"""Checks and reports --freeze, whose shell patterns are matched against logical tensor names."""

import math
import re
from collections.abc import Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from itertools import groupby

from megatron_lite.config import Config
from megatron_lite.errors import ConfigError
from megatron_lite.spec.lora import describe_lora
from megatron_lite.spec.model import OUTPUT, WORD_EMBEDDING, ModelSpec, model_spec, spec_of

MAX_PATTERN_LENGTH = 500  # fnmatch takes quadratic time over unclosed brackets

_NUMERIC_RANGE = re.compile(r"\[(\d{2,9}-\d{1,9}|\d-\d{2,9})\]")


def check_freeze(config: Config) -> None:
    for pattern in config.training.freeze:
        spec, shown = model_spec(config.model, (), config.lora), f"--freeze {pattern[:100]!r}"
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise ConfigError(f"{shown}... is over {MAX_PATTERN_LENGTH} characters; shorten it.")
        if mistake := _NUMERIC_RANGE.search(pattern):
            raise ConfigError(
                f"{shown} has {mistake[0]}, which in a shell pattern is one digit and not a range "
                "of numbers; write layers 0 to 15, for example, as 'layers.?.*' 'layers.1[0-5].*'."
            )
        if any(fnmatchcase(name, pattern) for name in _all_names(spec)):
            continue
        names = [parameter.name for parameter in spec.tally]
        nearest = get_close_matches(pattern[:100], names, n=3, cutoff=0.3)
        examples = dict.fromkeys([*nearest, names[0], names[len(names) // 2], names[-1]])
        tied = f" The output layer is tied to {WORD_EMBEDDING}." * fnmatchcase(OUTPUT, pattern)
        raise ConfigError(
            f"{shown} matches no tensor.{tied} A pattern must match a whole name, such as "
            f"{', '.join(examples)}; quote it for the shell, as in 'layers.0.*'."
        )
    trains_some = config.training.freeze and not config.training.skip_train
    if trains_some and not any(p.trains for p in spec_of(config).tally):
        raise ConfigError(
            "--freeze matches every tensor, which leaves nothing to train; narrow the patterns, "
            "or only evaluate with --skip-train."
        )


def describe_frozen(config: Config) -> str:
    """The end of a line that counts the model's parameters. Empty if all of them train."""
    if config.lora:
        return describe_lora(config)
    if not config.training.freeze or config.training.skip_train:
        return ""
    spec = spec_of(config)
    frozen = {parameter: n for parameter, n in spec.tally.items() if not parameter.trains}
    size = sum(n * math.prod(parameter.shape) for parameter, n in frozen.items())
    by_state = groupby(range(len(spec.layers)), lambda number: spec.layers[number].trains)
    runs = [list(numbers) for trains, numbers in by_state if not trains]
    layers = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    whole = f" (all of layer{'s' * (not layers.isdecimal())} {layers})" if runs else ""
    return f"; {size:,} frozen, in {sum(frozen.values())} tensors{whole}"


def _all_names(spec: ModelSpec) -> Iterator[str]:
    """The keys of `spec.parameters`, in any order, without describing every expert."""
    for layer in spec.all_layers:
        yield from (parameter.name for parameter in layer.tally)
    yield from (parameter.name for parameter in spec.end_parameters(first=True, last=True))
    for moe in spec.moe_layers.values():
        for name in (parameter.name for parameter in moe.describe_expert(0).parameters):
            yield from (name.replace("experts.0", f"experts.{n}") for n in range(moe.num_experts))
