"""The estimate of Muon's state and workspace against the tensors that real jobs hold."""

import re

import pytest

from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.spec.ranks import rank_groups
from tests.planner.peaks import report_peak
from tests.support import TINY_JOB, launch, words

JOB = f"""{TINY_JOB} --optimizer muon --hidden-size 128 --train-iters 2 --global-batch-size 4
    --micro-batch-size 1 --distributed-backend gloo"""
LLAMA = """--position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SLOW_JOBS = {
    "tensor-parallel": (2, f"{TP2} --num-layers 4"),
    "pipeline-zero1": (4, f"{LLAMA} {PP2} --num-layers 4 --optimizer dist_muon"),
    "experts": (2, f"{LLAMA} --num-experts 4 --expert-model-parallel-size 2"),
    "bf16-gradients": (1, f"{LLAMA} --bf16 --grad-reduce-in-bf16"),
    "lion-frozen": (1, "--muon-scalar-optimizer lion --vocab-size 8000 --freeze *.mlp.up.*"),
    "blockwise": (2, f"{LLAMA} {TP2} --muon-tp-mode blockwise"),
}


def estimates(flags, ranks):
    config = parse(words(JOB, flags), world_size=ranks).config
    stages = list(memory_per_stage(config.with_vocabulary(config.tokenizer.vocab_size)))
    stage_of = {r: p.index(r) for p in rank_groups(config.layout, "pp") for r in p}
    return [stages[stage_of[rank]] for rank in range(ranks)]


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, LLAMA, id="one process"),
        *(pytest.param(*job, id=name, marks=pytest.mark.slow) for name, job in SLOW_JOBS.items()),
    ],
)
def test_the_estimate_is_within_10_percent_where_the_update_is_the_peak(ranks, flags):
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    peaks = [int(peak) for _, peak in sorted(re.findall(r"rank (\d+) peak (\d+)", job.output))]
    ratios = [each.total / peak for each, peak in zip(estimates(flags, ranks), peaks, strict=True)]
    print("estimate / measured:", *(f"{ratio:.3f}" for ratio in ratios))  # shown by `pytest -s`
    assert ratios == pytest.approx([1] * ranks, abs=0.1)


def test_a_matrix_has_one_moment_and_the_rest_two():
    (muon,), (adam,) = estimates("", 1), estimates("--optimizer adam", 1)
    matrices = 2 * 12 * 128 * 128 + 16 * 128  # two layers, and the position table
    assert adam.optimizer - muon.optimizer == 4 * matrices
