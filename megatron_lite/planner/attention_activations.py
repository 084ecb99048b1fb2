"""The activation memory of core attention on one rank, which depends on the kernel that runs it."""

import math

from megatron_lite.config import Config
from megatron_lite.spec.core_attention import QUERY_BLOCK, CoreAttentionSpec


class CoreAttentionActivations:
    """Bytes of one layer's core attention. A GPU is assumed to have flash and flex attention."""

    def __init__(self, config: Config, core: CoreAttentionSpec, on_gpu: bool, size: int) -> None:
        model, layout, length = config.model, config.layout, config.training.seq_length
        self.config, self.on_gpu, self.size, self.wide = config, on_gpu, size, max(4, size)
        self.core = core = core.up_to(length)
        self.recomputes = layout.recomputes("core_attn")
        # Under CP a rank has all of the tokens, and a share of the heads.
        self.tokens = config.micro_batch_size * config.sample_length
        self.heads = model.num_attention_heads // layout.tp // layout.cp
        groups = math.lcm(max(1, model.num_query_groups // layout.tp), layout.cp) // layout.cp
        self.rows, self.kv_rows = self.tokens * self.heads, self.tokens * groups
        self.query, self.out = self.rows * core.head_dim, self.rows * core.v_head_dim
        self.kv = self.kv_rows * (core.head_dim + core.v_head_dim)

        self.flash = on_gpu and size == 2 and not (core.has_sinks or core.softcap)
        flex = on_gpu and not (core.dropout or config.kernels.deterministic_mode)
        self.blockwise = bool(core.options) and not (self.flash or flex)
        self.unfused = not on_gpu and core.dropout > 0 and not core.options

    def saved(self) -> int:
        """Bytes saved for backward, including the output, which the next operation keeps."""
        if self.recomputes or self.blockwise:
            return (self.query + self.kv + self.out) * self.size
        return self.out * self.size + (self._unfused() if self.unfused else self._fused())

    def transient(self, freed: int) -> int:
        """The most that backward needs, less any of the `freed` bytes that the MLP had kept."""
        if self.unfused:
            return self._scores() + self.recomputes * self._unfused()
        if not self.blockwise:
            return 0
        # Scores, probabilities and their gradient; the cap's slope; what dropout keeps.
        blocks = 3 + bool(self.core.softcap) + bool(self.core.dropout)
        return (blocks * self._block() + 2 * self.kv) * self.wide + self.query * self.size - freed

    def forward_only(self) -> int:
        """Peak bytes with no backward pass, or 0: only blockwise attention can exceed the MLP."""
        if not self.blockwise:
            return 0
        # A block's scores and probabilities, and the probabilities of the block before.
        return (3 * self._block() + self.kv) * self.wide + self.saved()

    def _block(self) -> int:
        """The scores of a block of queries, in elements."""
        core, length = self.core, self.config.training.seq_length
        whole = length + QUERY_BLOCK * bool(length % QUERY_BLOCK)  # a block can span two samples
        keys = min(whole if core.window is None else QUERY_BLOCK + core.window, self.tokens)
        return self.heads * min(QUERY_BLOCK, self.tokens) * keys

    def _fused(self) -> int:
        config, core = self.config, self.core
        # The kernel's own output is the one kept, unless that was reordered or joined from parts.
        packed = config.recipe.packs_samples or config.data.reset_attention_mask
        copied = config.layout.cp > 1 or (packed and not self.flash)
        qkv, out = self.query + self.kv, self.out
        if self.flash:  # it has one head size, to which the narrower heads are padded
            padded = max(core.head_dim, core.v_head_dim)
            qkv, out = (self.rows + 2 * self.kv_rows) * padded, self.rows * padded
            copied |= padded > core.v_head_dim
        elif core.options:  # flex attention, whose output is scaled for any sinks
            copied = config.layout.cp > 1 or core.has_sinks
        elif self.on_gpu:  # the other fused kernel needs k and v for every head
            qkv = 3 * self.query
        return (qkv + copied * out) * self.size + self.rows * self.wide  # each row's log-sum-exp

    def _scores(self) -> int:
        return self.rows * self.config.training.seq_length * self.wide

    def _unfused(self) -> int:
        """Probabilities, the dropout's mask and their product; q, k and v for every query head."""
        return 3 * self._scores() + 3 * self.query * self.wide
