"""The activation memory of multi-latent attention on one rank, around its core attention."""

from megatron_lite.planner.attention_activations import CoreAttentionActivations
from megatron_lite.spec.latent_attention import LatentAttentionSpec


class LatentActivations:
    """Bytes of one layer's MLA, whose heads together are several times the hidden size."""

    def __init__(self, spec: LatentAttentionSpec, core: CoreAttentionActivations) -> None:
        layout = core.config.layout
        self.core, self.recomputes = core, layout.recomputes("mla_up_proj")
        core.recomputes &= not self.recomputes
        own_tokens = core.tokens // layout.cp // (layout.tp if layout.sequence_parallel else 1)
        width = sum(linear.weight.shape[0] for linear in spec.down)
        width += sum(norm.weight.shape[0] for norm in (spec.q_norm, spec.kv_norm) if norm)
        self.latents = own_tokens * width * core.size  # before and after their norms
        self.qkv, self.out = (core.query + core.kv) * core.size, core.out * core.size

    def saved(self) -> int:
        return self.latents + (self.out if self.recomputes else self.core.saved())

    def transient(self, freed: int) -> int:
        """The gradients of q, k, v and the output, less the `freed` bytes that the MLP had kept."""
        backward = max(self.qkv - freed, self.core.transient(freed))
        if not self.core.blockwise:  # which has freed its output by then
            backward += self.out
        return backward + self.recomputes * (self.core.saved() - self.out)

    def forward(self) -> int:
        """The up projections' outputs and the heads joined from them, or later the kernel's own."""
        return self.latents + max(2 * self.qkv, self.out + self.core.transient(freed=0))
