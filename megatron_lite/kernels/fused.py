"""The operations between matrix products, each of which a GPU runs as one kernel.

`FusedOps` defines them in plain torch. `triton.ops.TritonOps` and `cpu.CpuOps` are faster versions,
which are compared with it and fall back on it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config import ModelConfig
from megatron_lite.kernels import activations, functions
from megatron_lite.kernels.gradients import main_grad
from megatron_lite.kernels.interface import LinearOutput, Norm

Rotary = tuple[Tensor, Tensor]
"""The cosines and sines of the rotary angles, each [tokens, 1, pairs]."""

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Residual(NamedTuple):
    """The hidden states `stream + dropout(update)`, with the add left for the next norm to do.

    Either term may be missing.
    """

    stream: Tensor | None
    update: LinearOutput | None = None
    dropout: float = 0.0
    seed: int = 0  # of the dropout's mask


class VocabShard(NamedTuple):
    """The part of the vocabulary that this tensor-parallel rank has logits for."""

    first_id: int
    real_size: int  # any columns after these are padding
    all_gather: Callable[[Tensor], Tensor] | None = None  # along dimension 0; None with one rank


class FusedOps:
    """The operations in plain torch. `compiler` wraps those that `torch.compile` can fuse."""

    def __init__(self, model: ModelConfig, compiler: Compiler = lambda function: function) -> None:
        self.model = model
        self._any_activation = compiler(activations.activation)
        self._apply_rotary_emb = compiler(functions.apply_rotary_emb_to_both)
        self._sum_rows = compiler(functions.sum_rows)
        self._sum_rows_backward = compiler(functions.sum_rows_backward)
        self._join_latent_heads = compiler(functions.join_latent_heads)
        self._logsumexp = compiler(functions.logsumexp)
        self._softmax_ = compiler(functions.softmax_)
        self._capped_softmax_ = compiler(functions.capped_softmax_)

    def add(self, x: Residual) -> Tensor:
        """Megatron's `bias_dropout_add`: the hidden states that `x` stands for."""
        if x.update is None:
            assert x.stream is not None
            return x.stream
        update = with_bias(x.update)
        if x.dropout:
            with seeded(update.device, x.seed):
                update = torch.native_dropout(update, x.dropout, True)[0]
        return update if x.stream is None else x.stream + update

    def add_norm(self, x: Residual, norm: Norm) -> tuple[Tensor, Tensor]:
        """`add(x)`, and its norm."""
        total = self.add(x)
        return total, norm(total)

    def activation(self, x: LinearOutput) -> Tensor:
        """The MLP's non-linearity. If gated, `x` is the gate's columns and then the up's."""
        return self._activation(with_bias(x))

    def _activation(self, x: Tensor) -> Tensor:
        model = self.model
        out: Tensor = self._any_activation(
            x, model.activation, model.glu_linear_offset, model.activation_func_clamp_value
        )
        return out

    def split_qkv(
        self, qkv: LinearOutput, heads: Sequence[int], rotary: Rotary | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as [tokens, heads, head size], given each one's number of heads."""
        q, k, v = with_bias(qkv).unflatten(1, (sum(heads), -1)).split_with_sizes(heads, dim=1)
        if rotary is None:
            return q, k, v
        # As a view, v would keep the unrotated q and k alive.
        return *self.apply_rotary_emb(q, k, rotary), v.contiguous()

    def apply_rotary_emb(self, q: Tensor, k: Tensor, rotary: Rotary) -> tuple[Tensor, Tensor]:
        q, k = self._apply_rotary_emb(q, k, *rotary, self.model.rotary_interleaved)
        return q, k

    def join_latent_heads(
        self, q: Tensor, kv: Tensor, key: Tensor, rotary: Rotary | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Assemble MLA's q, k and v from the outputs of its up projections, and apply RoPE."""
        cos, sin = rotary or (None, None)
        q, k, v = self._join_latent_heads(q, kv, key, cos, sin, self.model.rotary_interleaved)
        return q, k, v

    def sum_rows(self, rows_TK: Tensor, x_NH: Tensor, weights_TK: Tensor | None) -> Tensor:
        """MoE's unpermute: for each token, the weighted sum of the rows that `rows_TK` names."""
        out: Tensor = self._sum_rows(rows_TK, x_NH, weights_TK)
        return out

    def sum_rows_backward(
        self, tokens_N: Tensor, grad_TH: Tensor, x_NH: Tensor, weights_N: Tensor
    ) -> tuple[Tensor, Tensor]:
        grad_NH, grad_N = self._sum_rows_backward(tokens_N, grad_TH, x_NH, weights_N)
        return grad_NH, grad_N

    def add_expert_grads_(
        self, totals: Tensor, grads: Tensor, experts: Tensor, counts_E: Tensor
    ) -> None:
        """`totals += grads[experts]`, for the experts that have rows. It may overwrite `grads`.

        A grouped product can leave the gradient of an expert with no rows uninitialised.
        """
        grads.masked_fill_((counts_E == 0)[:, None, None], 0)
        totals.add_(grads if len(experts) == len(grads) else grads.index_select(0, experts))

    def linear_cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        buffer: Tensor,
        labels: Tensor,
        losses: Tensor,
        vocab: VocabShard,
        grad_scale: float | None,
    ) -> tuple[Tensor, Tensor | None]:
        """`cross_entropy_` of the logits `x @ weight.T`, which are made in `buffer`.

        Returns their gradient, and the factors by which each row must still be multiplied, if any.
        """
        logits = self.logits(x, weight, buffer)
        self.cross_entropy_(logits, labels, losses, vocab, grad_scale)
        return logits, None

    def logits(self, x: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        return torch.mm(x, weight.T, out=buffer[: len(x) * len(weight)].view(len(x), -1))

    def cross_entropy_(
        self,
        logits: Tensor,
        labels: Tensor,
        losses: Tensor,
        vocab: VocabShard,
        grad_scale: float | None,
    ) -> None:
        """Write each row's loss to `losses`, and its gradient times `grad_scale` over `logits`.

        The model's soft cap is applied here, so the gradient is that of the logits before the cap.
        Without `grad_scale` there is no gradient, but `logits` may still be overwritten.
        """
        logits[:, vocab.real_size :] = functions.PADDING_LOGIT
        offsets = labels - vocab.first_id
        columns = offsets.clamp(0, logits.shape[1] - 1)
        is_here, columns = columns == offsets, columns[:, None]
        target = torch.where(is_here, logits.gather(1, columns)[:, 0], 0).to(losses.dtype)

        if cap := self.model.final_logit_softcapping:
            target = functions.softcap(target, cap)
            log_sum = own_log_sum = self._own_capped_softmax_(
                logits, grad_scale, cap, vocab.real_size
            )
        else:
            log_sum = own_log_sum = self._own_softmax_(logits, grad_scale)
        if vocab.all_gather:
            log_sums, targets = vocab.all_gather(torch.stack([own_log_sum, target])[None]).unbind(1)
            log_sum, target = log_sums.logsumexp(dim=0), targets.sum(dim=0)
        torch.sub(log_sum, target, out=losses)
        if grad_scale is None:
            return

        if vocab.all_gather:
            logits.mul_((own_log_sum - log_sum).exp()[:, None])
        # Probability minus one is taken from the loss: in 16 bits the subtraction would cancel.
        at_target = grad_scale * torch.expm1(-losses[:, None])
        if cap:
            at_target *= 1 - (target[:, None] / cap).square()
        at_target = at_target.to(logits.dtype)
        logits.scatter_(1, columns, at_target.where(is_here[:, None], logits.gather(1, columns)))

    def _own_softmax_(self, logits: Tensor, grad_scale: float | None) -> Tensor:
        """Each row's log-sum-exp. With `grad_scale`, leaves the scaled softmax in `logits`."""
        log_sum: Tensor = (
            self._logsumexp(logits) if grad_scale is None else self._softmax_(logits, grad_scale)
        )
        return log_sum

    def _own_capped_softmax_(
        self, logits: Tensor, grad_scale: float | None, cap: float, real_size: int
    ) -> Tensor:
        log_sum: Tensor = self._capped_softmax_(logits, grad_scale, cap, real_size)
        return log_sum


def with_bias(x: LinearOutput) -> Tensor:
    """The output with its bias added, as a tensor whose backward also gives the bias's gradient."""
    if x.bias is None:
        return x.values
    if not x.bias_added:
        return x.values + x.bias
    out: Tensor = _BiasGradient.apply(x.values, x.bias) if x.bias.requires_grad else x.values
    return out


class _BiasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        ctx.bias = bias
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = main_grad(ctx.bias)
        total.add_(grad.sum(dim=0, dtype=total.dtype))
        return grad, None


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the device's default generator, which torch's dropout uses, and restore it after."""
    generator = default_generator(device)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


def default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
