"""Whole jobs through the Triton kernels, in Triton's interpreter, against the plain operations."""

import os
import re
import warnings
from dataclasses import dataclass

import pytest
import torch

from megatron_lite import cli
from megatron_lite.kernels import choose
from tests.checkpoint.support import tensors_in
from tests.kernels.triton.support import IS_INTERPRETED, runs_kernels
from tests.support import TINY_JOB, launch

pytestmark = [
    runs_kernels,
    pytest.mark.slow,
    pytest.mark.skipif(not IS_INTERPRETED, reason="needs the interpreter"),
]

# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
JOB = f"""{TINY_JOB} --train-iters 3 --seq-length 8 --micro-batch-size 1 --global-batch-size 2
    --adam-eps 1e-4 --init-method-std 0.1 --weight-decay 0.1 --eval-iters 1 --eval-interval 9
    --split 95,5,0 --save-interval 3 --distributed-backend gloo"""
LLAMA = """--swiglu --ffn-hidden-size 64 --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --group-query-attention --num-query-groups 2"""
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --recompute-method block --recompute-num-layers 1"
ZERO1 = """--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
    --ddp-bucket-size 1000"""
DROPOUT = "--hidden-dropout 0.2"
ALWAYS = {"_add_norm_forward", "_add_norm_backward", "_join_qkv_grads", "_cross_entropy", "_adamw"}


@dataclass(frozen=True)
class OnTriton:
    """A `main` for `launch` that prints each kernel that the job, and not a trial, launches."""

    broken_on_rank_1: str | None = None

    def __call__(self, argv):
        from megatron_lite.kernels.triton import launcher, trials

        def launch_and_note(kernel, *arguments, **named):
            launched.add(kernel.__name__)
            real_launch(kernel, *arguments, **named)

        def find_problem(kernel, config, device):  # the real ones have tests of their own
            is_broken = kernel == self.broken_on_rank_1 and os.environ["RANK"] == "1"
            return "its trial failed" if is_broken else None

        warnings.simplefilter("ignore", RuntimeWarning)
        launched, real_launch = set(), launcher.launch
        launcher.launch, trials.find_problem = launch_and_note, find_problem
        choose.runs_triton = lambda device: True
        code = cli.main(argv)
        os.write(1, "".join(f"\nlaunched {name}\n" for name in launched).encode())
        return code


def run(folder, *flags, ranks=1, main=None):
    job = launch(JOB, "--save", folder, *flags, ranks=ranks, main=main, timeout=900)
    numbers = [r[key] for r in job.records for key in ("loss", "grad_norm") if r.get(key)]
    return job, (numbers, tensors_in(folder / "iter_0000003"))


def launched(job):
    return set(re.findall(r"launched (\w+)", job.output))


def assert_same(first, second):
    assert first[0] == pytest.approx(second[0], rel=2e-6)
    torch.testing.assert_close(first[1], second[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("ranks", "flags", "kernels"),
    [
        pytest.param(
            2,
            f"{TP} --sequence-parallel {RECOMPUTE} --apply-layernorm-1p",
            {"_activation_backward", "_row_statistics", "_add_partial_sums"},
            id="gpt, sequence parallel and recomputed",
        ),
        pytest.param(
            2,
            f"{LLAMA} {PP} --reset-attention-mask --reset-position-ids --iterations-to-skip 2",
            {"_split_qkv"},
            id="packed llama in a pipeline",
        ),
        pytest.param(
            2,
            f"{ZERO1} --global-batch-size 4 --recompute-granularity selective --qk-layernorm",
            {"_activation_backward"},
            id="ZeRO-1 with overlap",
        ),
        pytest.param(
            2,
            f"""{TP} --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.5
            --norm-placement sandwich --parallel-residual --residual-multiplier 0.5
            --final-logit-softcapping 1 --logits-divisor 2""",
            {"_activation_backward", "_row_statistics"},
            id="other forms of a layer",
        ),
        pytest.param(
            2,
            f"""{TP} --sequence-parallel {RECOMPUTE} --position-embedding-type rope --num-layers 3
            --freeze embedding.* layers.0.* layers.1.attention* *.k.bias *.up.bias *norm.weight""",
            {"_split_qkv"},
            id="frozen",
        ),
        pytest.param(
            2,
            f"""{LLAMA} --num-experts 4 --expert-model-parallel-size 2 --moe-aux-loss-coeff 0.1
            --moe-expert-capacity-factor 1""",
            {"_sum_rows", "_sum_rows_backward"},
            id="experts that drop tokens",
        ),
    ],
)
def test_losses_gradient_norms_and_checkpoints_are_the_plain_ones(tmp_path, ranks, flags, kernels):
    _, plain = run(tmp_path / "plain", flags, ranks=ranks)
    job, fused = run(tmp_path / "triton", flags, ranks=ranks, main=OnTriton())
    assert "kernels: local, Triton\n" in job.output and launched(job) >= ALWAYS | kernels
    assert_same(fused, plain)


def test_in_fp16_the_update_writes_the_weights_and_an_overflow_leaves_no_gradient(tmp_path):
    flags = "--fp16 --initial-loss-scale 524288 --hysteresis 1 --train-iters 6 --lr 1e-2"
    plain, fused = (
        run(tmp_path / name, flags, main=main)[0].events("train")
        for name, main in (("plain", None), ("triton", OnTriton()))
    )
    skipped = [record["grad_norm"] is None for record in fused]
    assert skipped[0] and not any(skipped[-2:])
    for key in ("loss", "grad_norm"):
        actual, expected = ([record[key] or 0 for record in side] for side in (fused, plain))
        assert actual == pytest.approx(expected, rel=3e-3)


def test_dropout_masks_survive_recomputation_stage_ends_and_tensor_parallelism(tmp_path):
    _, alone = run(tmp_path / "alone", DROPOUT, main=OnTriton())
    _, split = run(tmp_path / "split", DROPOUT, TP, PP, RECOMPUTE, ranks=4, main=OnTriton())
    assert_same(split, alone)
    assert alone[0] != pytest.approx(run(tmp_path / "none")[1][0], rel=1e-3)


def test_if_one_rank_must_fall_back_on_torchs_dropout_all_do(tmp_path):
    _, plain = run(tmp_path / "plain", DROPOUT, TP, ranks=2)
    job, mixed = run(tmp_path / "mixed", DROPOUT, TP, ranks=2, main=OnTriton("add-norm"))
    assert "Triton is not used for add-norm, because on rank 1 its trial failed" in job.output
    assert "_adamw" in launched(job) and "_add_norm_forward" not in launched(job)
    assert_same(mixed, plain)


def test_multi_token_prediction_gives_the_same_numbers_through_the_kernels(tmp_path):
    flags = f"{LLAMA} {TP} --num-layers 1 --mtp-num-layers 2 --mtp-use-repeated-layer"
    flags += " --mtp-loss-scaling-factor 2"
    job, ours = run(tmp_path / "triton", flags, ranks=2, main=OnTriton())
    assert launched(job) >= ALWAYS
    assert_same(ours, run(tmp_path / "plain", flags, ranks=2)[1])
