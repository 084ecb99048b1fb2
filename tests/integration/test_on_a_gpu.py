"""The kernels that only a GPU can run, against plain fp32 on the CPU."""

import pytest
import torch

from megatron_lite.kernels.apex import load_apex_norms
from megatron_lite.kernels.libraries import Unavailable
from megatron_lite.kernels.transformer_engine import load_transformer_engine
from tests.integration.gpu_jobs import JOB, MODELS, TE
from tests.support import launch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def require(load):
    if isinstance(library := load(torch.device("cuda")), Unavailable):
        pytest.skip(f"{load.__name__}: {library.reason}")
    return library


@pytest.fixture(scope="module", params=MODELS)
def assert_follows_fp32(request):
    job = f"{JOB} {MODELS[request.param]}"
    reference = launch(job, "--distributed-backend gloo").events("train")

    def check(flags, kernels, rtol):
        run = launch(job, flags)
        assert f"kernels: {kernels}" in run.output
        assert "Triton is not used" not in run.output and "its trial" not in run.output
        for key, tolerance in (("loss", rtol), ("grad_norm", 10 * rtol)):
            actual, expected = ([r[key] for r in side] for side in (run.events("train"), reference))
            assert actual == pytest.approx(expected, rel=tolerance)

    return check


def test_local_in_bf16(assert_follows_fp32):
    assert_follows_fp32("--bf16", "local, torch.compile, Triton", 5e-3)


@pytest.mark.parametrize(
    "options",
    [
        "--window-size 15,0",
        "--window-size 15,0 --softmax-type learnable --attn-logit-softcapping 1",
    ],
)
def test_attention_options_run_fused_and_follow_fp32(options):
    job = f"{JOB} {MODELS['packed llama']} {options} --window-attn-skip-freq 2"
    run, reference = launch(job, "--bf16"), launch(job, "--distributed-backend gloo")
    assert "attention with a window" in run.output and "plain torch" not in run.output
    assert run.losses == pytest.approx(reference.losses, rel=5e-3)


def test_apex_norms(assert_follows_fp32):
    require(load_apex_norms)
    assert_follows_fp32("--fp16 --loss-scale 1024", "local, apex norms", 5e-3)


def test_transformer_engine_in_bf16(assert_follows_fp32):
    require(load_transformer_engine)
    assert_follows_fp32(f"--bf16 {TE}", "transformer_engine", 5e-3)


def test_transformer_engine_in_fp8_with_recomputation(assert_follows_fp32):
    if not require(load_transformer_engine).is_fp8_available():
        pytest.skip("this GPU has no FP8")
    flags = f"""--bf16 {TE} --fp8-format hybrid --fp8-recipe tensorwise
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"""
    assert_follows_fp32(flags, "transformer_engine, FP8", 2e-2)


@pytest.mark.parametrize("model", ["packed llama", "sparse"])
def test_deterministic_mode_repeats_itself_with_dropout(model):
    flags = "--bf16 --deterministic-mode --attention-dropout 0.1 --hidden-dropout 0.1"
    first, second = (launch(JOB, MODELS[model], flags).losses for _ in range(2))
    assert first == second
