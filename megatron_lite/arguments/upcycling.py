"""Derives the sparse model that --moe-use-upcycling makes of a dense checkpoint.

Its `ffn_hidden_size` is the dense MLP's width, and the granularity is that over an expert's.
"""

from dataclasses import replace

from megatron_lite.arguments.flag import Flags
from megatron_lite.arguments.inherited import InheritedSettings
from megatron_lite.arguments.model import model_from_flags, model_from_pretrained
from megatron_lite.arguments.moe import check_moe, moe_fields
from megatron_lite.arguments.table import EXPERTS
from megatron_lite.config import ModelConfig
from megatron_lite.errors import ConfigError
from megatron_lite.spec.layout_checks import divisors, one_of

_UPCYCLING, _GRANULARITY = "--moe-use-upcycling", "--moe-upcycling-granularity"
_DENSE_WIDTH, _EXPERT_WIDTH = "--ffn-hidden-size", "--moe-ffn-hidden-size"


def upcycled_model(flags: Flags, inherited: InheritedSettings | None) -> ModelConfig:
    """The sparse model. A rerun inherits from its own checkpoint, and gets the same model."""
    if not flags.num_experts:
        raise ConfigError(f"{_UPCYCLING} needs --num-experts, the experts that each MLP becomes.")
    if not (flags.load or flags.pretrained_checkpoint):
        raise ConfigError(
            f"{_UPCYCLING} needs a dense model to read; add --load or --pretrained-checkpoint."
        )
    dense = _inherited_dense(flags, inherited) if inherited else _dense_from_flags(flags)
    width = _expert_width(flags, dense.ffn_hidden_size)
    fields = moe_fields(flags, dense.num_layers, width)
    model = replace(dense, num_experts=flags.num_experts, **fields)
    check_moe(model)
    slices = dense.ffn_hidden_size // width
    if model.num_experts % slices:
        raise ConfigError(
            f"{_UPCYCLING} cuts each MLP into {slices} slices, and needs as many copies of each; "
            f"give --num-experts {model.num_experts + -model.num_experts % slices}."
        )
    if model.moe_router_topk % slices:
        flags.notes.append(
            f"WARNING: --moe-router-topk {model.moe_router_topk} is no multiple of the {slices} "
            "slices of each MLP, so the upcycled model starts further from the dense one"
        )
    return model


def _dense_from_flags(flags: Flags) -> ModelConfig:
    """The dense model. As in Megatron, --ffn-hidden-size is by default an expert's width."""
    dense = model_from_flags(flags.without(*(flag.name for flag in EXPERTS)))
    if flags.moe_ffn_hidden_size in (None, dense.ffn_hidden_size):
        slices = flags.moe_upcycling_granularity or 1
        return replace(dense, ffn_hidden_size=slices * dense.ffn_hidden_size)
    return dense


def _inherited_dense(flags: Flags, inherited: InheritedSettings) -> ModelConfig:
    if inherited.model.num_experts and not inherited.is_resumed:
        raise ConfigError(f"{inherited.source} has experts already; leave out {_UPCYCLING}.")
    others = flags.without(_DENSE_WIDTH, *(flag.name for flag in EXPERTS))
    return model_from_pretrained(others, inherited.model.without_experts(), inherited.source)


def _expert_width(flags: Flags, dense: int) -> int:
    """An expert's width, on which all the given flags must agree."""
    meant = {name: flags.given[name] for name in flags.present(_EXPERT_WIDTH, _DENSE_WIDTH)}
    if meant.get(_DENSE_WIDTH) == dense:
        del meant[_DENSE_WIDTH]
    if slices := flags.moe_upcycling_granularity:
        meant[_GRANULARITY] = dense / slices
    widths = set(meant.values()) or {dense}
    if len(widths) > 1 or (width := widths.pop()) not in divisors(dense):
        counts = [n for n in divisors(dense) if flags.num_experts % n == 0]
        raise ConfigError(
            f"the dense MLP, of width {dense}, cannot be cut into equal experts by "
            f"{' and '.join(map(flags.as_typed, meant))}; give only {_GRANULARITY}, as "
            f"{one_of(counts)}."
        )
    return int(width)
