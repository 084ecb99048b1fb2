"""The memory estimate against the tensors that real jobs hold."""

import re
from functools import partial

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.spec.ranks import rank_groups
from tests.planner.peaks import report_fake_peak, report_peak
from tests.support import TINY_JOB, launch, words

JOB = f"""{TINY_JOB}
    --num-layers 4 --hidden-size 64 --seq-length 128 --max-position-embeddings 128 --train-iters 2
    --distributed-backend gloo
"""
LLAMA = """
    --position-embedding-type rope --normalization RMSNorm --swiglu --ffn-hidden-size 192
    --group-query-attention --num-query-groups 2 --disable-bias-linear
    --untie-embeddings-and-output-weights
"""
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, "--hidden-dropout 0.1 --attention-dropout 0.1", id="dropout"),
        pytest.param(2, f"{LLAMA} {TP2} --sequence-parallel", id="sequence-parallel"),
        pytest.param(2, f"{PP2} --num-layers 5", id="uneven-pipeline"),
        pytest.param(
            2,
            f"{LLAMA} --use-distributed-optimizer --hidden-size 256 --seq-length 16",
            id="mostly-optimizer",
        ),
        pytest.param(1, f"{LLAMA} --recompute-granularity full --num-layers 6", id="recomputed"),
        pytest.param(2, f"{LLAMA} --context-parallel-size 2 --qk-layernorm", id="context-parallel"),
        pytest.param(1, f"{LLAMA} --skip-train --eval-iters 1", id="skip-train"),
        pytest.param(1, f"{LLAMA} --freeze embedding.* layers.[01].* *.mlp.*", id="frozen"),
        pytest.param(
            2,
            f"{PP2} --skip-train --eval-iters 1 --bf16 --hidden-size 1024 --seq-length 16",
            id="skip-train-mostly-weights",
            marks=slow,
        ),
        pytest.param(
            2,
            f"{PP2} --freeze embedding.* layers.[012].* --recompute-granularity full",
            id="frozen-stage",
            marks=slow,
        ),
        pytest.param(1, f"{LLAMA} --bf16 --global-batch-size 2", id="bf16", marks=slow),
        pytest.param(1, "--fp16 --global-batch-size 2 --loss-scale 8", id="fp16", marks=slow),
        pytest.param(1, "--vocab-size 20000 --optimizer sgd", id="mostly-logits", marks=slow),
        pytest.param(1, f"{LLAMA} --recompute-granularity selective", id="selective", marks=slow),
        pytest.param(
            1,
            "--attention-dropout 0.1 --recompute-activations --squared-relu",
            id="selective-dropout",
            marks=slow,
        ),
        pytest.param(
            1,
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
            id="block",
            marks=slow,
        ),
        pytest.param(
            2,
            f"{LLAMA} {PP2} --num-layers 8 --num-virtual-stages-per-pipeline-rank 2",
            id="interleaved",
            marks=slow,
        ),
        pytest.param(
            4,
            f"{LLAMA} --tensor-model-parallel-size 4 --global-batch-size 2",
            id="shared-kv-heads",
            marks=slow,
        ),
        pytest.param(8, f"{TP2} {PP2} --use-distributed-optimizer", id="3d", marks=slow),
    ],
)
def test_the_estimate_is_within_15_percent_on_every_rank(ranks, flags):
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job) == pytest.approx([1] * ranks, abs=0.15)


@slow
def test_the_estimate_is_within_15_percent_on_one_rank_of_a_70b_job():
    flags = f"""{LLAMA} --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672
        --num-attention-heads 64 --num-query-groups 8 --seq-length 8192 --vocab-size 128256
        --max-position-embeddings 8192 --bf16 --micro-batch-size 1 --global-batch-size 64
        --tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --sequence-parallel
        --use-distributed-optimizer"""
    second_stage = 128
    job = launch(JOB, flags, main=partial(report_fake_peak, second_stage, 512))
    assert estimated_over_measured(flags, 512, job) == pytest.approx([1], abs=0.15)


def estimated_over_measured(flags, world_size, job):
    config = parse(words(JOB, flags), world_size=world_size).config
    stages = list(memory_per_stage(config.with_vocabulary(config.tokenizer.vocab_size)))
    stage_of = {r: p.index(r) for p in rank_groups(config.layout, "pp") for r in p}
    ratios = [
        stages[stage_of[int(rank)]].total / int(peak)
        for rank, peak in sorted(re.findall(r"rank (\d+) peak (\d+)", job.output))
    ]
    print("estimate / measured:", *(f"{ratio:.3f}" for ratio in ratios))  # shown by `pytest -s`
    return ratios
