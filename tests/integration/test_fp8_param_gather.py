"""--fp8-param-gather on real ranks, with the double in Transformer Engine's place.

The double keeps its rounded copy of a matrix in 16 bits, which is the size of the real two copies.
"""

import os
import re

import pytest
import torch

from megatron_lite.arguments.parse import parse
from megatron_lite.parallel.buckets import ParamBucket
from megatron_lite.planner.memory import peak_memory
from tests.checkpoint.support import tensors_in
from tests.kernels.doubles import TRANSFORMER_ENGINE, With
from tests.planner.peaks import TensorPeak
from tests.support import TINY_JOB, launch, words

JOB = f"""{TINY_JOB} --train-iters 3 --eval-iters 1 --eval-interval 2 --distributed-backend gloo
    --fp16 --loss-scale 64 --fp8-format hybrid --use-distributed-optimizer --clip-grad 0"""
GATHER = "--fp8-param-gather"
slow = pytest.mark.slow


def reporting(argv):
    """Prints this rank's peak memory, and how many gathers of whole weights training has made."""
    gather, gathers = ParamBucket.gather_weights, []

    def counted(bucket):
        gathers.append(bucket.sharding.weights and torch.is_grad_enabled())
        return gather(bucket)

    with pytest.MonkeyPatch.context() as patch, TensorPeak() as tensors:
        patch.setattr(ParamBucket, "gather_weights", counted)
        code = With([TRANSFORMER_ENGINE])(argv)
    if os.environ["RANK"] == "0":
        print(f"\npeak {tensors.peak} gathers {sum(gathers)}\n", end="", flush=True)
    return code


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(2, "--overlap-grad-reduce --overlap-param-gather", id="zero-1"),
        pytest.param(
            2,
            """--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads --num-experts 2
            --moe-layer-freq 2 --moe-ffn-hidden-size 32 --freeze *.experts.0.* *.proj.weight""",
            id="zero-2-experts-frozen",
            marks=slow,
        ),
        pytest.param(
            4,
            """--recompute-granularity full --num-layers 4 --pipeline-model-parallel-size 2
            --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 16
            --fp8-recipe tensorwise --first-last-layers-bf16""",
            id="interleaved-recomputed",
            marks=slow,
        ),
        pytest.param(
            4,
            "--pipeline-model-parallel-size 2 --pipeline-schedule zero-bubble",
            id="zero-bubble",
            marks=slow,
        ),
        pytest.param(
            2,
            """--optimizer muon --mtp-num-layers 2 --mtp-use-repeated-layer
            --position-embedding-type rope""",
            id="muon-mtp",
            marks=slow,
        ),
    ],
)
def test_it_changes_no_bit_of_training_or_evaluation(tmp_path, ranks, flags):
    losses, tensors = [], []
    for name, more in (("whole", ""), ("sharded", GATHER)):
        save = ("--save-interval 3 --save", tmp_path / name)
        job = launch(JOB, flags, more, *save, ranks=ranks, main=With([TRANSFORMER_ENGINE]))
        losses.append([record["loss"] for record in job.records if "loss" in record])
        tensors.append(tensors_in(tmp_path / name / "iter_0000003"))
    assert len(losses[0]) > 3 and losses[0] == losses[1]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@slow
def test_each_layer_is_gathered_once_a_step_and_saves_what_the_plan_says():
    flags = """--num-layers 8 --hidden-size 128 --ffn-hidden-size 512 --train-iters 2
        --eval-iters 0 --micro-batch-size 1 --global-batch-size 8 --use-megatron-fsdp
        --data-parallel-sharding-strategy optim_grads"""
    measured, estimated = [], []
    for more, expected_gathers in (("", 0), (GATHER, 8 * 2)):
        job = launch(JOB, flags, more, ranks=4, main=reporting)
        peak, gathers = map(int, re.search(r"peak (\d+) gathers (\d+)", job.output).groups())
        assert gathers == expected_gathers
        config = parse(words(JOB, flags, more), world_size=4).config
        measured.append(peak)
        estimated.append(peak_memory(config.with_vocabulary(config.tokenizer.vocab_size)))
    assert estimated == pytest.approx(measured, rel=0.1)
    layer = 2 * 128 * (4 * 128 + 2 * 512)  # three quarters of each go, and two are being gathered
    assert measured[0] - measured[1] >= estimated[0] - estimated[1] == (8 * 3 // 4 - 2) * layer
