"""The GPT model: this rank's part of it, built from the spec. Shapes are in the names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from megatron_lite.config import Config
from megatron_lite.kernels.functions import accumulation_dtype, softcap
from megatron_lite.kernels.fused import Residual
from megatron_lite.kernels.interface import Kernels, LinearOutput, PackedSeqParams
from megatron_lite.model.blocks.losses import BlockLossBatch
from megatron_lite.model.forward_context import ForwardContext
from megatron_lite.model.kv_cache import KVCache
from megatron_lite.model.moe.balancing import RoutingBatch
from megatron_lite.model.moe.layer import MoELayer
from megatron_lite.model.mtp import MultiTokenPredictionLayer
from megatron_lite.model.rotary import RotaryEmbedding
from megatron_lite.model.seeds import NO_DROPOUT, Dropout
from megatron_lite.model.transformer_layer import RecomputeBlock, TransformerLayer
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.layers import ReplicatedNorm, VocabParallelEmbedding, embedding_lookup
from megatron_lite.parallel.mappings import gather_from_group
from megatron_lite.parallel.sharded_module import LayerBuildContext, Route, Segment, ShardedModule
from megatron_lite.parallel.transfers import to_device
from megatron_lite.spec.model import ModelSpec, spec_of
from megatron_lite.spec.stages import layers_of_rank, mtp_rank, mtp_stage, recompute_blocks
from megatron_lite.spec.wgrads import deferred_flops_of_stages, deferred_weights
from megatron_lite.state import Routing

PreForwardHook = Callable[[Segment, Route, Tensor], Tensor]
"""Called with the segment that is about to run and its input. Returns the input to use."""


class GPTModel(nn.Module):
    """`model(input_ids)` takes [batch, sequence] ids and returns [batch, sequence, vocab] logits.

    Under pipeline parallelism a rank holds one chunk of layers for each of its virtual stages.
    The weights are uninitialised until a `ParamStore` over `blocks` has been filled.
    """

    def __init__(self, config: Config, parallel: ParallelContext, kernels: Kernels) -> None:
        super().__init__()
        self.config, self.parallel, self.kernels = config, parallel, kernels
        self.spec = spec = spec_of(config)
        self.dtype: torch.dtype = getattr(torch, config.kernels.dtype)
        build = LayerBuildContext(config, parallel, kernels, deferred_weights(config))
        if config.layout.shards_params:  # or each rank would keep the whole model in FP8
            build = replace(build, kernels=kernels.without_weight_cache())
        self.splits_backward = [flops > 0 for flops in deferred_flops_of_stages(config)]
        pp = parallel.pp
        self.tp_region = build.tp_region
        self.pre_forward_hook: PreForwardHook = lambda segment, route, x: x

        self.mtp_stage, has_final_norm = (
            mtp_stage(config.layout),
            pp.rank == mtp_rank(config.layout),
        )
        depths = {depth.name: depth for depth in spec.mtp if has_final_norm}
        self.embedding = LanguageModelEmbedding(spec, build) if pp.rank == 0 or depths else None
        numbers = layers_of_rank(config, pp.rank)
        chunks = [
            [TransformerLayer(spec.layers[n], build.for_layer(n)) for n in chunk]
            for chunk in numbers
        ]
        self.layers = nn.ModuleList(layer for chunk in chunks for layer in chunk)
        self.chunks = [
            [
                RecomputeBlock(chunk[within], again)
                for within, again in recompute_blocks(len(chunk), config.layout)
            ]
            for chunk in chunks
        ]
        # For each chunk, whether anything before it trains.
        self.input_needs_grad = [
            spec.mtp[-1].output_needs_dgrad
            if spec.mtp and self.stage_of(chunk) > self.mtp_stage
            else spec.trains_before(own.start)
            for chunk, own in enumerate(numbers)
        ]
        self.head = None
        if has_final_norm or pp.rank == pp.size - 1:
            self.head = OutputHead(spec, build, has_final_norm, self.embedding is not None)
        if len(depths) < len(spec.mtp):  # refreshing a cache would overwrite other uses' gradients
            build = replace(build, kernels=kernels.without_weight_cache())
        self.mtp = nn.ModuleList(MultiTokenPredictionLayer(each, build) for each in depths.values())

        kinds = (layer.attention.rotary for layer in spec.layers)
        self.rotary = RotaryEmbedding(kinds, parallel.device, accumulation_dtype(self.dtype))

    @property
    def blocks(self) -> list[ShardedModule]:
        """The embedding, the layers, the head and MTP, in the order of the forward pass."""
        blocks = (self.embedding, *self.layers, self.head, *self.mtp)
        return [block for block in blocks if isinstance(block, ShardedModule)]

    @property
    def output_layer(self) -> VocabParallelEmbedding:
        assert self.head is not None
        if self.head.output_layer is not None:
            return self.head.output_layer
        assert self.embedding is not None
        return self.embedding.words

    def stage_of(self, chunk: int) -> int:
        return chunk * self.parallel.pp.size + self.parallel.pp.rank

    def is_last_stage(self, chunk: int) -> bool:
        return self.stage_of(chunk) == len(self.chunks) * self.parallel.pp.size - 1

    def own_tokens(self, length: int, padding: int = 0) -> slice:
        """The tokens of a microbatch whose hidden states this rank holds between layers."""
        cp, sp = self.parallel.cp, self.tp_region.sp_group or Group("sp")
        count = length // (cp.size * sp.size)
        start = (cp.rank * sp.size + sp.rank) * count
        return slice(start, max(start, min(start + count, length - padding)))

    def after_update(self, routing: Routing | None) -> None:
        """Update the state that has no gradient, from the whole job's counts of the step."""
        if routing is None or not self.config.model.moe_router_enable_expert_bias:
            return
        tokens_LE = to_device(np.array(routing.expert_tokens), self.parallel.device)
        rows: dict[str, Tensor] = {}
        for moe, row in zip(self.spec.moe_layers.values(), tokens_LE, strict=True):
            rows[moe.name] = rows[moe.name] + row if moe.name in rows else row  # a repeated layer
        of_mtp = (cast(MultiTokenPredictionLayer, depth).layer for depth in self.mtp)
        for mlp in (layer.mlp for layer in (*self.layers, *of_mtp)):
            if isinstance(mlp, MoELayer):
                mlp.router.update_expert_bias(rows[mlp.spec.name])

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        seq_lengths: Sequence[int] | None = None,
        *,
        padding: int = 0,
        hidden_states: Tensor | None = None,
        chunk: int = 0,
        dropout: Dropout = NO_DROPOUT,
        routing: RoutingBatch | None = None,
        mtp_ids: Sequence[Tensor] = (),
        kv_cache: KVCache | None = None,
        block_losses: BlockLossBatch | None = None,
        return_logits: bool = True,
    ) -> Tensor:
        """Run one chunk. Every TP and CP rank passes all the ids, and gets all the logits.

        A packed batch is flat, and `seq_lengths` gives the sequences that attention stays within.
        Its last `padding` tokens go to no expert.
        A stage before the last returns its hidden states, which the next takes as `hidden_states`.
        Without `return_logits` the last returns the output layer's input, for the fused loss.
        MTP runs only if it is given `mtp_ids`, the shifted ids of each depth, and each depth's
        hidden states then follow the model's own along the last dimension.
        With a `kv_cache`, the tokens continue the sequences that it holds, and are added to them.
        """
        cp, length = self.parallel.cp, input_ids.shape[-1]
        lengths = tuple(seq_lengths or [length] * (input_ids.numel() // length))
        if position_ids is None:
            positions = np.concatenate([np.arange(n) for n in lengths])
            position_ids = to_device(positions, input_ids.device)
        positions_T = cp.local_chunk(position_ids.flatten())
        cu_seqlens = to_device(np.cumsum((0, *lengths), dtype=np.int32), input_ids.device)
        own = self.own_tokens(input_ids.numel(), padding)
        ctx = ForwardContext(
            PackedSeqParams(lengths, max(lengths), cu_seqlens),
            self.rotary(positions_T),
            dropout,
            input_ids.flatten()[own],
            position_ids.flatten()[own],
            routing,
            kv_cache,
            block_losses,
        )

        route = self._route(chunk, len(mtp_ids))
        if hidden_states is None:
            assert self.embedding and not self.stage_of(chunk), "this stage needs `hidden_states`"
            ids_T = cp.local_chunk(input_ids.flatten())
            ids_T = self.pre_forward_hook((self.embedding,), route, ids_T)
            x = self.embedding(ids_T, positions_T, dropout)
        else:
            x = Residual(hidden_states)
        for block in self.chunks[chunk]:
            x = block(self._enter(tuple(block.layers), route, x), ctx, self.kernels)
        if self.head and self.head.norm and self.stage_of(chunk) == self.mtp_stage:
            x_tH = self.head.norm.after_add(self._enter((self.head,), route, x))[1]
            if mtp_ids:
                x_tH = self._with_mtp(x_tH, mtp_ids, own, positions_T, ctx, route)
        elif self.head and not self.head.norm and self.is_last_stage(chunk):
            x_tH = self.kernels.ops.add(self._enter((self.head,), route, x))
        else:
            x_tH = self.kernels.ops.add(x)
        x_tH = self.pre_forward_hook(route.segments[-1], route, x_tH)
        if not self.is_last_stage(chunk):
            return x_tH

        x_TH = self.tp_region.copy_to_tp_region(x_tH)
        if not return_logits:
            return x_TH
        return gather_from_group(self.logits(x_TH), cp).unflatten(0, input_ids.shape)

    def logits(self, x_TH: Tensor) -> Tensor:
        """The output layer, for the whole vocabulary without its padding."""
        model, parallel = self.config.model, self.parallel
        x_TH = x_TH if model.logits_divisor == 1 else x_TH / model.logits_divisor
        route = Route(((self.output_layer,), ()), self.output_layer)
        x_TH = self.pre_forward_hook((self.output_layer,), route, x_TH)
        logits_vT = self.pre_forward_hook((), route, self.output_layer.logits(x_TH))
        if model.final_logit_softcapping:
            logits_vT = softcap(logits_vT, model.final_logit_softcapping)
        logits_VT = gather_from_group(logits_vT, parallel.tp)
        return logits_VT[: model.vocab_size].T

    def _with_mtp(
        self,
        x_tH: Tensor,
        mtp_ids: Sequence[Tensor],
        own: slice,
        positions_T: Tensor,
        ctx: ForwardContext,
        route: Route,
    ) -> Tensor:
        assert self.embedding is not None
        states = [x_tH]
        for depth, ids in enumerate(mtp_ids):
            repeat, index = divmod(depth, len(self.mtp))
            block = cast(MultiTokenPredictionLayer, self.mtp[index])
            # A repeated layer is entered once, so that its gradients wait for all of its depths.
            hidden_tH, ids_T = states[-1], self.parallel.cp.local_chunk(ids)
            if not repeat:
                hidden_tH = self.pre_forward_hook((block, self.embedding), route, hidden_tH)
            dropout = replace(ctx.dropout, key=ctx.dropout.key and (*ctx.dropout.key, depth))
            routing = ctx.routing and ctx.routing.repeated(repeat)
            shifted = replace(ctx, dropout=dropout, own_ids=ids[own], routing=routing)
            states.append(block(hidden_tH, self.embedding(ids_T, positions_T, dropout), shifted))
        return torch.cat(states, dim=-1)

    def _route(self, chunk: int, mtp_depths: int) -> Route:
        """The segments that `forward` enters. The last is the output layer, or else empty."""
        embedding = (self.embedding,) if self.embedding else ()
        segments: list[Segment] = [] if self.stage_of(chunk) else [embedding]
        segments += [tuple(block.layers) for block in self.chunks[chunk]]
        if self.head and self.stage_of(chunk) == self.mtp_stage:
            segments.append((self.head,))
            depths = cast(list[ShardedModule], list(self.mtp))[:mtp_depths]
            segments += [(depth, *embedding) for depth in depths]
        elif self.head and not self.head.norm and self.is_last_stage(chunk):
            segments.append((self.head,))
        output = self.output_layer if self.is_last_stage(len(self.chunks) - 1) else None
        return Route((*segments, (output,) if output and self.is_last_stage(chunk) else ()), output)

    def _enter(self, segment: Segment, route: Route, x: Residual) -> Residual:
        """Call the pre-forward hook, on the newest term of the input that backward will reach."""
        if x.update is not None and (x.stream is None or x.update.values.requires_grad):
            values = self.pre_forward_hook(segment, route, x.update.values)
            return x._replace(update=x.update._replace(values=values))
        assert x.stream is not None
        return x._replace(stream=self.pre_forward_hook(segment, route, x.stream))


class LanguageModelEmbedding(ShardedModule):
    """The word embeddings, plus learned positions where the model has them."""

    is_lookup = True

    def __init__(self, spec: ModelSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.tp_region, self.dropout = build.tp_region, build.config.model.hidden_dropout
        self.words = VocabParallelEmbedding(spec.word_embedding, build, spec.word_rows)
        positions = spec.position_embedding
        self.positions = build.new_parameter(positions) if positions else None
        self.register_shard(positions, self.positions)

    def forward(self, ids_T: Tensor, positions_T: Tensor, dropout: Dropout) -> Residual:
        x_tH = self.tp_region.reduce_from_tp_region(self.words(ids_T))
        if (multiplier := self.build.config.model.embedding_multiplier) != 1:
            x_tH = x_tH * multiplier
        if self.positions is not None:
            sp_group = self.tp_region.sp_group
            positions_t = sp_group.local_chunk(positions_T) if sp_group else positions_T
            x_tH = x_tH + embedding_lookup(self.positions, positions_t)
        return dropout.add(None, LinearOutput(x_tH), self.dropout, "embedding")


class OutputHead(ShardedModule):
    """The final norm, and the output layer unless this rank's tied embedding serves as one.

    Where MTP has a stage before the last, the norm is there, and each stage has half of a head.
    """

    def __init__(
        self, spec: ModelSpec, build: LayerBuildContext, has_norm: bool, has_embedding: bool
    ) -> None:
        super().__init__(build)
        pp, weight = build.parallel.pp, spec.output.weight
        self.norm = ReplicatedNorm(spec.final_norm, build) if has_norm else None
        is_here_already = weight is spec.word_embedding and has_embedding
        has_output = pp.rank == pp.size - 1 and not is_here_already
        self.output_layer = (
            VocabParallelEmbedding(weight, build, spec.output_rows) if has_output else None
        )
