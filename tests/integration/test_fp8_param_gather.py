"""--fp8-param-gather on real ranks, with the double in Transformer Engine's place.

The double keeps its rounded copy of a matrix in 16 bits, which is the size of the real two copies.
"""

import os
import re

import pytest
import torch

from megatron_lite.arguments.parse import parse
from megatron_lite.errors import ConfigError
from megatron_lite.kernels.choose import choose_kernels
from megatron_lite.parallel.buckets import ParamBucket
from megatron_lite.planner.fp8 import cached_fp8_bytes, replaced_elements
from megatron_lite.planner.memory import peak_memory
from megatron_lite.spec.model import spec_of
from tests.checkpoint.support import tensors_in
from tests.kernels.doubles import TRANSFORMER_ENGINE, With, install
from tests.kernels.doubles.transformer_engine import Float8CurrentScaling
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


@pytest.mark.parametrize(
    ("ranks", "flags", "reason"),
    [
        (2, "", None),
        (2, "--tensor-model-parallel-size 2", "with one data-parallel rank"),
        (2, "--num-distributed-optimizer-instances 2", "with one data-parallel rank"),
        (2, "--use-megatron-fsdp", "under ZeRO-3"),
        (2, "--freeze layers.*", "all of them are frozen"),
        (2, "--lora-rank 4", "all of them are frozen"),
    ],
)
def test_it_says_so_where_it_shards_nothing(ranks, flags, reason):
    invocation = parse(words(JOB, GATHER, flags), world_size=ranks, planning=True)
    notes = [note for note in invocation.notes if note.startswith(f"{GATHER} has no effect")]
    assert [reason in note for note in notes] == ([True] if reason else [])


def test_the_plan_gives_adapters_no_fp8_copies():
    plain, adapted = (
        parse(words(JOB, GATHER, flags), world_size=2, planning=True).config.with_vocabulary(64)
        for flags in ("", "--lora-rank 16")
    )
    layers = spec_of(adapted).layers
    assert cached_fp8_bytes(adapted, layers) == cached_fp8_bytes(plain, spec_of(plain).layers) > 0
    assert replaced_elements(adapted, layers) == (0, 0)


def test_a_backward_pass_that_would_read_the_freed_weights_is_refused(monkeypatch):
    def choose(flags):
        config = parse(words(JOB, "--fp8-recipe tensorwise", flags), world_size=2).config
        return choose_kernels(config, torch.device("cpu"), None)

    install(monkeypatch, TRANSFORMER_ENGINE)
    monkeypatch.setattr(Float8CurrentScaling, "backward_override", "high_precision", raising=False)
    assert "FP8" in choose("").description
    assert "FP8" in choose(f"{GATHER} --use-megatron-fsdp").description
    with pytest.raises(ConfigError, match=f"NVTE_BACKWARD_OVERRIDE=high_precision .* {GATHER}"):
        choose(GATHER)
