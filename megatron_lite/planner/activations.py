"""The activation memory of one microbatch on one rank.

Each term is a tensor that the model's layers, the fused loss or the local kernels allocate. A GPU
and a CPU differ where one has a fused kernel and the other composes smaller ones. A GPU is taken to
have Triton and `torch.compile`.
"""

import math
from collections.abc import Sequence

from megatron_lite.config import Config
from megatron_lite.spec.kernel_limits import max_add_norm_width
from megatron_lite.spec.loss_chunks import loss_chunk_rows
from megatron_lite.spec.model import LayerSpec, MlpSpec
from megatron_lite.spec.stages import recompute_blocks

BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Activations:
    def __init__(self, config: Config, on_gpu: bool) -> None:
        self.config, self.on_gpu = config, on_gpu
        self.model, self.layout = model, layout = config.model, config.layout
        self.size = BYTES[config.kernels.dtype]
        self.wide = max(4, self.size)
        self.tokens = config.micro_batch_size * config.training.seq_length // layout.cp
        self.groups = max(1, model.num_query_groups // layout.tp)
        self.selective = layout.recompute_granularity == "selective"

        # Elements of the hidden states inside and outside a tensor-parallel region, and so on.
        self.gathered = self.tokens * model.hidden_size
        self.hidden = self.gathered // (layout.tp if layout.sequence_parallel else 1)
        self.query = self.tokens * model.num_attention_heads // layout.tp * model.kv_channels
        self.key = self.tokens * self.groups * model.kv_channels
        self.ffn = self.tokens * model.ffn_hidden_size // layout.tp
        self.hidden_bytes = self.hidden * self.size  # also the size of a message between stages
        self._trained_layer = self._saved_by_trained_layer()

    def saved(self, layers: Sequence[LayerSpec], embedding: bool) -> int:
        """What a model chunk saves in its forward pass for its backward pass."""
        total = sum(self.hidden_bytes if again else size for size, again in self._blocks(layers))
        if self.model.position_embedding_type == "rope":  # cosines and sines
            total += (
                int(self.tokens * self.model.kv_channels * self.model.rotary_percent) * self.wide
            )
        return total + (self._dropout_mask() if embedding else 0)

    def transient(self, layers: Sequence[LayerSpec], head: bool) -> int:
        """The most that a chunk needs, for a moment, beyond what is saved."""
        blocks = [] if self.config.training.skip_train else self._blocks(layers)
        peak = self._layer_backward() if blocks else self._layer_forward() if layers else 0
        # A recomputed block comes back whole, but only once the layers after it are freed.
        recomputed = max((size for size, again in blocks if again), default=0)
        peak += max(0, recomputed - sum(size for size, again in blocks if not again))
        return max(peak, self._loss() if head else 0)

    def _blocks(self, layers: Sequence[LayerSpec]) -> list[tuple[int, bool]]:
        """For each block that has a backward pass: what it saves, and whether it is recomputed."""
        sizes = [self._saved_by(layer) for layer in layers]
        blocks = recompute_blocks(len(layers), self.layout)
        return [(size, again) for within, again in blocks if (size := sum(sizes[within]))]

    def _saved_by(self, layer: LayerSpec) -> int:
        if not self.config.training.freeze:
            return self._trained_layer
        if not (layer.needs_dgrad or layer.trains):
            return 0
        # A linear layer saves its input only for its weight's gradient.
        attention, mlp = layer.attention, layer.mlp
        if not isinstance(mlp, MlpSpec):
            return self._trained_layer
        inputs = {
            (attention.q, attention.k, attention.v): self.hidden_bytes,
            mlp.fc1: self.hidden_bytes,
            (mlp.down,): 0 if self.selective else self.ffn * self.size,
        }
        unsaved = (n for linears, n in inputs.items() if not any(s.weight.trains for s in linears))
        return self._trained_layer - sum(unsaved)

    def _saved_by_trained_layer(self) -> int:
        # In each sublayer the norm keeps its input, the first linear the norm's output, and the
        # dropout any mask.
        residual = 2 * (2 * self.hidden_bytes + self._dropout_mask())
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
            copied = cp > 1 or (packed and not flash)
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
        """The fused kernel keeps none: its backward draws the mask again."""
        fused = self.on_gpu and self.model.hidden_size <= max_add_norm_width(self.model, self.size)
        return self.hidden if self.model.hidden_dropout and not fused else 0

    def _layer_forward(self) -> int:
        """With no backward pass: the residual stream, the last update, and the MLP's tensors."""
        tensors = 4 if self.model.activation == "swiglu" else 2
        return tensors * self.ffn * self.size + 4 * self.hidden_bytes

    def _layer_backward(self) -> int:
        """The MLP's gradients, which come first, while all that the layer kept is still there."""
        # SwiGLU has the incoming gradient and the two halves' joined. Uncompiled, each half's too.
        compiled = self.on_gpu and not self.config.kernels.deterministic_mode
        tensors = (3 if compiled else 5) if self.model.activation == "swiglu" else 2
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
        # Both devices turn the logits into their gradient in place, but a CPU first widens 16 bits.
        widened = 0 if self.on_gpu or self.size == self.wide else 2 * logits * self.wide
        # The last layer's output, as the final norm keeps it; the loss's input, and its gradient.
        trains = not self.config.training.skip_train
        states = (self.gathered + trains * (self.hidden + self.gathered)) * self.size
        return logits * self.size + widened + states
