"""Which kernel each batch goes to, and that every one of them computes the same attention."""

import sys
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.config import KernelConfig
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.kernels.interface import PackedSeqParams
from megatron_lite.spec.core_attention import core_attention_spec
from tests.kernels import doubles
from tests.kernels.doubles import FLASH_ATTENTION_3, FLASH_ATTENTION_4, TRANSFORMER_ENGINE
from tests.support import LLAMA, TINY_JOB, launch, tiny_config

DENSE, PACKED = (128, 128), (5, 1, 30, 12)
NO_BACKEND = "a trial raised ValueError: No dot product attention backend is available"


@pytest.fixture
def gpu(monkeypatch):
    def install(*libraries, **abilities):
        doubles.install(monkeypatch, *libraries)
        doubles.install_gpu_attention(monkeypatch, **abilities)

    return install


def choose(backend="auto", dtype="float16", deterministic_mode=False, **model):
    config = tiny_config(replace(LLAMA, **model))
    config = replace(
        config,
        training=replace(config.training, seq_length=128),
        kernels=KernelConfig(
            dtype, attention_backend=backend, deterministic_mode=deterministic_mode
        ),
    )
    return choose_kernels(config, torch.device("cpu"), None)


def attention_of(kernels):
    return kernels.attention(core_attention_spec(kernels.model, 0).up_to(128), 4, 2)


def batch(lengths, dtype=torch.float16):
    """q, k and v as the model has them: views of one product's output, with grouped heads."""
    qkv = torch.randn(sum(lengths), 8, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    return qkv.requires_grad_(), PackedSeqParams(lengths, max(lengths), cu_seqlens)


def kernels_called(kernels, lengths):
    """Run one batch, hold its output and gradients to masked attention, and count the calls."""
    qkv, packed = batch(lengths, kernels.dtype)
    doubles.state.counts.clear()
    out = attention_of(kernels)(*qkv.split([4, 2, 2], dim=1), packed)

    mask = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool()
    q, k, v = qkv.float().transpose(0, 1).split([4, 2, 2])
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    expected = expected.transpose(0, 1).flatten(1).to(out.dtype)
    results = [(x, *torch.autograd.grad(x, qkv, expected.detach())) for x in (out, expected)]
    torch.testing.assert_close(*results, rtol=0.01, atol=0.01)
    return dict(doubles.state.counts)


@pytest.mark.parametrize(
    ("backend", "installed", "dense", "packed", "description"),
    [
        ("auto", [], None, "flash 2", "SDPA, or FlashAttention-2 for packed batches"),
        ("flash", [], "flash 2", "flash 2", "FlashAttention-2"),
        ("fused", [], "cudnn", "flash 2", "cuDNN, or FlashAttention-2 for packed batches"),
        ("auto", [FLASH_ATTENTION_3], "newer flash", "newer flash", "FlashAttention-3"),
        ("flash", [FLASH_ATTENTION_4], "newer flash", "newer flash", "FlashAttention-4"),
        ("fused", [FLASH_ATTENTION_3], "cudnn", "newer flash", "cuDNN, or FlashAttention-3"),
        ("flash", [TRANSFORMER_ENGINE], "flash 2", "flash 2", "FlashAttention-2"),
    ],
)
def test_a_batch_is_one_call_to_the_chosen_kernel(
    gpu, backend, installed, dense, packed, description
):
    gpu(*installed)
    kernels = choose(backend)
    assert f"; attention: {description}" in kernels.description
    assert kernels_called(kernels, DENSE) == ({dense: 1} if dense else {})
    assert kernels_called(kernels, PACKED) == {packed: 1}


@pytest.mark.parametrize(
    ("backend", "lengths", "kernel"), [("auto", PACKED, "flash 2"), ("fused", DENSE, "cudnn")]
)
def test_dropout_is_one_call_whose_mask_follows_the_seed_into_backward(
    gpu, backend, lengths, kernel
):
    gpu(FLASH_ATTENTION_3)
    attention = attention_of(choose(backend, attention_dropout=0.5))
    qkv, packed = batch(lengths)
    doubles.state.counts.clear()

    def attend(seed):
        torch.manual_seed(seed)
        return attention(*qkv.split([4, 2, 2], dim=1), packed)

    out = attend(1)
    assert doubles.state.counts == {kernel: 1}
    assert torch.equal(out, attend(1)) and not torch.equal(out, attend(2))
    # The output is linear in v, so <dL/dv, v> equals <dL/dout, out> only under the same mask.
    (grad,) = torch.autograd.grad(out, qkv, out.detach())
    through_v = (grad.float() * qkv)[:, 6:].sum().item()
    assert through_v == pytest.approx(out.float().square().sum().item(), rel=0.002)

    attention.eval()
    assert torch.equal(attend(1), attend(2))


@pytest.mark.parametrize("backend", ["flash", "fused"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"dtype": "float32"}, "it needs --bf16 or --fp16"),
        ({"kv_channels": 12}, "it needs a head size that is a multiple of 8, up to 256, not 12"),
        ({"kv_channels": 264}, "it needs a head size that is a multiple of 8, up to 256, not 264"),
        ({}, "torch rules it out on this GPU with head size 8, --seq-length 128 and"),
    ],
)
def test_a_backend_that_cannot_run_falls_back_with_a_notice(gpu, backend, settings, reason):
    gpu(FLASH_ATTENTION_3, flash=bool(settings), cudnn=bool(settings))
    assert choose(**settings).description == "local"
    kernels = choose(backend, **settings)
    notice = f"local; --attention-backend {backend} is not used, because {reason}"
    assert kernels.description.startswith(notice)
    assert kernels_called(kernels, DENSE) == kernels_called(kernels, PACKED) == {}


def test_on_the_cpu_every_backend_trains_alike_and_says_so():
    job = f"{TINY_JOB} --train-iters 2 --attention-dropout 0.1 --distributed-backend gloo"
    losses = launch(job).losses
    for backend, notice in {
        "fused": "--attention-backend fused is not used, because it needs a CUDA device",
        "unfused": "ignoring --attention-backend unfused",
    }.items():
        other = launch(job, "--attention-backend", backend)
        assert other.losses == losses and other.output.count(notice) == 1


def raises(*qkv, **options):
    raise RuntimeError("This flash attention build does not support backward.")


def ignores_the_boundaries(q, k, v, **options):
    whole = torch.tensor([0, len(q)], dtype=torch.int32)
    options |= {"cu_seqlens_q": whole, "cu_seqlens_k": whole}
    return doubles.flash_attention.flash_attn_varlen_func(
        q, k, v, **options | {"max_seqlen_q": len(q), "max_seqlen_k": len(q)}
    )


def loses_a_gradient(q, k, v, **options):
    return doubles.flash_attention.flash_attn_varlen_func(q, k.detach() + 0 * k, v, **options)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (raises, "a trial raised RuntimeError: This flash attention build does not support"),
        (ignores_the_boundaries, "its results differ from torch's"),
        (loses_a_gradient, "its results differ from torch's"),
    ],
)
@pytest.mark.parametrize(("others", "used"), [([], "2"), ([FLASH_ATTENTION_4], "4")])
def test_a_newer_kernel_that_fails_its_trial_gives_way(gpu, fault, reason, others, used):
    gpu(FLASH_ATTENTION_3, *others)
    sys.modules["flash_attn_interface"].flash_attn_varlen_func = fault
    kernels = choose("flash", "bfloat16")
    assert f"attention: FlashAttention-{used}" in kernels.description
    assert f"FlashAttention-3 is not used, because {reason}" in kernels.description


@pytest.mark.parametrize(("capability", "used"), [((8, 0), "2"), ((9, 0), "3"), ((10, 0), "4")])
def test_a_newer_kernel_runs_only_on_the_gpus_that_it_is_for(gpu, capability, used):
    gpu(FLASH_ATTENTION_3, FLASH_ATTENTION_4, capability=capability)
    assert f"attention: FlashAttention-{used}" in choose("flash").description


def test_deterministic_mode_reaches_the_newer_kernels(gpu):
    gpu(FLASH_ATTENTION_3)
    calls = kernels_called(choose(deterministic_mode=True), PACKED)
    assert calls == {"deterministic newer flash": 1}


@pytest.mark.parametrize(
    ("backend", "te_backends", "expected", "notice"),
    [
        ("auto", {"FLASH": "bshd thd", "FUSED": "bshd thd"}, ["FLASH", "FLASH"], None),
        ("fused", {"FLASH": "bshd thd", "FUSED": "bshd thd"}, ["FUSED", "FUSED"], None),
        ("auto", {"FUSED": "bshd"}, ["FUSED", "flash 2"], "for packed batches, because"),
        ("fused", {"FLASH": "thd", "FUSED": "bshd"}, ["FUSED", "flash 2"], "for packed batches,"),
        ("fused", {"FLASH": "bshd thd"}, ["cudnn", "flash 2"], "not used, because"),
    ],
)
def test_transformer_engine_gets_the_batches_that_it_can_fuse(
    gpu, backend, te_backends, expected, notice
):
    gpu(TRANSFORMER_ENGINE)
    doubles.state.te_backends = {name: formats.split() for name, formats in te_backends.items()}
    kernels = choose(backend)
    if notice:
        assert notice in kernels.description and NO_BACKEND in kernels.description
    else:
        assert kernels.description == "transformer_engine"
    for lengths, kernel in zip((DENSE, PACKED), expected, strict=True):
        doubles.state.seen.clear()
        ours = list(kernels_called(kernels, lengths))
        theirs = [what.split()[-1] for what in doubles.state.seen if " on " in what]
        assert ours + theirs == [kernel]


def test_transformer_engine_gets_no_float32_attention(gpu):
    gpu(TRANSFORMER_ENGINE)
    assert kernels_called(choose(dtype="float32"), PACKED) == {} and not doubles.state.seen


def test_transformer_engine_gets_strides_that_it_recognises_for_one_token(gpu):
    gpu(TRANSFORMER_ENGINE)
    qkv, packed = batch((1,))
    q, k, v = qkv.split([4, 2, 2], dim=1)
    out = attention_of(choose())(q, k * 2, v, packed)
    torch.testing.assert_close(out, v.repeat_interleave(2, dim=1).flatten(1))
    assert "thd" in doubles.state.seen
