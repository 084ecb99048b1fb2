"""How a config.json spells our model options. Each kind of key can be both read and written.

A key writes as much of a value as it can hold. Export reads the key back to see if that was all.
"""

import math
from dataclasses import dataclass
from typing import Any, get_type_hints

from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_reader import ConfigReader

MAX_LAYERS = 10_000
GROUP_FIELDS = ("moe_router_num_groups", "moe_router_group_topk", "moe_router_group_score_topk")

_FIELD_TYPES = get_type_hints(ModelConfig)
_LIMITS = {"num_layers": MAX_LAYERS, "hidden_dropout": 1, "attention_dropout": 1}


@dataclass(frozen=True)
class Key:
    """A key that holds a field's value as it is. Subclasses convert it."""

    name: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        """The field's value. `earlier` has the fields before it in the family's table."""
        kind, default = _FIELD_TYPES[field], config.defaults.get(self.name)
        if kind is bool:
            return config.flag(self.name)
        if kind is float:
            return config.number(self.name, default, _LIMITS.get(field, 1e30))
        default = derived_sizes(earlier).get(field) if default is None else default
        return config.size(self.name, default, _LIMITS.get(field, 2**31))

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        value = getattr(model, field)
        return {self.name: float(value) if _FIELD_TYPES[field] is float else value}


def derived_sizes(fields: dict[str, Any]) -> dict[str, Any]:
    """The sizes that follow from the hidden size and the heads, unless a key gives others."""
    if not {"hidden_size", "num_attention_heads"} <= fields.keys():
        return {}
    hidden, heads = fields["hidden_size"], fields["num_attention_heads"]
    return {"num_query_groups": heads, "kv_channels": hidden // heads}


@dataclass(frozen=True)
class Width(Key):
    """A size that by default is a multiple of the hidden size."""

    multiple: int

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> int:
        return config.size(self.name, self.multiple * earlier["hidden_size"])


@dataclass(frozen=True)
class Negated(Key):
    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> bool:
        return not config.flag(self.name)

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return {self.name: not getattr(model, field)}


@dataclass(frozen=True)
class Aliased(Key):
    """A key that transformers also reads, and may write, under another name."""

    alias: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        names = [name for name in (self.name, self.alias) if name in config.given] or [self.name]
        first, *others = (Key(name).read(config, field, earlier) for name in names)
        if others and others != [first]:
            raise config.refuse(self.alias, f"it must equal {self.name}, its other name")
        return first


@dataclass(frozen=True)
class Repeated(Key):
    """A key that export writes again under an old name, which only other programs still read."""

    old_name: str

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return super().write(model, field) | Key(self.old_name).write(model, field)


@dataclass(frozen=True)
class Paired(Key):
    """Two keys for which we have one setting."""

    second: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        value = super().read(config, field, earlier)
        if Key(self.second).read(config, field, earlier) != value:
            raise config.refuse(self.second, f"it must equal {self.name}, as we have one for both")
        return value

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return super().write(model, field) | Key(self.second).write(model, field)


@dataclass(frozen=True)
class Named(Key):
    """One of several words. Export writes the first match."""

    ours: dict[str, str]  # by config.json's word

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> str:
        return self.ours[config.choice(self.name, config.defaults[self.name], *self.ours)]

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        value = getattr(model, field)
        return {self.name: next((word for word, ours in self.ours.items() if ours == value), "")}


@dataclass(frozen=True)
class Positive(Key):
    """A factor or a limit. `neutral` is the value that has no effect, for which we store None."""

    neutral: float | None = None

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> float | None:
        value = config.positive(self.name, config.defaults[self.name])
        return None if value == self.neutral else value

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        value = getattr(model, field) or self.neutral
        return {self.name: value and float(value)}


@dataclass(frozen=True)
class Nullable(Key):
    """A key whose null switches an option off."""

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> float | None:
        if config.get(self.name) is None:
            return None
        is_size = _FIELD_TYPES[field] == int | None
        return config.size(self.name) if is_size else config.positive(self.name)


@dataclass(frozen=True)
class SoftmaxScale(Key):
    """The scale of attention's scores. Gemma stores a whole number, whose inverse root it is."""

    inverse_root: bool = False

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> float | None:
        scale = config.positive(self.name, config.defaults[self.name])
        scale = scale**-0.5 if self.inverse_root else scale
        return None if math.isclose(scale, earlier["kv_channels"] ** -0.5) else scale

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        scale = model.softmax_scale or model.kv_channels**-0.5
        return {self.name: round(scale**-2) if self.inverse_root else scale}


@dataclass(frozen=True)
class SharedExperts(Key):
    """DeepSeek's count of shared experts, which together are one wide MLP."""

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> int | None:
        return config.size(self.name, least=0) * earlier["moe_ffn_hidden_size"] or None

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return {self.name: (getattr(model, field) or 0) // model.moe_ffn_hidden_size}


@dataclass(frozen=True)
class ExpertGroups(Key):
    """DeepSeek's group-limited routing, which scores a group by its best two experts."""

    chosen: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> int | None:
        groups, experts = config.size(self.name), earlier["num_experts"]
        chosen, k = config.size(self.chosen, limit=groups), earlier["moe_router_topk"]
        if experts % groups or experts < 2 * groups:
            raise config.refuse(
                self.name, f"it must cut {experts} experts into groups of 2 or more"
            )
        if chosen == groups:  # no expert is ruled out
            return None
        if chosen * experts // groups < k:
            raise config.refuse(self.chosen, f"those groups must hold a token's {k} experts")
        return (groups, chosen, None if k // chosen == 2 else 2)[GROUP_FIELDS.index(field)]

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        groups, chosen = model.moe_router_num_groups, model.moe_router_group_topk
        return {self.name: groups or 1, self.chosen: chosen or 1}
