"""Each Triton kernel against plain torch in fp64: on a GPU, or else in Triton's interpreter."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from megatron_lite.config import OptimizerConfig
from megatron_lite.kernels.adam import FlatBuffers, TorchAdam
from megatron_lite.kernels.fused import FusedOps, Residual, VocabShard
from megatron_lite.kernels.gradients import attach_main_grad, main_grad
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.kernels.narrow_state import update_in_fp32
from megatron_lite.kernels.norm import LocalNorm
from megatron_lite.kernels.permutation import Permutation
from tests.kernels.triton.support import runs_kernels
from tests.oracle import GATES
from tests.support import GPT

pytest.importorskip("triton")

from megatron_lite.kernels.triton import adam, launcher
from megatron_lite.kernels.triton.ops import TritonOps
from megatron_lite.kernels.triton.partial_sums import partial_sums
from megatron_lite.kernels.triton.trials import TRIALS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter truncates to bf16 where a GPU rounds.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE.type == "cuda")]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# The interpreter is numpy, which warns of the logarithm of zero and of masked lanes.
pytestmark = [runs_kernels, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Seeds torch, makes programs take several turns at the rows, and records each launch."""
    torch.manual_seed(0)
    seen, real = [], launcher.launch

    def launch(kernel, grid, num_warps, **arguments):
        seen.append((kernel.__name__, arguments))
        real(kernel, grid, num_warps, **arguments)

    monkeypatch.setattr(launcher, "launch", launch)
    monkeypatch.setattr(launcher, "multiprocessors", lambda device: 1)
    return seen


def draw(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)


def parameter(dtype, size, trains=True):
    made = nn.Parameter(draw(dtype, size), requires_grad=trains)
    if trains:
        attach_main_grad(made, torch.ones(size, device=DEVICE))  # to be added to, not replaced
    return made


def twin(x):
    return None if x is None else x.detach().double().requires_grad_(x.requires_grad)


def assert_close(actual, expected, dtype):
    tolerance = max(2 * torch.finfo(dtype).eps, 4e-6)
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * scale)


def assert_same_both_ways(outputs, expected, leaves, twins, dtype):
    grads = [draw(dtype, *out.shape) for out in outputs]
    torch.autograd.backward(outputs, grads)
    torch.autograd.backward(expected, [grad.double() for grad in grads])
    for out, wanted in zip(outputs, expected, strict=True):
        assert out.dtype == dtype
        assert_close(out, wanted, dtype)
    for leaf, other in zip(leaves, twins, strict=True):
        if leaf is not None and leaf.requires_grad:
            is_parameter = isinstance(leaf, nn.Parameter)
            assert_close(main_grad(leaf) - 1 if is_parameter else leaf.grad, other.grad, dtype)


def kept(rows, width, dropout, seed):
    ones = LinearOutput(torch.ones(rows, width, device=DEVICE))
    return TritonOps(GPT, TRIALS).add(Residual(None, ones, dropout, seed)) != 0


ADD_NORM = {
    "LayerNorm": {},
    "RMSNorm": {"rms": True, "without": ["bias"], "dropout": 0},
    "zero-centred gain": {"offset": 1},
    "zero-centred RMSNorm": {"offset": 1, "rms": True},
    "bias already added": {"added": True, "dropout": 0},
    "after the embedding": {"without": ["stream", "bias"]},
    "start of a stage": {"without": ["update", "bias"], "dropout": 0},
    "end of a stage": {"outputs": [0], "norm": False},
    "end of a stage, no dropout": {"outputs": [0], "norm": False, "dropout": 0},
    "final norm": {"outputs": [1]},
    "unused norm": {"outputs": [0], "frozen": ["gain", "shift"]},
    "frozen parameters": {"frozen": ["bias", "gain", "shift"]},
    "frozen gain": {"frozen": ["gain"]},
    "frozen stream": {"frozen": ["stream"], "dropout": 0},
    "all frozen below": {"frozen": ["stream", "update", "bias"], "outputs": [1]},
    "only the bias trains": {"frozen": ["stream", "update", "gain", "shift"]},
    "one token": {"shape": (1, 7)},
    "no tokens": {"shape": (0, 32)},
    "wide": {"shape": (3, 4100), "frozen": ["gain", "shift"]},
}


@every_dtype
@pytest.mark.parametrize("case", ADD_NORM.values(), ids=ADD_NORM)
def test_add_norm(dtype, case):
    rows, width = case.get("shape", (133, 40))
    dropout, offset, frozen = (
        case.get("dropout", 0.25),
        case.get("offset", 0),
        case.get("frozen", ()),
    )
    leaves = {
        **{
            x: draw(dtype, rows, width).requires_grad_(x not in frozen)
            for x in ("stream", "update")
        },
        **{x: parameter(dtype, width, x not in frozen) for x in ("bias", "gain", "shift")},
    }
    missing = [*case.get("without", ()), *["shift"] * case.get("rms", False)]
    leaves |= dict.fromkeys([*missing, *["gain", "shift"] * (not case.get("norm", True))])
    model = replace(GPT, apply_layernorm_1p=bool(offset), norm_epsilon=0.01)
    ops = TritonOps(model, TRIALS)

    stream, update, bias, gain, shift = leaves.values()
    linear = None if update is None else LinearOutput(update, bias, case.get("added", False))
    x = Residual(stream, linear, dropout, seed=2**62 + 5)
    outputs = [ops.add(x)] if gain is None else ops.add_norm(x, LocalNorm(gain, shift, model))

    stream, update, bias, gain, shift = twins = [twin(leaf) for leaf in leaves.values()]
    total = 0 if stream is None else stream
    if update is not None:
        if bias is not None:
            update = update + bias - bias.detach() * case.get("added", False)
        total = total + update * kept(rows, width, dropout, x.seed) / (1 - dropout)
    expected = [total]
    if gain is not None and shift is not None:
        expected += [F.layer_norm(total, [width], gain + offset, shift, 0.01)]
    elif gain is not None:
        expected += [F.rms_norm(total, [width], gain + offset, 0.01)]
    used = case.get("outputs", [0, 1])
    outputs, expected = ([each[i] for i in used] for each in (outputs, expected))
    assert_same_both_ways(outputs, expected, leaves.values(), twins, dtype)


@every_dtype
def test_a_separate_add_gives_the_same_norm_bit_for_bit(dtype):
    ops, norm = TritonOps(GPT, TRIALS), LocalNorm(parameter(dtype, 48), parameter(dtype, 48), GPT)
    update = LinearOutput(draw(dtype, 48, 9).T, parameter(dtype, 48), bias_added=False)
    x = Residual(draw(dtype, 9, 96)[:, ::2], update, 0.1, seed=3)
    assert all(map(torch.equal, ops.add_norm(x, norm), ops.add_norm(Residual(ops.add(x)), norm)))


def test_add_norm_is_one_launch_each_way_and_keeps_no_mask(launches):
    gain, shift, bias = (parameter(torch.float32, 32) for _ in range(3))
    stream, update = (draw(torch.float32, 8, 32).requires_grad_() for _ in range(2))
    x, saved = Residual(stream, LinearOutput(update, bias, False), 0.1, seed=1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        outputs = TritonOps(GPT, TRIALS).add_norm(x, LocalNorm(gain, shift, GPT))
    sum(outputs).sum().backward()
    assert [t.shape for t in saved] == [(8, 32), (8,), (8,)]
    names = [name for name, _ in launches]
    assert names == ["_add_norm_forward", "_add_norm_backward", "_add_partial_sums"]


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_independent_across_rows_columns_and_seeds(dropout):
    seed = 2**40 + 1
    mask = kept(128, 512, dropout, seed)
    assert torch.equal(mask[:5, :100], kept(5, 100, dropout, seed))  # whatever the tiles are

    def assert_share(events, share):
        deviation = math.sqrt(share * (1 - share) / events.numel())
        assert abs(events.float().mean().item() - share) < 5 * deviation

    assert_share(~mask, dropout)
    shifted = [mask.roll(n, axis) for axis in (0, 1) for n in (1, 2, 3, 4, 64)]
    for other in (*shifted, kept(128, 512, dropout, seed + 1), kept(128, 512, dropout, 1)):
        assert_share(~mask & ~other, dropout**2)


def test_a_dropout_of_one_drops_everything():
    assert not kept(4, 64, 1.0, seed=0).any()


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "squared_relu": lambda x: x.relu() ** 2,
    "swiglu": lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
}


@every_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(131, 10), (3, 602), (0, 16)])
def test_activation(dtype, name, shape):
    leaves = (3 * draw(dtype, *shape)).requires_grad_(), parameter(dtype, shape[1])
    out = TritonOps(replace(GPT, activation=name), TRIALS).activation(LinearOutput(*leaves))
    x, bias = twins = [twin(leaf) for leaf in leaves]
    assert_same_both_ways(
        [out], [ACTIVATIONS[name](x + bias - bias.detach())], leaves, twins, dtype
    )


@every_dtype
@pytest.mark.parametrize(
    ("name", "offset", "limit"),
    [
        ("quick_geglu", 1.0, 2.5),
        ("swiglu", 0.0, 2.5),
        ("geglu", -1.0, None),
        ("geglu_tanh", 0, None),
    ],
)
def test_other_gates(dtype, name, offset, limit):
    model = replace(
        GPT, activation=name, glu_linear_offset=offset, activation_func_clamp_value=limit
    )
    values = 3 * draw(dtype, 9, 20)
    values[0] = 2.5  # torch's clamp passes the gradient at its bound
    leaves = values.requires_grad_(), parameter(dtype, 20)
    out = TritonOps(model, TRIALS).activation(LinearOutput(*leaves))
    x, bias = twins = [twin(leaf) for leaf in leaves]
    (gate, up), limit = (x + (bias - bias.detach())).chunk(2, dim=1), limit or math.inf
    expected = GATES[name](gate.clamp(max=limit)) * (up.clamp(-limit, limit) + offset)
    assert_same_both_ways([out], [expected], leaves, twins, dtype)


def rotated(x, angles, interleaved):
    pairs = torch.arange(angles.shape[-1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned, out = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles).exp(), x.clone()
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


@every_dtype
@pytest.mark.parametrize(
    ("rows", "heads", "size", "pairs", "interleaved", "has_bias"),
    [
        (133, (2, 2, 2), 8, 0, False, True),
        (11, (9, 3, 3), 64, 32, False, False),
        (5, (5, 5, 5), 20, 3, False, True),
        (5, (2, 1, 1), 24, 12, True, True),
        (1, (1, 1, 1), 7, 2, True, False),
        (0, (2, 1, 1), 8, 4, False, True),
    ],
)
def test_split_qkv(dtype, rows, heads, size, pairs, interleaved, has_bias):
    width, angles = sum(heads) * size, draw(torch.float64, rows, 1, pairs)
    leaves = draw(dtype, rows, width).requires_grad_(), parameter(dtype, width, has_bias)
    rotary = (angles.cos().float(), angles.sin().float()) if pairs else None
    ops = TritonOps(replace(GPT, rotary_interleaved=interleaved), TRIALS)
    q, k, v = ops.split_qkv(LinearOutput(*leaves), heads, rotary)
    # Attention kernels return gradients in whatever layout suits them.
    k.register_hook(lambda grad: grad.transpose(0, 1).contiguous().transpose(0, 1))
    v.register_hook(lambda grad: grad.transpose(1, 2).contiguous().transpose(1, 2))

    x, bias = twins = [twin(leaf) for leaf in leaves]
    parts = (x + bias - bias.detach()).view(rows, sum(heads), size).split(heads, dim=1)
    expected = [*(rotated(part, angles, interleaved) for part in parts[:2]), parts[2]]
    assert_same_both_ways([q, k, v], expected, leaves, twins, dtype)


def cross_entropy(ops, logits, labels, vocabulary, ranks, gain):
    """Every rank's losses, and their joined gradient. A first round collects what they exchange."""
    sent, width = [], logits.shape[1] // ranks

    def run(all_gather):
        losses = torch.empty(ranks, len(logits), device=DEVICE)
        shards = [
            shard.clone(memory_format=torch.contiguous_format) for shard in logits.split(width, 1)
        ]
        for rank, shard in enumerate(shards):
            real_size = min(max(vocabulary - rank * width, 0), width)
            vocab = VocabShard(rank * width, real_size, all_gather if ranks > 1 else None)
            ops.cross_entropy_(shard, labels, losses[rank], vocab, gain)
        return losses, torch.cat(shards, dim=1)

    run(lambda own: sent.append(own) or own)
    return run(lambda own: torch.cat(sent))


both_ops = pytest.mark.parametrize(
    "ops", [TritonOps(GPT, TRIALS), FusedOps(GPT)], ids=["triton", "plain"]
)


@every_dtype
@both_ops
@pytest.mark.parametrize(
    ("rows", "vocabulary", "padded", "ranks"),
    [(3, 17001, 17024, 1), (4, 7, 7, 1), (4, 90, 96, 2), (4, 33, 96, 3), (0, 8, 8, 2)],
)
def test_cross_entropy(dtype, ops, rows, vocabulary, padded, ranks):
    logits, gain = 3 * draw(dtype, rows, padded) - 20, 2.0**14
    logits[:, vocabulary:] = torch.nan  # padding is never read as a number
    labels = torch.linspace(0, vocabulary - 1, rows, device=DEVICE).long()
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(wide[:, :vocabulary], labels, reduction="none")
    expected.sum().backward()

    losses, grad = cross_entropy(ops, logits, labels, vocabulary, ranks, gain)
    assert_close(losses, expected.expand(ranks, -1), torch.float32)
    rtol = max(2 * torch.finfo(dtype).eps, 2e-5)
    torch.testing.assert_close(grad.double(), gain * wide.grad, rtol=rtol, atol=2**-23)
    assert torch.equal(cross_entropy(ops, logits, labels, vocabulary, ranks, None)[0], losses)


@every_dtype
@pytest.mark.parametrize("kernels", [TRIALS, ()], ids=["triton", "plain"])
@pytest.mark.parametrize(("cap", "ranks"), [(2.0, 1), (2.0, 3), (1e4, 1)])
def test_cross_entropy_under_a_soft_cap(dtype, kernels, cap, ranks):
    ops, gain = TritonOps(replace(GPT, final_logit_softcapping=cap), kernels), 2.0**14
    logits, labels = 3 * draw(dtype, 4, 96), torch.tensor([0, 7, 31, 32], device=DEVICE)
    logits[:, 33:] = torch.nan
    wide = logits.double().requires_grad_()
    expected = F.cross_entropy(cap * (wide[:, :33] / cap).tanh(), labels, reduction="none")
    expected.sum().backward()

    losses, grad = cross_entropy(ops, logits, labels, 33, ranks, gain)
    assert_close(losses, expected.expand(ranks, -1), torch.float32)
    assert_close(grad, gain * wide.grad, dtype)
    assert torch.equal(cross_entropy(ops, logits, labels, 33, ranks, None)[0], losses)


@every_dtype
@both_ops
def test_a_confident_targets_gradient_does_not_cancel(dtype, ops):
    others = torch.tensor([-0.5, -1.2, -1.3, -4.0, -9.0, -13.0], device=DEVICE)
    logits = torch.stack([torch.zeros_like(others), others], dim=1).to(dtype)
    losses, grad = cross_entropy(ops, logits, torch.zeros_like(others).long(), 2, 1, 2.0**14)
    expected = 2.0**14 * torch.expm1(-losses[0].double())
    assert (expected < 0).all()
    rtol = max(torch.finfo(dtype).eps, 2e-6)
    torch.testing.assert_close(grad[:, 0].double(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_overflow_in_the_logits_reaches_the_loss(value, ranks):
    logits, labels = draw(torch.float16, 2, 16), torch.zeros(2, dtype=torch.long, device=DEVICE)
    logits[1, 11] = value
    losses, _ = cross_entropy(TritonOps(GPT, TRIALS), logits, labels, 16, ranks, 1.0)
    assert losses.isfinite().tolist() == [[True, False]] * ranks


@every_dtype
@pytest.mark.parametrize("factor", [1.0, 2.0**-40])
def test_adam_is_torchs_adamw_and_touches_only_its_spans(dtype, factor):
    size = 3 * adam.BLOCK + 7
    spans = [slice(3, 5), slice(70, 2 * adam.BLOCK + 1), slice(size - 9, size)]
    inside = torch.zeros(size, dtype=torch.bool, device=DEVICE)
    for span in spans:
        inside[span] = True
    weights, grads = draw(torch.float32, 2, size)
    means, squares = torch.zeros(2, size, device=DEVICE)
    copy = torch.full_like(weights, 7, dtype=dtype) if dtype.itemsize == 2 else None
    config = OptimizerConfig(adam_beta1=0.8, adam_beta2=0.999, adam_eps=0.1)
    update = adam.TritonAdam(config, [FlatBuffers(weights, grads, [means, squares], copy, spans)])
    before, other = weights.clone(), weights[inside].double()
    oracle = torch.optim.AdamW([other], lr=0.1, betas=(0.8, 0.999), eps=0.1, weight_decay=0.2)

    for step in (1, 2, 3):
        grads.copy_(draw(torch.float32, size) / factor)
        other.grad = grads[inside].double() * factor
        update(step=step, lr=0.1, weight_decay=0.2, grad_factor=factor)
        oracle.step()
        assert torch.equal(grads == 0, inside)

    state = oracle.state[other]
    for ours, theirs in (
        (weights, other),
        (means, state["exp_avg"]),
        (squares, state["exp_avg_sq"]),
    ):
        assert_close(ours[inside], theirs, torch.float32)
    assert torch.equal(weights[~inside], before[~inside])
    assert not means[~inside].any() and not squares[~inside].any()
    assert copy is None or torch.equal(copy, weights.to(dtype).where(inside, 7))


def test_adam_on_bf16_gradients_and_moments_rounds_as_the_plain_one_does():
    size, config, sides = adam.BLOCK + 77, OptimizerConfig(), []
    for rule in (adam.TritonAdam, TorchAdam):
        torch.manual_seed(0)
        grads, *moments = torch.zeros(3, size, dtype=torch.bfloat16, device=DEVICE)
        each = FlatBuffers(draw(torch.float32, size), grads, moments, None, [slice(0, size)])
        update = update_in_fp32(rule, config, [each])
        assert isinstance(update, adam.TritonAdam) == (rule is adam.TritonAdam)
        for step in (1, 2, 3):
            grads.copy_(draw(torch.bfloat16, size))
            update(step=step, lr=0.1, weight_decay=0.2, grad_factor=0.37)
        sides.append(each)

    ours, plain = sides
    assert not ours.grads.any()
    # A last bit of fp32 can tip a rounding, in about one element of 10,000.
    differs = (torch.stack(ours.moments) != torch.stack(plain.moments)).any(dim=0)
    assert differs.sum() <= 5
    assert_close(ours.main_params[~differs], plain.main_params[~differs].double(), torch.float32)


def test_the_gradients_of_biases_and_experts_are_added_to_bf16_buffers():
    bias, terms = nn.Parameter(draw(torch.float32, 40)), draw(torch.float32, 300, 40).abs()
    attach_main_grad(bias, torch.ones(40, dtype=torch.bfloat16, device=DEVICE))
    with partial_sums([bias], len(terms)) as (rows,):
        rows.copy_(terms)
    assert_close(main_grad(bias), 1 + terms.double().sum(dim=0), torch.bfloat16)

    totals, grads = draw(torch.bfloat16, 2, 3, 30, 70)
    expected, experts = totals.double() + grads, torch.arange(3, device=DEVICE)
    TritonOps(GPT, TRIALS).add_expert_grads_(totals, grads, experts, experts + 1)
    assert_close(totals, expected, torch.bfloat16)


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "choices", "width", "drops"),
    [(5, 3, 24, False), (4, 2, 1030, True), (3, 1, 7, False), (0, 2, 8, False)],
)
def test_permute_and_the_weighted_sum(launches, dtype, tokens, choices, width, drops):
    ops, experts = TritonOps(GPT, TRIALS), torch.randint(4, (tokens, choices), device=DEVICE)
    kept = torch.arange(experts.numel(), device=DEVICE).view_as(experts) % 3 != (1 if drops else 3)
    order = Permutation.sorting(experts, kept if drops else None, int(kept.sum()))
    shapes = [(tokens, width), (int(kept.sum()), width), (tokens, choices)]
    x, y, weights = leaves = [draw(dtype, *shape).requires_grad_() for shape in shapes]
    x64, y64, weights64 = twins = [twin(leaf) for leaf in leaves]

    outputs = [order.permute(x, ops), order.unpermute(y, weights * kept, ops)]
    weighted = y64 * weights64.flatten()[order.slots_N, None]
    expected = [x64[order.sources_N], torch.zeros_like(x64).index_add(0, order.sources_N, weighted)]
    assert_same_both_ways(outputs, expected, leaves, twins, dtype)
    assert {name for name, _ in launches} == {"_sum_rows", "_sum_rows_backward"}


@every_dtype
@pytest.mark.parametrize("trained", [[0, 1, 2, 3], [1, 3]], ids=str)
@pytest.mark.parametrize("kernels", [TRIALS, []], ids=["triton", "plain"])
def test_the_gradient_of_an_expert_with_no_rows_is_never_read(dtype, trained, kernels):
    grads, counts = draw(dtype, 4, 30, 70), torch.tensor([2, 0, 1, 5], device=DEVICE)
    buffer = draw(torch.float32, len(trained), 2200)
    expected, grads[1] = buffer.clone(), 0
    expected[:, :2100] += grads[trained].flatten(1)
    grads[1] = math.nan
    totals, experts = buffer[:, :2100].unflatten(1, (30, 70)), torch.tensor(trained, device=DEVICE)
    TritonOps(GPT, kernels).add_expert_grads_(totals, grads, experts, counts)
    assert torch.equal(buffer, expected)
