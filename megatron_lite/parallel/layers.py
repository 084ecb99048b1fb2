"""Megatron's tensor-parallel layers. Each holds plain local shards of the tensors in its spec."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.functions import accumulation_dtype
from megatron_lite.kernels.fused import Residual, with_bias
from megatron_lite.kernels.gemm import inference_linear, is_decoding
from megatron_lite.kernels.gradients import accumulate_embedding_grad_, main_grad
from megatron_lite.kernels.interface import LinearOutput, TokensPerExpert
from megatron_lite.parallel.lora import Adapters, DropoutSeeds, ExpertAdapters, ReplicatedAdapter
from megatron_lite.parallel.mappings import mean_over_group
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.parallel.token_rows import TokenRows
from megatron_lite.spec.tensors import LinearSpec, NormSpec, ParamSpec


class ColumnParallelLinear(ShardedModule):
    """Splits the output features over TP ranks. Several matrices, as in QKV, run as one product.

    A parameter is trained or frozen as a whole, so --freeze can split the product in several.
    Matrices that TP does not split, as MLA's down projections, multiply this rank's tokens only.
    """

    def __init__(self, specs: Sequence[LinearSpec], build: LayerBuildContext) -> None:
        super().__init__(build)
        tp = build.parallel.tp.size
        self.tp_comm = build.tp_region if tp > 1 and specs[0].weight.tp_axis is not None else None
        self.linears = nn.ModuleList()
        for _, alike in groupby(specs, lambda spec: spec.what_trains):
            fused = list(alike)
            rows = [spec.weight.local_shape(tp)[0] for spec in fused]
            inputs, has_bias = fused[0].weight.shape[1], fused[0].bias is not None
            linear: Any = build.kernels.linear(
                inputs, sum(rows), has_bias, build.defers(fused[0].weight)
            )
            self.linears.append(linear)
            for index, spec in enumerate(fused):
                self.register_shard(spec.weight, linear.weight, sum(rows[:index]))
                self.register_shard(spec.bias, linear.bias, sum(rows[:index]))
        self.adapters = Adapters(specs, build) if any(spec.lora for spec in specs) else None

    def forward(self, x: Tensor, dropout: DropoutSeeds | None = None) -> LinearOutput:
        """`dropout` is for the input of LoRA's adapters, here and in the other linear layers."""
        return (
            self.adapters.around(self._product, x, dropout) if self.adapters else self._product(x)
        )

    def _product(self, x: Tensor) -> LinearOutput:
        outputs: list[LinearOutput] = [linear(x, self.tp_comm) for linear in self.linears]
        if len(outputs) == 1:
            return outputs[0]
        return LinearOutput(torch.cat([with_bias(out) for out in outputs], dim=-1))


class RowParallelLinear(ShardedModule):
    """Splits the input features over TP ranks, and sums their partial outputs."""

    def __init__(self, spec: LinearSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        tp, self.tp_region = build.parallel.tp.size, build.tp_region
        outputs, inputs = spec.weight.local_shape(tp)
        # Under TP the bias is added after the sum over ranks, or it would count once for each.
        has_bias = spec.bias is not None and tp == 1
        self.linear = build.kernels.linear(inputs, outputs, has_bias, build.defers(spec.weight))
        self.late_bias = build.new_parameter(spec.bias) if spec.bias and tp > 1 else None
        self.register_shard(spec.weight, self.linear.weight)
        self.register_shard(spec.bias, self.linear.bias if tp == 1 else self.late_bias)
        self.adapters = Adapters([spec], build) if spec.lora else None

    def forward(self, x: Tensor, dropout: DropoutSeeds | None = None) -> LinearOutput:
        out = self.adapters.around(self.linear, x, dropout) if self.adapters else self.linear(x)
        total = self.tp_region.reduce_from_tp_region(out.values)
        if self.late_bias is None:
            return LinearOutput(total, out.bias)
        return LinearOutput(total, self.late_bias, bias_added=False)


class ExpertLinear(ShardedModule):
    """One linear layer for each of this rank's experts. ETP ranks hold parts, and sum them later.

    `experts` lists each expert's matrices, and `own` picks this rank's. The matrices run as one
    product unless --freeze parts them in any expert: FP8 needs the same layers on all ranks.
    """

    def __init__(
        self, experts: Sequence[Sequence[LinearSpec]], own: slice, build: LayerBuildContext
    ) -> None:
        super().__init__(build)
        etp = build.config.layout.expert_tp
        if any(len({spec.what_trains for spec in specs}) > 1 for specs in experts):
            products = [[[specs[i]] for specs in experts[own]] for i in range(len(experts[0]))]
        else:
            products = [[list(specs) for specs in experts[own]]]
        self.linears = nn.ModuleList()
        for fused in products:
            first = fused[0][0]
            rows, inputs = first.weight.local_shape(etp)
            sizes = (len(fused), inputs, rows * len(fused[0]))
            linear: Any = build.kernels.grouped_linear(
                *sizes, first.bias is not None, build.defers(first.weight)
            )
            self.linears.append(linear)
            for kind, parameters in (("weight", linear.weights), ("bias", linear.biases)):
                for specs, parameter in zip(fused, parameters, strict=False):
                    for index, spec in enumerate(specs):
                        self.register_shard(getattr(spec, kind), parameter, index * rows)
        is_adapted = any(spec.lora for spec in experts[0])
        self.adapters = ExpertAdapters(experts[own], build) if is_adapted else None

    def forward(
        self, x: Tensor, tokens: TokensPerExpert, dropout: DropoutSeeds | None = None
    ) -> Tensor:
        outputs: list[Tensor] = [linear(x, tokens) for linear in self.linears]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return self.adapters.added_to(out, x, tokens, dropout) if self.adapters else out


class ReplicatedLinear(ShardedModule):
    """A narrow layer that every TP rank holds whole. It computes in its input's precision."""

    def __init__(self, spec: LinearSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.weight = build.new_parameter(spec.weight)
        self.bias = build.new_parameter(spec.bias) if spec.bias else None
        self.register_shard(spec.weight, self.weight)
        self.register_shard(spec.bias, self.bias)
        self.adapter = ReplicatedAdapter(spec.lora, build) if spec.lora else None

    def forward(self, x: Tensor, dropout: DropoutSeeds | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        out = F.linear(x, self.weight.to(x.dtype), bias)
        return out + self.adapter(x, dropout) if self.adapter else out


class ReplicatedNorm(ShardedModule):
    """A LayerNorm or RMSNorm that every TP rank holds whole."""

    def __init__(self, spec: NormSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.norm = build.kernels.norm(spec.weight.shape[0], spec.epsilon)
        self.register_shard(spec.weight, self.norm.weight)
        self.register_shard(spec.bias, self.norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def after_add(self, x: Residual) -> tuple[Tensor, Tensor]:
        """Do the pending residual add, fused with the norm. Returns the sum and its norm."""
        return self.build.kernels.ops.add_norm(x, self.norm)


class AcrossHeadsNorm(ShardedModule):
    """A norm over all of a token's heads together. TP ranks all-reduce its statistics."""

    def __init__(self, spec: NormSpec, build: LayerBuildContext) -> None:
        super().__init__(build)
        self.norm = build.kernels.norm(spec.weight.local_shape(build.parallel.tp.size)[0])
        self.register_shard(spec.weight, self.norm.weight)
        self.register_shard(spec.bias, self.norm.bias)

    def forward(self, x_ThD: Tensor) -> Tensor:
        norm = self.norm if self.build.parallel.tp.size == 1 else self._norm_of_shard
        return norm(x_ThD.flatten(1)).view_as(x_ThD)

    def _norm_of_shard(self, x_Tf: Tensor) -> Tensor:
        # The mean of the ranks' means is right also where each KV head has several copies.
        tp, model, bias = self.build.parallel.tp, self.build.config.model, self.norm.bias
        dtype, wide = x_Tf.dtype, accumulation_dtype(x_Tf.dtype)
        if model.normalization == "LayerNorm":
            x_Tf = x_Tf - mean_over_group(x_Tf.mean(dim=-1, keepdim=True, dtype=wide), tp)
        lengths_T1: Tensor = torch.linalg.vector_norm(x_Tf, dim=-1, keepdim=True, dtype=wide)
        variance_T1 = mean_over_group(lengths_T1.square() / x_Tf.shape[1], tp)
        normed_Tf = (x_Tf * (variance_T1 + model.norm_epsilon).rsqrt()).to(dtype)
        out_Tf = normed_Tf * (self.norm.weight + model.apply_layernorm_1p)
        return out_Tf if bias is None else out_Tf + bias


class VocabParallelEmbedding(ShardedModule):
    """This rank's rows of an embedding or output matrix. `weight` includes any padding rows."""

    def __init__(
        self, spec: ParamSpec, build: LayerBuildContext, rows: ParamSpec | None = None
    ) -> None:
        """`rows` are those that train under LoRA."""
        super().__init__(build)
        self.tp, self.weight = build.parallel.tp, build.new_parameter(spec)
        self.register_shard(spec, self.weight)
        (shard,) = self.shard_specs()
        self.first_id, self.real_rows = shard.offset[0], len(shard.rows)
        own_ids = range(self.first_id, self.first_id + self.real_rows)
        self.rows = TokenRows(rows, own_ids, build) if rows else None

    @property
    def trains(self) -> bool:
        return self.weight.requires_grad or bool(self.rows and self.rows.weight.requires_grad)

    def whole(self) -> AbstractContextManager[None]:
        """Within the block `weight` holds the trained rows too, as the fused loss needs."""
        return self.rows.placed_in(self.weight) if self.rows else nullcontext()

    def logits(self, x_TH: Tensor) -> Tensor:
        """This rank's part of the output layer, as [its vocabulary, tokens]."""
        w_vH = self.weight
        logits_vT = inference_linear(x_TH, w_vH).T if is_decoding(x_TH) else F.linear(w_vH, x_TH)
        return self.rows.logits(x_TH, logits_vT) if self.rows else logits_vT

    def local_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row on this rank, and a mask that is False where another rank holds the id."""
        rows = ids - self.first_id
        # Other ranks' ids are spread over all rows: a GPU adds to one row's gradient serially.
        wrapped = rows % len(self.weight)
        return wrapped, wrapped == rows

    def forward(self, ids: Tensor) -> Tensor:
        """This rank's part of the embeddings: zero for the ids that other ranks hold."""
        return self.rows.embed(ids, self._lookup(ids)) if self.rows else self._lookup(ids)

    def _lookup(self, ids: Tensor) -> Tensor:
        if self.tp.size == 1:
            return embedding_lookup(self.weight, ids)
        rows, is_local = self.local_rows(ids)
        return embedding_lookup(self.weight, rows) * is_local[:, None]


def embedding_lookup(table: nn.Parameter, rows: Tensor) -> Tensor:
    """`F.embedding`, without a dense gradient the size of the table for every microbatch."""
    found: Tensor = _EmbeddingLookup.apply(table, rows)
    return found


class _EmbeddingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.rows = table, rows
        return table.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        accumulate_embedding_grad_(main_grad(ctx.table), ctx.rows, grad)
        return None, None
