"""Compiled functions against eager ones. A wrong graph can give right outputs, so gradients too."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from megatron_lite.kernels import functions
from megatron_lite.kernels.compiled import check_compiler, compile_over_tokens
from megatron_lite.kernels.fused import FusedOps
from megatron_lite.kernels.interface import LinearOutput
from megatron_lite.kernels.local import LocalKernels
from tests.support import CLAMPED, LLAMA

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def fresh_compiler(request):
    if "inductor" in request.node.name and (problem := check_compiler(DEVICE)):
        pytest.skip(f"torch.compile cannot run: {problem.reason}")
    torch.compiler.reset()


def draw(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE)


def pair(backend, **model):
    ops = partial(FusedOps, replace(LLAMA, **model))
    return ops(), ops(partial(compile_over_tokens, backend=backend))


def activate(ops, x):
    return ops.activation(LinearOutput(x))


def output_and_gradient(function, x):
    x = x.clone().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out, x, draw(*out.shape))[0]


def assert_same_for_any_token_count(eager, compiled, *shape):
    for stance, tokens in (("default", 24), ("fail_on_recompile", 7)):
        x = draw(tokens, *shape)
        with torch.compiler.set_stance(stance):
            actual = output_and_gradient(compiled, x)
        torch.testing.assert_close(actual, output_and_gradient(eager, x))
        assert type(actual[0].grad_fn).__name__ == "CompiledFunctionBackward"
        assert actual[1].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name", ["gelu", "gelu_tanh", "squared_relu", "swiglu", "geglu", "clamped"]
)
def test_activations(backend, name):
    eager, compiled = pair(backend, **CLAMPED if name == "clamped" else {"activation": name})
    assert_same_for_any_token_count(partial(activate, eager), partial(activate, compiled), 32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 4), (True, 2)])
def test_rotation_of_a_slice_of_the_heads(backend, interleaved, pairs):
    def rotate(ops, x):
        angles = draw(len(x), 1, pairs)
        return ops.apply_rotary_emb(x[:, :1], x[:, 1:4], (angles.cos(), angles.sin()))[1]

    eager, compiled = pair(backend, rotary_interleaved=interleaved)
    assert_same_for_any_token_count(partial(rotate, eager), partial(rotate, compiled), 5, 8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_joining_the_heads_of_latent_attention(backend):
    def join(ops, x):
        q, kv, key = (part.contiguous() for part in (x[:, :3, :10], x[:, 3:6], x[:, 6:, :4]))
        angles = draw(len(x), 1, 2)
        return torch.cat(ops.join_latent_heads(q, kv, key, (angles.cos(), angles.sin())), dim=-1)

    eager, compiled = pair(backend, rotary_interleaved=True)
    for stance, tokens in (("default", 24), ("fail_on_recompile", 7)):
        x = draw(tokens, 7, 11)
        with torch.compiler.set_stance(stance):
            actual = output_and_gradient(partial(join, compiled), x)
        torch.testing.assert_close(actual, output_and_gradient(partial(join, eager), x))
        assert "CompiledFunction" in actual[0].grad_fn.next_functions[0][0].name()


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_the_losses_softmax_writes_into_its_own_rows_of_the_buffer(backend):
    softmax_ = compile_over_tokens(functions.softmax_, backend)
    logsumexp = compile_over_tokens(functions.logsumexp, backend)
    for rows in (12, 5):
        logits = draw(12, 40).bfloat16()
        buffer, wide = logits.clone(), logits[:rows].float()
        torch.testing.assert_close(logsumexp(buffer[:rows]), wide.logsumexp(-1))
        torch.testing.assert_close(softmax_(buffer[:rows], 4.0), wide.logsumexp(-1))
        torch.testing.assert_close(
            buffer, torch.cat([4 * wide.softmax(-1), logits[rows:]]).bfloat16()
        )


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_so_does_the_softmax_under_a_soft_cap(backend):
    capped_softmax_ = compile_over_tokens(functions.capped_softmax_, backend)
    for rows in (12, 5):
        logits = draw(12, 40).bfloat16()
        buffer, tanh = logits.clone(), (logits[:rows, :37].float() / 2).tanh()
        total = capped_softmax_(buffer[:rows], 4.0, 2.0, 37)
        torch.testing.assert_close(total, (2 * tanh).logsumexp(-1))
        logits[:rows, :37], logits[:rows, 37:] = 4 * (2 * tanh).softmax(-1) * (1 - tanh**2), 0
        torch.testing.assert_close(buffer, logits)


def test_microbatches_of_different_lengths_are_recomputed_out_of_order():
    def gradients(ops):
        kernels = LocalKernels(LLAMA, torch.float32, DEVICE)
        inputs = [draw(tokens, 32).requires_grad_() for tokens in (8, 12, 5)]
        outputs = [kernels.recompute(partial(activate, ops), x) for x in inputs]
        for out in outputs:
            out.square().sum().backward()
        return [x.grad for x in inputs]

    torch.testing.assert_close(*map(gradients, pair("aot_eager")))


def test_a_function_takes_two_graphs_over_training_evaluation_and_all_lengths():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    _, ops = pair(backend)
    for tokens, trains, grad_mode in product((24, 1, 7, 4, 0, 64), (True, False), (True, False)):
        qkv, angles = draw(tokens, 64).requires_grad_(trains), draw(tokens, 1, 4)
        with torch.set_grad_enabled(grad_mode):
            q, _, _ = ops.split_qkv(LinearOutput(qkv * 2), (4, 2, 2), (angles.cos(), angles.sin()))
            out = activate(ops, qkv * 2)
        assert q.requires_grad == out.requires_grad == (trains and grad_mode)
    assert len(graphs) == 2 * 2  # the rotation's and the activation's


def test_other_models_in_the_process_do_not_use_up_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for width in (4, 6, 8):
            eager, compiled = pair("eager")
            torch.testing.assert_close(
                *(activate(ops, draw(5, width)) for ops in (eager, compiled))
            )


def test_a_compiler_that_cannot_work_is_found_at_start_up(monkeypatch):
    def no_triton(graph, inputs):
        raise RuntimeError("Cannot find a working triton installation")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", partial(real, backend="aot_eager"))
    assert check_compiler(DEVICE) is None
    monkeypatch.setattr(torch, "compile", partial(real, backend=no_triton))
    assert "Cannot find a working triton" in check_compiler(DEVICE).reason
    monkeypatch.setattr(torch, "compile", partial(real, disable=True))
    assert "switched off" in check_compiler(DEVICE).reason
