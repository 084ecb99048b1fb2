"""The keys of a config.json that describe rotary positions, as transformers 4 and 5 spell them.

Version 4 has `rope_theta`, `partial_rotary_factor` and `rope_scaling`. Version 5 keeps them all in
`rope_parameters`, and still reads the older keys, so export writes those.
"""

from dataclasses import asdict, dataclass
from typing import Any

from megatron_lite.config import ModelConfig, RopeScaling, YarnScaling
from megatron_lite.formats.hf_keys import Key
from megatron_lite.formats.hf_reader import ConfigReader

ROPE_SCALING_FIELDS = ("rope_scaling", "rotary_seq_len_interpolation_factor", "yarn")
_ORIGINAL_LENGTH, _PERCENT = "original_max_position_embeddings", "partial_rotary_factor"


@dataclass(frozen=True)
class Rotary(Key):
    """`name` is the key of the base."""

    percent: str | None = None  # the key of the share of a head that turns, if it may be a part
    window_base: str | None = None  # the key of the base in windowed layers, if they have their own
    has_scaling: bool = True

    @property
    def fields(self) -> tuple[str, ...]:
        optional = {"rotary_percent": self.percent, "window_rotary_base": self.window_base}
        return ("rotary_base", *ROPE_SCALING_FIELDS, *(f for f, key in optional.items() if key))

    def read(self, config: ConfigReader, field: str, earlier: dict[str, Any]) -> Any:
        base = config.positive(self.name, config.defaults[self.name])
        if self.window_base:
            rope = config.nested("rope_parameters").nested("full_attention")
            base = rope.positive("rope_theta", base)
        if config.get("rope_scaling"):
            rope = config.nested("rope_scaling")
        elif not self.window_base:
            rope = config.nested("rope_parameters", config.defaults.get("rope_parameters"))
            if any(isinstance(each, dict) for each in rope.given.values()):
                raise config.refuse("rope_parameters", "all layers must share one set of settings")
        values = self._scaling(config, rope, earlier)
        values["rotary_base"] = rope.positive("rope_theta", base)
        values["rotary_percent"] = self._percent(config, rope)
        if self.name != "rope_theta":  # which transformers 4 prefers, and 5 does not read
            config.choice("rope_theta", base)
        if self.window_base:
            rope.choice("truncate", True)  # which transformers 4 reads here, and 5 does not
            base = config.positive(self.window_base, config.defaults[self.window_base])
            windowed = config.nested("rope_parameters").nested("sliding_attention")
            windowed.choice("rope_type", windowed.choice("type", "default"))
            base = windowed.positive("rope_theta", base)
            differs = base != values["rotary_base"] or any(values[f] for f in ROPE_SCALING_FIELDS)
            has_window = earlier["window_size"] is not None
            values["window_rotary_base"] = base if differs and has_window else None
        return values[field]

    def write(self, model: ModelConfig, field: str) -> dict[str, Any]:
        config: dict[str, Any] = {self.name: float(model.rotary_base)}
        if self.percent:
            config[self.percent] = float(model.rotary_percent)
        if self.window_base:
            config[self.window_base] = float(model.window_rotary_base or model.rotary_base)
        return config | {"rope_scaling": _written_scaling(model) if self.has_scaling else None}

    def _percent(self, config: ConfigReader, rope: ConfigReader) -> float:
        if not self.percent:
            config.choice(_PERCENT, 1)
            return float(rope.choice(_PERCENT, 1))
        percent = config.positive(self.percent, config.defaults.get(self.percent, 1.0))
        config.choice(_PERCENT, percent)  # GPT-NeoX has both names
        source, key = (config, self.percent) if rope.get(_PERCENT) is None else (rope, _PERCENT)
        if (percent := source.positive(key, percent)) > 1:
            raise source.refuse(key, "it must be 1 or less")
        return percent

    def _scaling(
        self, config: ConfigReader, rope: ConfigReader, earlier: dict[str, Any]
    ) -> dict[str, Any]:
        kinds = ("default", "linear", "llama3", "yarn") if self.has_scaling else ("default",)
        older = rope.get("type")
        kind = rope.choice("type" if older and not rope.get("rope_type") else "rope_type", *kinds)
        values: dict[str, Any] = dict.fromkeys(ROPE_SCALING_FIELDS)
        positions = earlier["max_position_embeddings"]
        if kind == "linear":
            values["rotary_seq_len_interpolation_factor"] = rope.positive("factor")
        if kind in ("llama3", "yarn"):
            original = rope.size(_ORIGINAL_LENGTH, positions)
            original = original if self.window_base else config.size(_ORIGINAL_LENGTH, original)
        if kind == "llama3":
            low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
            if high <= low:
                raise rope.refuse("high_freq_factor", "it must be above low_freq_factor")
            values["rope_scaling"] = RopeScaling(rope.positive("factor"), low, high, original)
        if kind == "yarn":
            values["yarn"] = _read_yarn(
                rope, rope.positive("factor", positions / original), original
            )
        return values


def _read_yarn(rope: ConfigReader, factor: float, original: int) -> YarnScaling | None:
    mscale, all_dim = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    gain = None if rope.get("attention_factor") is None else rope.positive("attention_factor")
    if all_dim and not mscale:  # transformers takes their ratio only if both are given
        gain = gain or YarnScaling(factor).gain(1)
    fast, slow = rope.number("beta_fast", 0) or 32.0, rope.number("beta_slow", 0) or 1.0
    if fast < slow:
        raise rope.refuse("beta_fast", "it must not be below beta_slow")
    rounds = bool(rope.choice("truncate", True, False))
    mscale = mscale if mscale and all_dim and not gain else 1.0
    yarn = YarnScaling(factor, original, fast, slow, mscale, all_dim, rounds, gain)
    return yarn if factor != 1 or gain else None


def _written_scaling(model: ModelConfig) -> dict[str, Any] | None:
    if model.rope_scaling:
        return {"rope_type": "llama3", **asdict(model.rope_scaling)}
    if factor := model.rotary_seq_len_interpolation_factor:
        return {"rope_type": "linear", "factor": float(factor)}
    if not (yarn := model.yarn):
        return None
    scaling = {"rope_type": "yarn", _ORIGINAL_LENGTH: yarn.original_max_position_embeddings}
    numbers = {"factor": yarn.factor, "beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow}
    if yarn.mscale_all_dim:
        numbers |= {"mscale": yarn.mscale, "mscale_all_dim": yarn.mscale_all_dim}
    if yarn.attention_factor:
        numbers["attention_factor"] = yarn.attention_factor
    scaling |= {key: float(value) for key, value in numbers.items()}
    return scaling | ({} if yarn.round_to_int else {"truncate": False})
