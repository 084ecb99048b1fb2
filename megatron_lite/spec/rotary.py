"""Which layers have rotary position embeddings (RoPE), and of what kind."""

from dataclasses import dataclass

from megatron_lite.config import ModelConfig, RopeScaling, YarnScaling
from megatron_lite.spec.core_attention import layer_window


@dataclass(frozen=True)
class RotarySpec:
    """Layers with equal specs share one table of cosines and sines."""

    channels: int  # those of a head that are rotated
    base: float
    interpolation_factor: float | None = None
    llama_scaling: RopeScaling | None = None
    yarn: YarnScaling | None = None

    @property
    def amplitude(self) -> float:
        """YaRN's factor on the cosines and sines."""
        if (yarn := self.yarn) is None:
            return 1.0
        ratio = yarn.gain(yarn.mscale) / yarn.gain(yarn.mscale_all_dim)
        return ratio if yarn.attention_factor is None else yarn.attention_factor


def rotary_spec(model: ModelConfig, number: int) -> RotarySpec | None:
    """A number past the last layer's, as an MTP depth may have, stands for the last layer."""
    number = min(number, model.num_layers - 1)
    if not has_rope(model) or (model.no_rope_freq and model.no_rope_freq[number]):
        return None
    channels = rotary_channels(model)
    if model.window_rotary_base and layer_window(model, number) is not None:
        return RotarySpec(channels, model.window_rotary_base)
    interpolation = model.rotary_seq_len_interpolation_factor
    return RotarySpec(channels, model.rotary_base, interpolation, model.rope_scaling, model.yarn)


def has_rope(model: ModelConfig) -> bool:
    """As in Megatron, multi-latent attention rotates whatever --position-embedding-type says."""
    return model.position_embedding_type == "rope" or model.multi_latent_attention


def rotary_channels(model: ModelConfig) -> int:
    head = model.qk_pos_emb_head_dim if model.multi_latent_attention else model.kv_channels
    return int(head * model.rotary_percent)
