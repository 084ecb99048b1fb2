"""Windows, sinks, the soft cap, the scale and unequal head sizes, on each attention kernel."""

import sys
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.config import KernelConfig
from megatron_lite.kernels.attention import blockwise
from megatron_lite.kernels.attention.choose import attention_kinds
from megatron_lite.kernels.attention.local import AttentionBackends, LocalAttention
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import CoreAttentionSpec
from tests.kernels import doubles
from tests.kernels.doubles import FLASH_ATTENTION_3, FLASH_ATTENTION_4, TRANSFORMER_ENGINE
from tests.oracle import plain_attention
from tests.planner.peaks import TensorPeak
from tests.support import LLAMA, tiny_config

DENSE, PACKED = (128, 128), (5, 1, 30, 12)
WINDOW, SCALE = {"window_size": 3}, {"softmax_scale": 0.2}
SINKS, CAP = {"softmax_type": "learnable"}, {"attn_logit_softcapping": 1.5}
DROPOUT = {"attention_dropout": 0.1}
LATENT = {"multi_latent_attention": True, "num_query_groups": 4, "kv_channels": 16}
LATENT |= {"qk_head_dim": 8, "qk_pos_emb_head_dim": 8}
NARROW, WIDE = LATENT | {"v_head_dim": 8}, LATENT | {"v_head_dim": 24}


def batch(spec, lengths, dtype=torch.float64, groups=2):
    """q, k, v and any sinks' logits for four heads, and the sequences' boundaries."""
    tokens, generator = sum(lengths), torch.Generator().manual_seed(0)
    shapes = [(tokens, 4, spec.head_dim), (tokens, groups, spec.head_dim)]
    shapes += [(tokens, groups, spec.v_head_dim), *[(4,)] * spec.has_sinks]
    inputs = [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in shapes]
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return inputs, PackedSeqParams(tuple(lengths), max(lengths), cu_seqlens)


def call(attention, inputs, packed):
    return attention(*inputs[:3], packed, *inputs[3:])


def assert_matches_plain_torch(attention, spec, lengths, dtype, tolerance, groups=2):
    inputs, packed = batch(spec, lengths, dtype, groups)
    q, k, v, *sinks = (x.double() for x in inputs)
    qkv = (q, *(x.repeat_interleave(4 // groups, dim=1) for x in (k, v)))
    sequences = zip(*(x.split(list(lengths)) for x in qkv), strict=True)
    options = (spec.scale, spec.window, spec.softcap, *sinks)
    expected = torch.cat([plain_attention(*each, *options) for each in sequences]).to(dtype)
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    outputs = (call(attention, inputs, packed), expected)
    results = [(out, *torch.autograd.grad(out, inputs, grad)) for out in outputs]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def on_cpu(spec):
    return LocalAttention(spec, AttentionBackends())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=4),
    block=st.integers(1, 9),
    groups=st.sampled_from([1, 2, 4]),
    spec=st.builds(
        CoreAttentionSpec,
        head_dim=st.just(4),
        v_head_dim=st.sampled_from([4, 2, 6]),
        scale=st.sampled_from([None, 3.0]),
        window=st.none() | st.integers(0, 12),
        softcap=st.sampled_from([None, 0.7]),
        has_sinks=st.booleans(),
    ),
)
def test_any_mix_of_options_matches_plain_torch(lengths, block, groups, spec):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "QUERY_BLOCK", block)
        assert_matches_plain_torch(on_cpu(spec), spec, lengths, torch.float64, 1e-11, groups)


@pytest.mark.parametrize("logit", [-1e4, 1e4])
def test_a_sink_far_from_the_scores_takes_all_or_nothing(logit):
    spec = CoreAttentionSpec(4, 4, has_sinks=True)
    inputs, packed = batch(spec, (9,), torch.float32)
    inputs[3].data.fill_(logit)
    out = call(on_cpu(spec), inputs, packed)
    without = call(on_cpu(CoreAttentionSpec(4, 4)), inputs[:3], packed)
    torch.testing.assert_close(out, without * (logit < 0))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs))


def test_dropout_follows_the_seed_into_backward_and_keeps_the_mean(monkeypatch):
    monkeypatch.setattr(blockwise, "QUERY_BLOCK", 3)
    spec = CoreAttentionSpec(2, 2, dropout=0.25, window=3, softcap=2.0, has_sinks=True)
    inputs, packed = batch(spec, (5, 2))

    def attend(*inputs, seed=0):
        torch.manual_seed(seed)
        return call(on_cpu(spec), inputs, packed)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)
    assert not torch.equal(attend(*inputs), attend(*inputs, seed=1))

    spec = replace(spec, has_sinks=False)
    inputs, packed = batch(spec, (600,))
    inputs[2].data.fill_(1)
    assert attend(*inputs).mean().item() == pytest.approx(1, abs=0.03)
    torch.testing.assert_close(
        call(on_cpu(spec).eval(), inputs, packed), torch.ones(600, 8).double()
    )


@pytest.mark.parametrize("packs", [False, True], ids=["whole", "packed"])
@pytest.mark.parametrize(
    "options",
    [
        {"window": 16},
        {"window": 16, "softcap": 2.0, "has_sinks": True, "dropout": 0.1},
        {"softcap": 2.0},
        {"has_sinks": True, "dropout": 0.1},
        {"v_head_dim": 2, "dropout": 0.1},
    ],
    ids=" ".join,
)
def test_memory_is_linear_in_the_length_and_under_a_window_so_is_the_work(options, packs):
    spec, costs = replace(CoreAttentionSpec(4, 4), **options), []
    for length in (384, 768):
        inputs, packed = batch(spec, (7, length - 7) if packs else (length,), torch.float32)
        with TensorPeak() as tensors, FlopCounterMode(display=False) as counter:
            call(on_cpu(spec), inputs, packed).sum().backward()
        costs.append((tensors.peak, counter.get_total_flops()))
    memory, work = (long / short for short, long in zip(*costs, strict=True))
    assert memory < 2.1
    assert work < 2.1 if spec.window else work > 3


def choose(model, backend="auto", dtype="float16", deterministic_mode=False, length=128):
    """The start-up line, and the attention and the spec of each kind of layer."""
    config = tiny_config(replace(LLAMA, **model))
    chosen = KernelConfig(dtype, attention_backend=backend, deterministic_mode=deterministic_mode)
    config = replace(config, training=replace(config.training, seq_length=length), kernels=chosen)
    kernels, groups = (
        choose_kernels(config, torch.device("cpu"), None),
        config.model.num_query_groups,
    )
    kinds = [(kernels.attention(spec, 4, groups), spec) for spec in attention_kinds(config)]
    return kernels.description, kinds


def kernels_called(attention, spec, lengths):
    doubles.state.counts.clear()
    doubles.state.seen.clear()
    groups = 2 if spec.v_head_dim == spec.head_dim else 4
    assert_matches_plain_torch(attention.eval(), spec, lengths, torch.float16, 0.02, groups)
    in_te = [what.split()[-1] for what in doubles.state.seen if " on " in what]
    return " ".join([*doubles.state.counts, *in_te])


@pytest.fixture
def gpu(monkeypatch):
    def install(*libraries):
        doubles.install(monkeypatch, *libraries)
        doubles.install_gpu_attention(monkeypatch)

    return install


@pytest.mark.parametrize(
    ("model", "backend", "installed", "dense", "packed", "line"),
    [
        (WINDOW | SCALE, "auto", [], "flash 2", "flash 2", "with a window: FlashAttention-2"),
        (WINDOW, "fused", [], "flash 2", "flash 2", "cuDNN cannot run attention with a window"),
        (SCALE, "fused", [], "cudnn", "flash 2", "attention: cuDNN, or FlashAttention-2"),
        (NARROW, "auto", [], "", "flash 2", "head sizes: SDPA, or FlashAttention-2"),
        (WIDE, "fused", [], "cudnn", "flash 2", "head sizes: cuDNN, or FlashAttention-2"),
        (WIDE | WINDOW | CAP, "flash", [FLASH_ATTENTION_3], "newer flash", "newer flash", "-3 ("),
        (CAP | DROPOUT, "flash", [], "", "", "flash is not used, because torch's build of it has"),
        (SINKS | DROPOUT, "auto", [FLASH_ATTENTION_3], "", "", "sinks: blockwise, in plain torch"),
        (SINKS, "auto", [FLASH_ATTENTION_3, FLASH_ATTENTION_4], "newer flash", "newer flash", "-4"),
        (WINDOW | SINKS | SCALE, "auto", [TRANSFORMER_ENGINE], "FUSED", "FUSED", "engine"),
        (NARROW, "auto", [TRANSFORMER_ENGINE], "FUSED", "FUSED", "engine"),
        (CAP, "auto", [TRANSFORMER_ENGINE, FLASH_ATTENTION_3], "newer flash", "newer flash",
         "Transformer Engine's attention with a soft cap is not used, because a trial raised"),
    ],
)  # fmt: skip
def test_a_gpu_kernel_gets_the_options_that_it_has(
    gpu, model, backend, installed, dense, packed, line
):
    gpu(*installed)
    description, [kind] = choose(model, backend)
    assert line in description
    assert [kernels_called(*kind, lengths) for lengths in (DENSE, PACKED)] == [dense, packed]


def test_transformer_engine_caps_scores_where_it_has_flash_attention(gpu):
    gpu(TRANSFORMER_ENGINE)
    doubles.state.te_backends["FLASH"] = {"bshd", "thd"}
    assert kernels_called(*choose(CAP | WINDOW)[1][0], PACKED) == "FLASH"


def test_transformer_engine_owns_no_sinks_of_its_own(gpu):
    gpu(TRANSFORMER_ENGINE)
    _, [kind] = choose(SINKS)
    assert kernels_called(*kind, PACKED) == "FUSED" and not list(kind[0].parameters())


def test_each_kind_of_layer_has_its_own_kernel(gpu):
    gpu()
    description, kinds = choose(WINDOW | {"num_layers": 2, "window_attn_skip_freq": (1, 0)})
    assert "; attention with a window: FlashAttention-2; attention: SDPA, or" in description
    assert [kernels_called(*kind, DENSE) for kind in kinds] == ["flash 2", ""]


def test_a_window_that_no_sample_outgrows_changes_no_kernel(gpu):
    gpu()
    assert choose({"window_size": 127})[0] == choose({})[0] != choose({"window_size": 126})[0]


def test_a_kernel_whose_window_is_off_by_one_fails_its_trial(gpu):
    def one_too_many(*qkv, window_size, **options):
        wider = (window_size[0] + 1, 0)
        return doubles.flash_attention.flash_attn_varlen_func(*qkv, window_size=wider, **options)

    gpu(FLASH_ATTENTION_3)
    sys.modules["flash_attn_interface"].flash_attn_varlen_func = one_too_many
    description, [kind] = choose({"window_size": 100})
    assert "FlashAttention-3 is not used, because its results differ" in description
    assert kernels_called(*kind, DENSE) == "flash 2"


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (SINKS | DROPOUT, {}, "it has no dropout"),
        (WINDOW, {"dtype": "float64"}, "it has no float64 kernels"),
        (CAP, {"deterministic_mode": True}, "--deterministic-mode rules out torch.compile"),
    ],
)
def test_the_start_up_line_says_why_flex_attention_is_not_used(gpu, model, settings, reason):
    gpu()
    line = f"blockwise, in plain torch; flex attention is not used, because {reason}"
    assert line in choose(model, **settings)[0]


def test_on_a_cpu_the_start_up_line_names_the_layers_that_take_quadratic_memory():
    model = WINDOW | DROPOUT | {"num_layers": 2, "window_attn_skip_freq": (1, 0)}
    assert choose(model, dtype="float32")[0] == (
        "local; attention with a window: blockwise, in plain torch; "
        "attention: SDPA, which takes quadratic memory under --attention-dropout"
    )


@pytest.mark.parametrize(
    ("model", "length", "is_named"),
    [(DROPOUT, 4096, True), (DROPOUT, 2048, False), ({}, 4096, False)],
)
def test_a_plain_models_quadratic_memory_is_named_for_long_sequences(model, length, is_named):
    clause = "; attention: SDPA, which takes quadratic memory under --attention-dropout"
    assert choose(model, dtype="float32", length=length)[0] == "local" + clause * is_named


@pytest.mark.slow
def test_flex_attention_takes_what_flash_lacks_for_any_batch_in_few_graphs(gpu, monkeypatch):
    gpu()
    doubles.install_flex_attention(monkeypatch)
    description, [(attention, spec)] = choose(WINDOW | SINKS | CAP | SCALE)
    assert description.endswith("with a window and sinks and a soft cap: flex attention")
    with torch._dynamo.config.patch(recompile_limit=4):
        for lengths in ((1,), DENSE, (300, 84), (128, 500), (3, 700, 90), (1024,)):
            assert kernels_called(attention, spec, lengths) == ""
            inputs, packed = batch(spec, lengths, torch.float16)
            expected = call(attention, [inputs[0].detach(), *inputs[1:]], packed)
            with torch.no_grad():
                torch.testing.assert_close(call(attention, inputs, packed), expected)


@pytest.mark.slow
def test_flex_attention_never_runs_uncompiled(gpu, monkeypatch):
    gpu()
    doubles.install_flex_attention(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        description, _ = choose(SINKS)
    assert "blockwise, in plain torch; flex attention is not used, because" in description
    assert "torch.compile is switched off" in description


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 500), min_size=1, max_size=4), st.none() | st.integers(0, 400))
def test_the_block_mask_is_the_one_that_torch_derives(lengths, window):
    from megatron_lite.kernels.attention.flex import block_mask, flex

    lengths = (*lengths, 128 - sum(lengths) % 128)
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))

    def is_seen(batch, head, query, key):
        near = query - key <= (len(sequence) if window is None else window)
        return (sequence[query] == sequence[key]) & (key <= query) & near

    ours = block_mask(lengths, window, torch.device("cpu"))
    theirs = flex.create_block_mask(is_seen, None, None, len(sequence), len(sequence), "cpu")
    tensors = ([x for x in m.as_tuple() if isinstance(x, torch.Tensor)] for m in (ours, theirs))
    torch.testing.assert_close(*tensors)
