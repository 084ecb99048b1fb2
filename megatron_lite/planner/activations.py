"""The bytes that one microbatch needs on one rank, counted from what the model's blocks keep.

Each term is a tensor of `model.blocks`, `model.loss` or the local kernels. Where a GPU and a CPU
differ it is because torch has a fused kernel on one and composes smaller ones on the other.
"""

import math
from collections.abc import Sequence

from megatron_lite.config import Config
from megatron_lite.spec.loss_chunks import loss_chunk_rows

BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Activations:
    def __init__(self, config: Config, on_gpu: bool) -> None:
        self.config, self.on_gpu = config, on_gpu
        self.model, self.layout = model, layout = config.model, config.layout
        self.size = BYTES[config.kernels.dtype]
        self.wide = max(4, self.size)
        self.tokens = config.training.micro_batch_size * config.training.seq_length // layout.cp
        self.groups = max(1, model.num_query_groups // layout.tp)
        self.selective = layout.recompute_granularity == "selective"

        # Elements of the hidden states inside and outside a tensor-parallel region, and so on.
        self.gathered = self.tokens * model.hidden_size
        self.hidden = self.gathered // (layout.tp if layout.sequence_parallel else 1)
        self.query = self.tokens * model.num_attention_heads // layout.tp * model.kv_channels
        self.key = self.tokens * self.groups * model.kv_channels
        self.ffn = self.tokens * model.ffn_hidden_size // layout.tp

    @property
    def message(self) -> int:
        """What passes between two stages."""
        return self.hidden * self.size

    def kept(self, layers: int, embedding: bool) -> int:
        """What a chunk keeps from its forward pass until its backward pass."""
        spans = self._recomputed_spans(layers)
        total = len(spans) * self.message + (layers - sum(spans)) * self._layer()
        if self.model.position_embedding_type == "rope":  # cosines and sines
            total += (
                int(self.tokens * self.model.kv_channels * self.model.rotary_percent) * self.wide
            )
        return total + (self._dropout_mask() if embedding else 0)

    def passing(self, layers: int, head: bool) -> int:
        """The most that a chunk needs, for a moment, beyond what is kept."""
        spans = self._recomputed_spans(layers)
        backward = self._layer_backward() if layers else 0
        if spans:
            # A recomputed span comes back whole, but only once the layers after it are freed.
            backward += max(0, max(spans) - (layers - sum(spans))) * self._layer()
        return max(backward, self._loss() if head else 0)

    def _recomputed_spans(self, layers: int) -> Sequence[int]:
        count = self.layout.recompute_num_layers
        if self.layout.recompute_granularity != "full":
            return ()
        if self.layout.recompute_method == "block":
            return [1] * min(count, layers)
        return [min(count, layers - first) for first in range(0, layers, count)]

    def _layer(self) -> int:
        # In each sublayer the norm keeps its input, the first linear the norm's output, and the
        # dropout its mask.
        residual = 2 * (2 * self.message + self._dropout_mask())
        gated = self.model.activation == "swiglu"
        mlp = (1 + gated + (not self.selective)) * self.ffn * self.size
        return residual + self._attention() + mlp

    def _attention(self) -> int:
        cp, query, key = self.layout.cp, self.query, self.key
        qkv = (query + 2 * key * math.lcm(self.groups, cp) // self.groups) * self.size
        total = query * self.size  # the input of the projection
        if self.selective:
            total += qkv
        elif self._attention_is_unfused():
            total += self._unfused_attention()
        else:
            # The kernel's own output is that input, unless that was reordered or joined from parts.
            packed = self.config.recipe.packs_samples or self.config.data.reset_attention_mask
            flash = self.on_gpu and self.size == 2
            copied = cp > 1 or (packed and not (flash and self.model.attention_dropout == 0))
            if self.on_gpu and not flash:  # the other fused kernel needs k and v for every head
                qkv = 3 * query * self.size
            total += qkv + copied * query * self.size
            total += query // self.model.kv_channels * self.wide  # each row's log-sum-exp
        if self.model.qk_layernorm:
            total += (query + key) * self.size
        return total

    def _attention_is_unfused(self) -> bool:
        return not self.on_gpu and self.model.attention_dropout > 0

    def _scores(self) -> int:
        return self.query // self.model.kv_channels * self.config.training.seq_length * self.wide

    def _unfused_attention(self) -> int:
        """Probabilities, the dropout's mask and their product; q, k and v for every query head."""
        return 3 * self._scores() + 3 * self.query * self.wide

    def _dropout_mask(self) -> int:
        return self.hidden if self.model.hidden_dropout else 0

    def _layer_backward(self) -> int:
        """The MLP's gradients, which come first, while all that the layer kept is still there."""
        # SwiGLU has the incoming gradient, one for each half, and the two joined.
        tensors = 5 if self.model.activation == "swiglu" else 2
        # By then the activation's output has been freed, if it was kept.
        mlp = (tensors - (not self.selective)) * self.ffn * self.size
        # A CPU widens both sides of the product that makes a weight's gradient.
        if not self.on_gpu and self.size < self.wide:
            mlp = max(mlp, self.ffn * self.size + (self.ffn + self.gathered) * self.wide)
        attention = 0
        if self._attention_is_unfused():
            attention = self._scores() + self.selective * self._unfused_attention()
        return max(mlp, attention) + (self.hidden + self.gathered) * self.size

    def _loss(self) -> int:
        vocabulary = self.model.padded_vocab_size // self.layout.tp
        logits = loss_chunk_rows(self.tokens, vocabulary, self.on_gpu) * vocabulary
        # The softmax needs no temporaries where it is compiled, or where a CPU need not widen it.
        compiled = self.on_gpu and not self.config.kernels.deterministic_mode
        in_place = not self.on_gpu and self.size == self.wide
        widened = 0 if compiled or in_place else 2 * logits * self.wide
        # The last layer's output, as the final norm keeps it; the loss's input, and its gradient.
        states = (self.hidden + 2 * self.gathered) * self.size
        return logits * self.size + widened + states
