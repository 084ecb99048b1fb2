"""This rank's share of a GPT: one chunk of consecutive blocks for each of its pipeline stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_lite.config import Config, ParallelConfig
from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.interface import Kernels
from megatron_lite.model.rotary import rotary_frequencies
from megatron_lite.model.transformer_layer import (
    ForwardContext,
    LanguageModelEmbedding,
    LayerBuildContext,
    TransformerLayer,
)
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.parallel.layers import VocabParallelEmbedding
from megatron_lite.parallel.mappings import TPRegion
from megatron_lite.parallel.sharded_module import ShardedModule
from megatron_lite.spec.model import OUTPUT, WORD_EMBEDDING
from megatron_lite.spec.stages import layers_of_rank


@dataclass(frozen=True)
class RecomputeBlock:
    """Consecutive layers that keep their activations, or are recomputed together."""

    layers: Sequence[TransformerLayer]
    recomputed: bool

    def __call__(self, x_tH: Tensor, ctx: ForwardContext) -> Tensor:
        for layer in self.layers:
            x_tH = layer(x_tH, ctx)
        return x_tH


class Head(ShardedModule):
    """The final norm, and the output matrix unless this rank's embedding serves as one."""

    def __init__(self, output: VocabParallelEmbedding | None, build: LayerBuildContext) -> None:
        super().__init__()
        self.norm, self.output = build.norm("final_norm"), output


class GPTModel(nn.Module):
    def __init__(self, config: Config, parallel: ParallelContext, kernels: Kernels) -> None:
        super().__init__()
        model, layout, pp = config.model, config.layout, parallel.pp
        self.config, self.parallel, self.kernels = config, parallel, kernels
        self.dtype: torch.dtype = getattr(torch, config.kernels.dtype)
        self.region = TPRegion(parallel.tp, layout.sequence_parallel)
        selective = layout.recompute_granularity == "selective"
        build = LayerBuildContext(model, parallel, self.region, kernels, selective)

        self.embedding = self.head = None
        if pp.rank == 0:
            self.embedding = LanguageModelEmbedding(self._vocabulary(WORD_EMBEDDING), build)
        chunks = [
            [TransformerLayer(n, build) for n in ns] for ns in layers_of_rank(config, pp.rank)
        ]
        self.layers = nn.ModuleList(layer for chunk in chunks for layer in chunk)
        self.chunks = [_recompute_blocks(chunk, layout) for chunk in chunks]
        if pp.rank == pp.size - 1:
            name = WORD_EMBEDDING if model.tied_embeddings else OUTPUT
            shared = model.tied_embeddings and pp.size == 1
            self.head = Head(None if shared else self._vocabulary(name), build)

        self.frequencies = None
        if model.position_embedding_type == "rope":
            self.frequencies = rotary_frequencies(model).to(
                parallel.device, accumulation_dtype(self.dtype)
            )

    @property
    def blocks(self) -> list[ShardedModule]:
        """In the order of the forward pass."""
        blocks = (self.embedding, *self.layers, self.head)
        return [block for block in blocks if isinstance(block, ShardedModule)]

    @property
    def output(self) -> VocabParallelEmbedding:
        assert self.head is not None
        if self.head.output is not None:
            return self.head.output
        assert self.embedding is not None
        return self.embedding.words

    def _vocabulary(self, name: str) -> VocabParallelEmbedding:
        model, parallel = self.config.model, self.parallel
        shape = (model.padded_vocab_size // parallel.tp.size, model.hidden_size)
        weight = torch.empty(shape, dtype=self.dtype, device=parallel.device)
        return VocabParallelEmbedding(
            name, weight, model.vocab_size, parallel.tp, parallel.embedding
        )


def _recompute_blocks(
    layers: Sequence[TransformerLayer], layout: ParallelConfig
) -> list[RecomputeBlock]:
    count = layout.recompute_num_layers if layout.recompute_granularity == "full" else 0
    if count and layout.recompute_method == "uniform":
        return [RecomputeBlock(layers[i : i + count], True) for i in range(0, len(layers), count)]
    return [RecomputeBlock([layer], i < count) for i, layer in enumerate(layers)]
