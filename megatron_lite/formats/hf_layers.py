"""The keys of a config.json that say which layers have a window, RoPE or experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatron_lite.config import ModelConfig
from megatron_lite.formats.hf_keys import Key
from megatron_lite.formats.hf_reader import ConfigReader

WINDOW_FIELDS = ("window_size", "window_attn_skip_freq")
_LAYER_TYPES = ("full_attention", "sliding_attention")

# Whether a layer, counted from 0, has the window. It also gets the fields that were read earlier.
WindowRule = Callable[[ConfigReader, dict[str, Any], int], bool]


@dataclass(frozen=True)
class Window(Key):
    """A sliding window, whose size counts the query's own token."""

    switch: str | None = None
    rule: WindowRule | None = None  # for a config without `layer_types`; None is every layer
    has_layer_types: bool = True

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        is_on = config.flag(self.switch) if self.switch else True
        size = config.size(self.name) if config.get(self.name) and is_on else 0
        layers = range(earlier["num_layers"])
        if not self.has_layer_types or (types := config.get("layer_types")) is None:
            windowed = [not self.rule or self.rule(config, earlier, layer) for layer in layers]
        elif not isinstance(types, list) or len(types) != len(layers):
            raise config.refuse("layer_types", f"it must list {len(layers)} layers")
        elif others := [kind for kind in types if kind not in _LAYER_TYPES]:
            raise config.refuse("layer_types", f"there is no {others[0]!r:.40}")
        elif any(windowed := [kind == "sliding_attention" for kind in types]) and not size:
            raise config.refuse("layer_types", f"{self.name if is_on else self.switch} is not set")
        has_window = size and any(windowed)
        if field == "window_size":
            return size - 1 if has_window else None
        return tuple(map(int, windowed)) if has_window and not all(windowed) else ()

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        size = None if model.window_size is None else model.window_size + 1
        windowed = model.window_attn_skip_freq or (int(bool(size)),) * model.num_layers
        config: dict[str, Any] = {self.switch: bool(size)} if self.switch else {}
        if size or not (self.switch or self.rule):  # the others need a size even if it is idle
            config[self.name] = size
        if self.has_layer_types and (self.rule or model.window_attn_skip_freq):
            config["layer_types"] = [_LAYER_TYPES[kind] for kind in windowed]
        if size and self.rule in (last_layers, early_even_layers):  # for what reads no list
            config["max_window_layers"] = windowed.index(1)
        return config


def even_layers(config: ConfigReader, earlier: dict[str, Any], layer: int) -> bool:
    return layer % 2 == 0


def early_even_layers(config: ConfigReader, earlier: dict[str, Any], layer: int) -> bool:
    return layer % 2 == 0 and not last_layers(config, earlier, layer)


def last_layers(config: ConfigReader, earlier: dict[str, Any], layer: int) -> bool:
    return layer >= config.size("max_window_layers", 28, least=0)


def all_but_every_nth(config: ConfigReader, earlier: dict[str, Any], layer: int) -> bool:
    return (layer + 1) % config.size("sliding_window_pattern", 6) != 0


def layers_without_rope(config: ConfigReader, earlier: dict[str, Any], layer: int) -> bool:
    return bool(earlier["no_rope_freq"] and earlier["no_rope_freq"][layer])


@dataclass(frozen=True)
class RopeLayers(Key):
    """SmolLM3's: despite its name, the list has a 1 for each layer that has RoPE."""

    interval: str

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> tuple[int, ...]:
        count = earlier["num_layers"]
        if (has_rope := config.get(self.name)) is None:
            step = config.size(self.interval, 4)
            has_rope = [(layer + 1) % step != 0 for layer in range(count)]
        is_list = isinstance(has_rope, list) and all(entry in (0, 1) for entry in has_rope)
        if not is_list or len(has_rope) < count:
            raise config.refuse(self.name, f"it must list a 0 or 1 for each of {count} layers")
        return () if all(has_rope[:count]) else tuple(int(not each) for each in has_rope[:count])

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return {self.name: [1 - lacks for lacks in model.no_rope_freq or (0,) * model.num_layers]}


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
class FirstDenseLayers(Key):
    """DeepSeek's: this many dense layers come before those with experts."""

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> tuple[int, ...]:
        dense, count = config.size(self.name, least=0), earlier["num_layers"]
        if dense >= count:
            raise config.refuse(self.name, "no layer has experts")
        return (0,) * dense + (1,) * (count - dense) if dense else ()

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        return {self.name: (model.moe_layer_freq or (1,)).index(1)}
