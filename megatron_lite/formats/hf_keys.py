"""How a config.json spells our model options. Each kind of key can be both read and written."""

from dataclasses import asdict, dataclass, replace
from typing import Any, get_type_hints

from megatron_lite.config import ModelConfig, RopeScaling
from megatron_lite.errors import ConfigError

MAX_LAYERS = 10_000
ROPE_SCALING_FIELDS = ("rope_scaling", "rotary_seq_len_interpolation_factor")

_FIELD_TYPES = get_type_hints(ModelConfig)
_LIMITS = {"num_layers": MAX_LAYERS, "hidden_dropout": 1, "attention_dropout": 1}


@dataclass(frozen=True)
class ConfigReader:
    """Type-checked access to a config.json. Every error names the key and its value."""

    given: dict[str, Any]
    location: str
    defaults: dict[str, Any]  # what transformers assumes for absent keys

    def size(self, key: str, default: int | None = None, limit: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= limit:
            raise self.refuse(key, f"it must be a whole number from 1 to {limit}")
        return value

    def number(self, key: str, default: float | None = None, below: float = 1e30) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < below:
            raise self.refuse(key, f"it must be a number from 0 to below {below:g}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        if not (value := self.number(key, default)):
            raise self.refuse(key, "it must be above 0")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.choice(key, False, True))

    def choice(self, key: str, *supported: Any) -> Any:
        """The first of the supported values is the default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise self.refuse(key, f"supported: {', '.join(map(repr, supported))}")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """`default` stands in for a null, and for an absent key of which nothing is assumed."""
        value = self.given.get(key, self.defaults.get(key))
        return default if value is None else value

    def refuse(self, key: str, reason: str) -> ConfigError:
        values = self.defaults | self.given
        what = f"= {values[key]!r:.80} is not supported" if key in values else "is absent"
        return ConfigError(f"config.json of {self.location}: {key} {what} ({reason}).")


@dataclass(frozen=True)
class Key:
    """A key that holds a field's value as it is. Subclasses convert it."""

    name: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        """`earlier` has the fields before this one in the family's table."""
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
    """One of several words. The first is the default, and export writes the first match."""

    ours: dict[str, str]  # by config.json's word

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> str:
        return self.ours[config.choice(self.name, *self.ours)]

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        value = getattr(model, field)
        return {self.name: next((word for word, ours in self.ours.items() if ours == value), None)}


@dataclass(frozen=True)
class SparseLayers(Key):
    """Qwen's: every Nth layer has experts, counted from 1, unless a list names it as dense."""

    dense_layers: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> tuple[int, ...]:
        step, dense = config.size(self.name, 1), config.get(self.dense_layers, [])
        if not isinstance(dense, list) or any(type(layer) is not int for layer in dense):
            raise config.refuse(self.dense_layers, "it must be a list of layer numbers")
        sparse = set(range(step - 1, earlier["num_layers"], step)) - set(dense)
        if not sparse:
            raise config.refuse(self.dense_layers if dense else self.name, "no layer has experts")
        pattern = tuple(int(layer in sparse) for layer in range(earlier["num_layers"]))
        return () if all(pattern) else pattern

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        dense = [layer for layer, is_sparse in enumerate(model.moe_layer_freq) if not is_sparse]
        return {self.name: 1, self.dense_layers: dense}


@dataclass(frozen=True)
class Rotary(Key):
    """transformers 5 keeps in `rope_parameters` what was `rope_theta` and `rope_scaling`."""

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        nested = config.get(key) or {}
        if not isinstance(nested, dict) or any(isinstance(each, dict) for each in nested.values()):
            raise config.refuse(key, "all layers must share one set of rotary settings")
        rope = replace(config, given=config.given | {"rope_type": nested.get("type")} | nested)
        rope.choice("partial_rotary_factor", 1.0)
        values: dict[str, Any] = dict.fromkeys(ROPE_SCALING_FIELDS)
        values["rotary_base"] = rope.positive("rope_theta", config.defaults.get("rope_theta", 1e4))
        kind = rope.choice("rope_type", "default", "linear", "llama3")
        if kind == "linear":
            values["rotary_seq_len_interpolation_factor"] = rope.positive("factor")
        if kind == "llama3":
            if rope.positive("high_freq_factor") <= rope.positive("low_freq_factor"):
                raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
            values["rope_scaling"] = RopeScaling(
                rope.positive("factor"),
                rope.positive("low_freq_factor"),
                rope.positive("high_freq_factor"),
                rope.size("original_max_position_embeddings", earlier["max_position_embeddings"]),
            )
        return values[field]

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        if field not in ROPE_SCALING_FIELDS:
            return super().write(model, field)
        if model.rope_scaling:
            return {self.name: {"rope_type": "llama3", **asdict(model.rope_scaling)}}
        factor = model.rotary_seq_len_interpolation_factor
        return {self.name: {"rope_type": "linear", "factor": float(factor)} if factor else None}
