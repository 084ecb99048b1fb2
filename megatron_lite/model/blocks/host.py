"""Runs a user's block in any layout. `public` explains how its gradients add up over TP.

Shapes are in the names: t this rank's tokens between layers, T the tokens that the block is given,
B sequences of one length S, A heads, G query groups, D head size, H hidden.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from megatron_lite.errors import ConfigError, TrainingError
from megatron_lite.kernels.functions import accumulation_dtype, apply_rotary_emb_to_both
from megatron_lite.kernels.fused import seeded
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.model.blocks.describe import (
    build_blocks,
    logical_shape,
    parallel_layers,
    parameters_of,
)
from megatron_lite.model.blocks.leaks import find_leak
from megatron_lite.model.blocks.public import Hosted
from megatron_lite.model.forward_context import ForwardContext, add_auxiliary_loss
from megatron_lite.model.rotary import RotaryEmbedding
from megatron_lite.model.seeds import derive_seed
from megatron_lite.parallel.group import Group
from megatron_lite.parallel.mappings import gather_for_partial_use, share_gradient, sum_over_group
from megatron_lite.parallel.sharded_module import LayerBuildContext, ShardedModule
from megatron_lite.spec.blocks import BlockSpec
from megatron_lite.spec.model import LayerSpec
from megatron_lite.user_code import blaming, describe_error, describe_value, is_users_fault


def user_blocks(layer: LayerSpec, build: LayerBuildContext) -> dict[str, "UserBlock"]:
    """A layer's blocks, by slot. The seed is not the run's, so buffers are the same in all runs."""
    if not layer.blocks:
        return {}
    spec, number = build.config.extensions.spec, layer.blocks[0].config.layer
    assert spec is not None
    modules = build_blocks(spec, build.config.model, number, derive_seed("buffers", number))
    if list(modules) != [block.config.slot for block in layer.blocks]:
        raise ConfigError(f"{spec} must return the same blocks each time for layer {number}.")
    return {b.config.slot: UserBlock(modules[b.config.slot], b, layer, build) for b in layer.blocks}


class UserBlock(ShardedModule):
    def __init__(
        self, block: nn.Module, spec: BlockSpec, layer: LayerSpec, build: LayerBuildContext
    ) -> None:
        super().__init__(build)
        parallel, alone = build.parallel, Group("alone")
        self.block, self.spec, self.in_backward = block, spec, False
        self.is_attention = spec.config.slot == "attention"
        self.dtype: torch.dtype = getattr(torch, build.config.kernels.dtype)
        # The ranks that split its parallel layers, and those that all run it on the same tokens.
        self.tp = parallel.tp if spec.config.is_parallel else alone
        needs_all = self.is_attention and build.tp_region.sequence_parallel
        self.tp_copies = parallel.tp if needs_all else self.tp
        self.cp_copies = parallel.cp if self.is_attention else alone

        self._rotary_spec = layer.attention.rotary
        wide = accumulation_dtype(self.dtype)
        self._rotary = RotaryEmbedding([self._rotary_spec], parallel.device, wide)
        self._losses: dict[str, Tensor] = {}
        self._token_shape: tuple[int, ...] = ()
        self._take_over()
        alike = (b for b in build.config.model.blocks if b.name == spec.config.name)
        self._is_untried = next(b for b in alike if b.slot == spec.config.slot) == spec.config

    def forward(self, x_tH: Tensor, ctx: ForwardContext) -> LinearOutput:
        region = self.build.tp_region
        if x_tH.requires_grad:
            x_tH = x_tH.view_as(x_tH)
            x_tH.register_hook(lambda _: setattr(self, "in_backward", False))
        x_TH = region.copy_to_tp_region(x_tH) if self.tp_copies.size > 1 else x_tH
        x_TH = gather_for_partial_use(x_TH, self.cp_copies)
        if self._is_untried and self.training and ctx.dropout.key:
            self._warn_of_leak(x_TH, ctx)
        # It draws from the default generator, which recomputation must find the same. So must TP
        # ranks that run it on the same tokens, or a noisy router would send them different ways.
        dropout = replace(ctx.dropout, tp_rank=0) if self.tp_copies.size > 1 else ctx.dropout
        with seeded(x_tH.device, dropout.seed(self.spec.name, is_sharded=False) or 0):
            out_TH, losses = self._run(x_TH, ctx)

        out_tH = self.cp_copies.local_chunk(out_TH)
        if region.sequence_parallel:
            out_tH = self.tp_copies.local_chunk(out_tH)
        else:
            out_tH = share_gradient(out_tH, self.tp_copies)
        out_tH = add_auxiliary_loss(out_tH, self._auxiliary_loss(losses, len(x_TH), ctx))
        if out_tH.requires_grad:
            out_tH.register_hook(lambda _: setattr(self, "in_backward", True))
        return LinearOutput(out_tH)

    def all_reduce(self, x: Tensor) -> Tensor:
        return sum_over_group(x, self.tp)

    def local_shard(self, x: Tensor, dim: int) -> Tensor:
        if x.shape[dim] % self.tp.size:
            raise ValueError(f"{self.tp.size} TP ranks cannot split a size of {x.shape[dim]}")
        return x.chunk(self.tp.size, dim)[self.tp.rank]

    def rotate(self, q_BSAD: Tensor, k_BSGD: Tensor) -> tuple[Tensor, Tensor]:
        shapes = {q_BSAD.shape[:-2], k_BSGD.shape[:-2]}
        # A block's own `checkpoint` calls this again in backward, perhaps for an earlier input.
        if not self.is_attention or (self._token_shape and shapes != {self._token_shape}):
            raise ValueError("apply_rotary_emb takes attention's [batch, sequence, heads, size]")
        if self._rotary_spec is None:
            return q_BSAD, k_BSGD
        batch, length = q_BSAD.shape[:2]
        positions_T = torch.arange(length, device=q_BSAD.device).repeat(batch)
        cos, sin = self._rotary(positions_T)[self._rotary_spec]
        q_TAD, k_TGD = q_BSAD.flatten(0, 1), k_BSGD.flatten(0, 1)
        interleaved = self.build.config.model.rotary_interleaved
        q_TAD, k_TGD = apply_rotary_emb_to_both(q_TAD, k_TGD, cos, sin, interleaved)
        return q_TAD.reshape(q_BSAD.shape), k_TGD.reshape(k_BSGD.shape)

    def add_loss(self, name: str, values: Tensor) -> None:
        if not self._token_shape:  # recomputed by the block's own `checkpoint`
            return
        if name not in self.spec.config.loss_names:
            raise ValueError(f"declare the loss first, as in auxiliary_losses = {{{name!r}: 0.01}}")
        if not isinstance(values, Tensor) or values.shape != self._token_shape:
            raise ValueError(
                f"add_loss takes one value for each token, of shape {list(self._token_shape)}, and "
                f"was given {describe_value(values)}"
            )
        values_T = values.flatten().to(accumulation_dtype(self.dtype))
        self._losses[name] = self._losses[name] + values_T if name in self._losses else values_T

    def _take_over(self) -> None:
        """Give the block this rank's shards, in the model's precision, and declare them."""
        block, build = self.block, self.build
        specs = dict(
            zip((t.name for t in self.spec.config.tensors), self.spec.tensors, strict=True)
        )
        block.to(build.parallel.device)
        for parameter in block.parameters():
            # A copy, since ZeRO-3 cannot free memory that is numpy's, or that tensors share.
            parameter.data = parameter.data.to(self.dtype, copy=True).contiguous()
        for module in block.modules():
            if isinstance(module, Hosted):
                module.attach(self)
            # A 16-bit model leaves buffers in fp32, as tables of angles need.
            for name, buffer in module.named_buffers(recurse=False):
                if buffer.is_floating_point():
                    setattr(module, name, buffer.to(accumulation_dtype(self.dtype)))
        for prefix, layer in parallel_layers(block):
            for name in ("weight", "bias"):
                spec = specs.get(prefix + name)
                layer.register_parameter(name, build.new_parameter(spec) if spec else None)
        parameters = parameters_of(block)
        found = {name: logical_shape(tuple(p.shape)) for name, p in parameters.items()}
        if found != {name: spec.local_shape(self.tp.size) for name, spec in specs.items()}:
            raise ConfigError(f"{self.spec.config} must have the same parameters each time.")
        for name, spec in specs.items():
            self.register_shard(spec, parameters[name])
        self._saved_buffers = block.state_dict().keys() & dict(block.named_buffers()).keys()

    def _warn_of_leak(self, x_TH: Tensor, ctx: ForwardContext) -> None:
        """Once for each kind of block, on its first input, and with its dropout off."""

        def call(x: Tensor) -> Tensor:
            with seeded(x.device, 0):
                return self._call(x)[0]

        self._is_untried, parallel, x = False, self.build.parallel, x_TH.detach()
        if self.is_attention:
            length, alike = next(groupby(ctx.packed.lengths))
            x = x[: len(list(alike)) * length].unflatten(0, (-1, length))
        self.block.eval()
        leak = find_leak(call, x)
        self.block.train()
        if leak and parallel.tp.rank == parallel.dp_cp.rank == 0:
            print(f"WARNING: {self.spec.config} {leak}.", file=sys.stderr)

    def _run(self, x_TH: Tensor, ctx: ForwardContext) -> tuple[Tensor, dict[str, Tensor]]:
        """Attention runs once for each stretch of sequences that have the same length."""
        if not self.is_attention:
            return self._call(x_TH)
        if ctx.kv_cache:
            rows = ctx.kv_cache.add_inputs(self.spec.name, x_TH)
            if not ctx.kv_cache.is_prefill:
                return self._decode(rows, x_TH), {}
        shapes = [(len(list(alike)), length) for length, alike in groupby(ctx.packed.lengths)]
        parts = x_TH.split([batch * length for batch, length in shapes])
        results = [self._call(x.unflatten(0, s)) for x, s in zip(parts, shapes, strict=True)]
        out_TH = torch.cat([out_BSH.flatten(0, 1) for out_BSH, _ in results])
        return out_TH, {name: torch.cat([of[name] for _, of in results]) for name in results[0][1]}

    def _decode(self, rows: Sequence[Tensor], x_TH: Tensor) -> Tensor:
        """A block has no key-value cache, so it reads each row whole again for one new token."""
        last = [self._call(x_SH[None])[0][0, -1:] for x_SH in rows]
        return torch.cat([*last, torch.zeros_like(x_TH[len(rows) :])])

    def _call(self, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The block's output, and each of its auxiliary losses for each token."""
        self._token_shape, self._losses, config = tuple(x.shape[:-1]), {}, self.spec.config
        buffers = {n: b for n, b in self.block.named_buffers() if n in self._saved_buffers}
        before = _versions({"its input": x, **buffers})
        with blaming(config):
            try:
                out = self.block(x)
            finally:
                self._token_shape = ()
        if not isinstance(out, Tensor) or out.shape != x.shape:
            raise TrainingError(
                f"{config} returned {describe_value(out)}; it must return a tensor of its input's "
                f"shape, {list(x.shape)}."
            )
        after = _versions({"its input": x, **dict(self.block.named_buffers())})
        if changed := next((name for name in before if after.get(name) != before[name]), None):
            raise TrainingError(
                f"{config} changed {changed} in forward. Leave the input as it is, and keep no "
                "running state, which would depend on the layout and is not saved; register a "
                "mere cache with persistent=False."
            )
        losses, self._losses = self._losses, {}
        zeros_T = x.new_zeros(x.shape[:-1].numel()) if len(losses) < len(config.loss_names) else x
        return out.to(self.dtype), {name: losses.get(name, zeros_T) for name in config.loss_names}

    def _auxiliary_loss(
        self, losses: dict[str, Tensor], length: int, ctx: ForwardContext
    ) -> Tensor | None:
        """Record the losses' sums over real tokens, and return this rank's term of the loss."""
        if not (losses and ctx.block_losses):
            return None
        parallel, sequence_parallel = self.build.parallel, self.build.tp_region.sequence_parallel
        real, copies = ctx.block_losses.tokens, self.tp_copies.size * self.cp_copies.size
        if sequence_parallel and self.tp_copies.size < parallel.tp.size:
            real = len(ctx.own_ids)
        elif not self.is_attention:
            real = max(0, real - parallel.cp.rank * length)
        sums = {name: values_T[:real].sum() / copies for name, values_T in losses.items()}
        # Ranks that run a plain block on the same tokens each keep a whole gradient of their own.
        repeats = 1 if sequence_parallel else parallel.tp.size // self.tp_copies.size
        return ctx.block_losses.add(self.spec.config, sums, repeats)


@contextmanager
def blaming_backward(model: nn.Module) -> Iterator[None]:
    """Name the block whose backward pass an exception came from. Autograd keeps no such frame."""
    try:
        yield
    except Exception as error:
        running = [m for m in model.modules() if isinstance(m, UserBlock) and m.in_backward]
        trace, in_autograd = error.__traceback__, False
        while trace:
            in_autograd |= trace.tb_frame.f_code is torch.autograd.backward.__code__
            trace = trace.tb_next
        if not (running and in_autograd and is_users_fault(error)):
            raise
        failure = f"the backward pass of {running[-1].spec.config} failed"
        raise TrainingError(f"{failure}: {describe_error(error)}") from error


def _versions(tensors: dict[str, Tensor]) -> dict[str, tuple[int, int]]:
    """What changes when a tensor is written to or replaced. Inference mode keeps no count."""
    return {name: (id(x), x._version) for name, x in tensors.items() if not x.is_inference()}
