"""What a layer's core attention computes: all that the choice of its kernel depends on."""

from dataclasses import dataclass, replace
from typing import Self

from megatron_lite.config import ModelConfig

QUERY_BLOCK = 128  # the queries whose scores blockwise attention holds at one time


@dataclass(frozen=True)
class CoreAttentionSpec:
    """Causal `softmax(q @ k.T * scale) @ v`, and its options."""

    head_dim: int  # of a query and a key
    v_head_dim: int
    dropout: float = 0.0
    scale: float | None = None  # None: one over the root of `head_dim`
    window: int | None = None  # query i sees keys i - window to i
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    has_sinks: bool = False  # each head has one more logit in its softmax, with no value

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale is None else self.scale

    @property
    def kernel_scale(self) -> float | None:
        """The scale to pass a kernel, or None for its default, which padded keys would change."""
        return self.softmax_scale if self.v_head_dim > self.head_dim else self.scale

    @property
    def options(self) -> tuple[str, ...]:
        """The options in use that SDPA's fused kernels lack, as the start-up line names them."""
        used = {
            "a window": self.window is not None,
            "sinks": self.has_sinks,
            "a soft cap": self.softcap is not None,
            "unequal head sizes": self.v_head_dim != self.head_dim,
        }
        return tuple(name for name, is_used in used.items() if is_used)

    @property
    def title(self) -> str:
        return f"attention with {' and '.join(self.options)}" if self.options else "attention"

    def up_to(self, length: int) -> Self:
        """The same for sequences of at most this length: without a window that hides no key."""
        hides_keys = self.window is not None and length > self.window + 1
        return self if hides_keys else replace(self, window=None)


def layer_window(model: ModelConfig, number: int) -> int | None:
    """A number past the last layer's, as an MTP depth may have, stands for the last layer."""
    pattern = model.window_attn_skip_freq
    return model.window_size if not pattern or pattern[min(number, len(pattern) - 1)] else None


def core_attention_spec(model: ModelConfig, number: int) -> CoreAttentionSpec:
    is_latent, scale, yarn = model.multi_latent_attention, model.softmax_scale, model.yarn
    if is_latent and scale is None and yarn:
        scale = yarn.gain(yarn.mscale_all_dim) ** 2 * model.kv_channels**-0.5
    return CoreAttentionSpec(
        model.kv_channels,
        model.v_head_dim if is_latent else model.kv_channels,
        model.attention_dropout,
        scale,
        layer_window(model, number),
        model.attn_logit_softcapping,
        model.softmax_type != "vanilla",
    )
