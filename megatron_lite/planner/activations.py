"""The activation memory of one microbatch on one rank.

Each term is a tensor that the model's layers, the fused loss or the local kernels allocate. A GPU
and a CPU differ where one has a fused kernel and the other composes smaller ones. A GPU is taken to
have Triton and `torch.compile`.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from megatron_lite.config import Config
from megatron_lite.planner.attention_activations import CoreAttentionActivations
from megatron_lite.planner.fp8 import runs_in_fp8, saved_fp8_bytes
from megatron_lite.planner.latent_activations import LatentActivations
from megatron_lite.planner.moe_activations import MoeActivations
from megatron_lite.spec.kernel_limits import max_add_norm_width
from megatron_lite.spec.latent_attention import LatentAttentionSpec
from megatron_lite.spec.loss_chunks import loss_chunk_rows, pair_chunk_rows
from megatron_lite.spec.model import LayerSpec, MlpSpec, MoeSpec, MtpSpec, spec_of
from megatron_lite.spec.stages import recompute_blocks, recomputes_mtp
from megatron_lite.spec.tensors import LinearSpec

BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class LayerBytes(NamedTuple):
    saved: int  # by the forward pass, for the backward pass
    transient: int  # the most that it needs for a moment, beyond that


class Activations:
    def __init__(self, config: Config, on_gpu: bool) -> None:
        self.config, self.on_gpu = config, on_gpu
        self.model, self.layout = model, layout = config.model, config.layout
        self.size = BYTES[config.kernels.dtype]
        self.wide = max(4, self.size)
        self.tokens = config.micro_batch_size * config.sample_length // layout.cp
        self.groups = max(1, model.num_query_groups // layout.tp)

        # Elements of the hidden states inside and outside a tensor-parallel region, and so on.
        self.gathered = self.tokens * model.hidden_size
        self.hidden = self.gathered // (layout.tp if layout.sequence_parallel else 1)
        self.query = self.tokens * model.num_attention_heads // layout.tp * model.kv_channels
        self.key = self.tokens * self.groups * model.kv_channels
        self.hidden_bytes = self.hidden * self.size  # also the size of a message between stages
        # A norm's output, where the linear layer after it saves that.
        drops_normed = layout.recomputes("layernorm") and model.norm_placement != "post"
        self.normed_bytes = 0 if drops_normed else self.hidden_bytes
        self.moe = MoeActivations(config, on_gpu, self.size)
        self._known: dict[object, LayerBytes] = {}

    def saved(
        self, layers: Sequence[LayerSpec], embedding: bool, mtp: Sequence[MtpSpec] = ()
    ) -> int:
        """What a model chunk saves in its forward pass for its backward pass."""
        blocks = self._blocks(layers) + self._mtp_blocks(mtp)
        total = sum(self.hidden_bytes if again else _saved(block) for block, again in blocks)
        rotaries = {layer.attention.rotary for layer in layers}  # each has its cosines and sines
        total += sum(self.tokens * rotary.channels * self.wide for rotary in rotaries if rotary)
        return total + (self._dropout_mask() if embedding else 0)

    def transient(
        self, layers: Sequence[LayerSpec], head: bool, mtp: Sequence[MtpSpec] = ()
    ) -> int:
        """The most that a chunk needs, for a moment, beyond what is saved."""
        peak = self._loss() if head else 0
        blocks = self._blocks(layers) + self._mtp_blocks(mtp)
        if not blocks:
            return max([peak, *(self._layer(layer).transient for layer in layers)])
        # Backward frees the layers from the last one on. A recomputed block first comes back whole.
        extra = 0
        for block, again in reversed(blocks):
            extra += _saved(block) if again else 0
            for layer in reversed(block):
                peak, extra = max(peak, extra + layer.transient), extra - layer.saved
        return peak

    def _blocks(self, layers: Sequence[LayerSpec]) -> list[tuple[list[LayerBytes], bool]]:
        """Each block that has a backward pass, and whether it is recomputed."""
        sizes = [self._layer(layer) for layer in layers]
        blocks = recompute_blocks(len(layers), self.layout)
        return [(sizes[within], again) for within, again in blocks if _saved(sizes[within])]

    def _mtp_blocks(self, depths: Sequence[MtpSpec]) -> list[tuple[list[LayerBytes], bool]]:
        """Each depth's three norms keep their inputs, and its projection two normed states."""
        blocks: list[tuple[list[LayerBytes], bool]] = []
        states = 2 * (1 + len(depths)) * self.gathered * self.size  # the loss's gradient, twice
        for depth in (depth for depth in depths if depth.output_needs_dgrad):
            own = (3 + 2 * _saves_input(depth.eh_proj)) * self.hidden_bytes + self._dropout_mask()
            layer = self._layer(depth.layer)
            layer = layer._replace(transient=layer.transient + states)
            blocks += [([LayerBytes(own, 0)], False), ([layer], recomputes_mtp(self.layout))]
        return blocks

    def _layer(self, layer: LayerSpec) -> LayerBytes:
        differ = self.config.training.freeze or self.config.kernels.fp8 or self.config.lora
        kind = layer if differ else (type(layer.mlp), layer.attention.core)
        if kind not in self._known:
            has_backward = layer.needs_dgrad or layer.trains
            self._known[kind] = self._trained(layer) if has_backward else self._forward_only(layer)
        return self._known[kind]

    def _trained(self, layer: LayerSpec) -> LayerBytes:
        # In each sublayer the norm keeps its input, the first linear the norm's output, and the
        # dropout any mask. A linear layer saves its input only for its weight's gradient.
        attention, mlp, core = layer.attention, layer.mlp, self._attention(layer)
        saved = _norm_inputs(layer) * self.hidden_bytes + 2 * self._dropout_mask()
        saved += core.saved() + self._around_core()
        saved += self._lora(*chain(*attention.products), attention.proj)
        mlp_keeps_input = isinstance(mlp, MoeSpec) or _saves_input(*mlp.fc1)
        if not (layer.parallel_residual and layer.mlp_norm is None and mlp_keeps_input):
            saved += _saves_input(*attention.inputs) * self.normed_bytes  # else it is the MLP's too
        if isinstance(mlp, MoeSpec):
            in_mlp = self._sparse_mlp(mlp)
        else:
            saved_in_mlp, backward = self._mlp(mlp, "mlp")
            keeps_input = _saves_input(*mlp.fc1) or self.layout.recomputes("mlp")
            in_mlp = LayerBytes(keeps_input * self.normed_bytes + saved_in_mlp, backward)
        # The MLP's gradients come first, while all that the layer kept is still there.
        transient = max(in_mlp.transient, core.transient(freed=in_mlp.saved))
        gradients = (self.hidden + self.gathered) * self.size
        if runs_in_fp8(self.config, layer):
            saved += self._fp8_change(layer)
        return LayerBytes(saved + in_mlp.saved, transient + gradients)

    def _fp8_change(self, layer: LayerSpec) -> int:
        """What FP8 adds to a layer's saved bytes; mostly less than 0.

        Its linear layers save their inputs in one byte an element, gathered, and never drop them.
        """
        mlp, recomputes = layer.mlp, self.layout.recomputes
        normed = self.gathered - self.normed_bytes
        # Attention's kernel keeps its own output beside the projection's copy.
        change = (
            _trains(*layer.attention.inputs) * normed + _trains(layer.attention.proj) * self.query
        )
        if isinstance(mlp, MoeSpec) and not recomputes("moe"):
            change += self.moe.fp8_change(mlp)
        elif isinstance(mlp, MlpSpec) and not recomputes("mlp"):
            activated = self._ffn(mlp) * (1 - self.size * (not recomputes("mlp_act")))
            change += _trains(*mlp.fc1) * normed + _trains(mlp.down) * activated
        return change + saved_fp8_bytes(self.config, layer)

    def _attention(self, layer: LayerSpec) -> CoreAttentionActivations | LatentActivations:
        spec = layer.attention
        core = CoreAttentionActivations(self.config, spec.core, self.on_gpu, self.size)
        return LatentActivations(spec, core) if isinstance(spec, LatentAttentionSpec) else core

    def _forward_only(self, layer: LayerSpec) -> LayerBytes:
        """The residual stream, the last update, and the MLP's tensors."""
        mlp, tensors = layer.mlp, 4 if self.model.gated_linear_unit else 2
        if isinstance(mlp, MoeSpec):
            shared = tensors * self._ffn(mlp.shared_expert) * self.size if mlp.shared_expert else 0
            peak = max(self.moe.forward(), self.moe.rows_bytes + shared)
        else:
            peak = tensors * self._ffn(mlp) * self.size
        if isinstance(attention := self._attention(layer), LatentActivations):
            peak = max(peak, attention.forward())
        core = CoreAttentionActivations(self.config, layer.attention.core, self.on_gpu, self.size)
        return LayerBytes(0, max(peak, core.forward_only()) + 4 * self.hidden_bytes)

    def _sparse_mlp(self, moe: MoeSpec) -> LayerBytes:
        saved, transient = self.moe.saved(moe), self.moe.backward()
        keeps_input = self.moe.router_keeps_input(moe)
        if shared := moe.shared_expert:
            # Its backward pass follows the routed experts', whose input's gradient is then alive.
            in_shared = self._mlp(shared, "shared_experts")
            transient = max(transient, in_shared.transient + self.moe.rows_bytes - saved)
            saved += in_shared.saved
            keeps_input |= _saves_input(*shared.fc1) or self.layout.recomputes("shared_experts")
        if gate := moe.shared_gate:
            saved += self.hidden_bytes  # the shared expert's output
            keeps_input |= _saves_input(gate)
        if self.layout.recomputes("moe"):
            inside = saved + keeps_input * self.hidden_bytes + transient
            return LayerBytes(self.normed_bytes, inside - self.normed_bytes)
        return LayerBytes(saved + keeps_input * self.normed_bytes, transient)

    def _mlp(self, mlp: MlpSpec, module: str) -> LayerBytes:
        """An MLP's bytes, without its input. `module` is its name in --recompute-modules."""
        keeps_output = not self.layout.recomputes(f"{module}_act")
        saved, backward = self._mlp_saved(mlp, keeps_output), self._mlp_backward(mlp, keeps_output)
        if self.layout.recomputes(module):
            return LayerBytes(0, saved + backward)
        return LayerBytes(saved, backward)

    def _ffn(self, mlp: MlpSpec) -> int:
        return self.tokens * mlp.up.weight.shape[0] // self.layout.tp

    def _mlp_saved(self, mlp: MlpSpec, keeps_output: bool) -> int:
        """The activation's input, and its output for the last linear layer."""
        tensors = len(mlp.fc1) + (_saves_input(mlp.down) and keeps_output)
        return tensors * self._ffn(mlp) * self.size + self._lora(*mlp.fc1, mlp.down)

    def _lora(self, *linears: LinearSpec) -> int:
        """The input of each adapter's B. Backward draws the mask of any dropout again."""
        ranks = (each.lora.rank for each in linears if each.lora and each.lora.b.trains)
        return self.tokens * sum(ranks) * self.size

    def _mlp_backward(self, mlp: MlpSpec, keeps_output: bool) -> int:
        # SwiGLU has the incoming gradient and the two halves' joined. Uncompiled, each half's too.
        ffn, compiled = self._ffn(mlp), self.on_gpu and not self.config.kernels.deterministic_mode
        tensors = (3 if compiled else 5) if mlp.gate else 2
        # By then the activation's output has been freed, if it was kept.
        peak = (tensors - keeps_output) * ffn * self.size
        # A CPU widens both sides of the product that makes a weight's gradient.
        if not self.on_gpu and self.size < self.wide:
            peak = max(peak, ffn * self.size + (ffn + self.gathered) * self.wide)
        return peak

    def _around_core(self) -> int:
        """The inputs of the query and key norms; the output gate's sigmoid, and its product."""
        elements = 2 * self.query * self.model.attention_output_gate
        if self.model.qk_layernorm and not self.model.multi_latent_attention:
            across_ranks = self.model.qk_layernorm_across_heads and self.layout.tp > 1
            elements += (1 + across_ranks) * (self.query + self.key)
        return elements * self.size

    def _dropout_mask(self) -> int:
        """The fused kernel keeps none: its backward draws the mask again."""
        fused = self.on_gpu and self.model.hidden_size <= max_add_norm_width(self.model, self.size)
        return self.hidden if self.model.hidden_dropout and not fused else 0

    def _loss(self) -> int:
        vocabulary = self.model.padded_vocab_size // self.layout.tp
        rows = loss_chunk_rows(self.tokens, vocabulary, self.on_gpu)
        if self.config.recipe.sequences_per_sample > 1 and spec_of(self.config).output_trains:
            rows = min(self.tokens, pair_chunk_rows(vocabulary, self.on_gpu))
        logits = rows * vocabulary
        # Both devices turn the logits into their gradient in place, but a CPU first widens 16 bits.
        widened = 0 if self.on_gpu or self.size == self.wide else 2 * logits * self.wide
        # The last layer's output, as the final norm keeps it; the loss's input, and its gradient.
        trains = not self.config.training.skip_train
        states = (self.gathered + trains * (self.hidden + self.gathered)) * self.size
        # With MTP every depth's states are there too, side by side and again at their targets.
        if depths := self.model.mtp_num_layers * trains:
            states += (3 * depths + 1) * self.gathered * self.size
        return logits * self.size + widened + states


def _norm_inputs(layer: LayerSpec) -> int:
    """The tensors that a layer's norms read. Those before parallel branches read the same one."""
    before_mlp = None if layer.parallel_residual else layer.mlp_norm
    norms = (layer.attention_norm, before_mlp, layer.attention_post_norm, layer.mlp_post_norm)
    return sum(norm is not None for norm in norms)


def _saved(layers: Sequence[LayerBytes]) -> int:
    return sum(layer.saved for layer in layers)


def _saves_input(*linears: LinearSpec) -> bool:
    return any(linear.saves_input for linear in linears)


def _trains(*linears: LinearSpec) -> bool:
    return any(linear.weight.trains for linear in linears)
