import sys
from dataclasses import replace

import pytest
import torch

from megatron_lite.config import Fp8Config, KernelConfig, OptimizerConfig
from megatron_lite.errors import ConfigError
from megatron_lite.kernels import adam, libraries
from megatron_lite.kernels.choose import choose_kernels
from tests.kernels import doubles
from tests.kernels.doubles import APEX, TRANSFORMER_ENGINE, install
from tests.support import tiny_config

CPU = torch.device("cpu")
NOT_USED = "local; Transformer Engine is not used, because "


def choose(**settings):
    return choose_kernels(replace(tiny_config(), kernels=KernelConfig(**settings)), CPU, None)


@pytest.mark.parametrize(
    ("installed", "settings", "description"),
    [
        ([TRANSFORMER_ENGINE, APEX], {"dtype": "bfloat16"}, "transformer_engine"),
        ([TRANSFORMER_ENGINE, APEX], {}, "transformer_engine, local attention"),
        ([TRANSFORMER_ENGINE, APEX], {"transformer_impl": "local"}, "local, apex norms"),
        ([TRANSFORMER_ENGINE, APEX], {"dtype": "float64"}, "local"),
        ([APEX], {}, "local, apex norms"),
        ([], {}, "local"),
        ([], {"transformer_impl": "transformer_engine"}, NOT_USED + "it is not installed"),
    ],
)
def test_the_best_kernels_that_can_run_are_chosen(monkeypatch, installed, settings, description):
    install(monkeypatch, *installed)
    assert choose(**settings).description == description


def test_without_a_gpu_it_falls_back_and_refuses_fp8():
    reason = "it needs a CUDA device, and this run is on cpu"
    assert choose().description == "local"
    assert choose(transformer_impl="transformer_engine").description == NOT_USED + reason
    with pytest.raises(ConfigError, match=f"--fp8-format hybrid needs .*, but {reason}"):
        choose(fp8=Fp8Config())


def test_an_install_without_its_extension_is_reported_in_one_line(monkeypatch):
    def fail(name):
        raise RuntimeError("Found an empty\nmeta package.\n\nTo install it, ...")

    install(monkeypatch)
    monkeypatch.setattr(libraries, "import_module", fail)
    reason = "importing it raised RuntimeError: Found an empty meta package"
    assert choose().description == NOT_USED + reason


def test_an_old_release_is_not_used(monkeypatch):
    install(monkeypatch, TRANSFORMER_ENGINE)
    del sys.modules["transformer_engine.pytorch"].autocast
    assert choose().description == NOT_USED + "it is older than release 2.9"


def test_apex_without_its_extension_is_not_used(monkeypatch):
    install(monkeypatch, APEX)
    monkeypatch.setitem(sys.modules, "fused_layer_norm_cuda", None)
    assert choose().description == "local"


def test_fp8_is_refused_where_the_gpu_or_the_sizes_do_not_allow_it(monkeypatch):
    install(monkeypatch, TRANSFORMER_ENGINE)
    choose(fp8=Fp8Config()).linear(32, 48, bias=False)
    with pytest.raises(ConfigError, match="multiples of 32, but one is 48 x 32"):
        choose(fp8=Fp8Config(recipe="mxfp8")).linear(32, 48, bias=False)
    doubles.state.fp8_available = False
    with pytest.raises(ConfigError, match="delayed cannot run on this GPU: Device compute"):
        choose(fp8=Fp8Config())


@pytest.mark.parametrize(
    ("fp8", "recipe"),
    [
        (
            Fp8Config("e4m3", "delayed", 2, 16, "max"),
            doubles.transformer_engine.DelayedScaling(
                fp8_format=doubles.transformer_engine.Format.E4M3,
                margin=2,
                amax_history_len=16,
                reduce_amax=False,
            ),
        ),
        (Fp8Config("hybrid", "tensorwise"), doubles.transformer_engine.Float8CurrentScaling()),
        (Fp8Config("e4m3", "blockwise"), doubles.transformer_engine.Float8BlockScaling()),
        (
            Fp8Config("hybrid", "mxfp8"),
            doubles.transformer_engine.MXFP8BlockScaling(
                fp8_format=doubles.transformer_engine.Format.HYBRID
            ),
        ),
    ],
)
def test_the_fp8_flags_become_a_recipe(monkeypatch, fp8, recipe):
    install(monkeypatch, TRANSFORMER_ENGINE)
    with choose(fp8=fp8).forward_region(is_first_microbatch=True):
        assert doubles.state.recipe == recipe


@pytest.mark.parametrize(
    ("installed", "dtype", "tolerance"),
    [
        ([], torch.float64, 1e-14),
        ([], torch.float32, 1e-6),
        ([TRANSFORMER_ENGINE, APEX], torch.float64, 1e-14),
        ([APEX], torch.float32, 1e-6),
        ([TRANSFORMER_ENGINE], torch.float32, 1e-6),
    ],
)
@pytest.mark.parametrize("factor", [1.0, 0.3, 2.0**-40])
def test_every_adam_is_torchs_adamw(monkeypatch, installed, dtype, tolerance, factor):
    install(monkeypatch, *installed)
    monkeypatch.setattr(adam, "MAX_TENSOR_ELEMENTS", 64)
    draw = torch.Generator().manual_seed(0)
    weights = torch.randn(208, dtype=dtype, generator=draw)
    grads, means, squares = torch.zeros(3, 208, dtype=dtype)
    buffers = adam.FlatBuffers(
        weights, grads, [means, squares], None, [slice(0, 203), slice(203, 208)]
    )
    config = OptimizerConfig(adam_beta1=0.8, adam_beta2=0.95, adam_eps=0.1)
    update = choose(dtype=str(dtype).removeprefix("torch.")).adam(config, [buffers])
    twin = weights.clone()
    oracle = torch.optim.AdamW([twin], lr=0.1, betas=(0.8, 0.95), eps=0.1, weight_decay=0.2)

    for step in (1, 2, 3):
        twin.grad = torch.randn(208, dtype=dtype, generator=draw)
        grads.copy_(twin.grad / factor)
        update(step=step, lr=0.1, weight_decay=0.2, grad_factor=factor)
        oracle.step()

    expected = [twin, *(oracle.state[twin][key] for key in ("exp_avg", "exp_avg_sq"))]
    torch.testing.assert_close([weights, means, squares], expected, rtol=0, atol=tolerance)
    assert ("adam" in doubles.state.seen) == (bool(installed) and dtype != torch.float64)


def test_without_triton_a_gpu_gets_the_plain_operations_and_is_told(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr("megatron_lite.kernels.choose.runs_triton", lambda device: True)
    monkeypatch.setitem(sys.modules, "triton", None)
    names = "add-norm, activation, qkv, cross-entropy, Adam"
    assert (
        choose().description
        == f"local; Triton is not used for {names}, because it is not installed"
    )
    assert choose(dtype="float64").description == "local"
