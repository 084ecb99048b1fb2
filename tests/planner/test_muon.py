"""The estimate of Muon's state and workspace against the tensors that real jobs hold."""

import pytest

from tests.planner.estimates import PP2, TP2, estimated_over_measured, estimates_by_rank
from tests.planner.peaks import report_peak
from tests.support import TINY_JOB, launch

JOB = f"""{TINY_JOB} --optimizer muon --hidden-size 128 --train-iters 2 --global-batch-size 4
    --micro-batch-size 1 --distributed-backend gloo"""
LLAMA = """--position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
SLOW_JOBS = {
    "tensor-parallel": (2, f"{TP2} --num-layers 4"),
    "pipeline-zero1": (4, f"{LLAMA} {PP2} --num-layers 4 --optimizer dist_muon"),
    "experts": (2, f"{LLAMA} --num-experts 4 --expert-model-parallel-size 2"),
    "bf16-gradients": (1, f"{LLAMA} --bf16 --grad-reduce-in-bf16"),
    "lion-frozen": (1, "--muon-scalar-optimizer lion --vocab-size 8000 --freeze *.mlp.up.*"),
    "blockwise": (2, f"{LLAMA} {TP2} --muon-tp-mode blockwise"),
}


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        pytest.param(1, LLAMA, id="one process"),
        *(pytest.param(*job, id=name, marks=pytest.mark.slow) for name, job in SLOW_JOBS.items()),
    ],
)
def test_the_estimate_is_within_10_percent_where_the_update_is_the_peak(ranks, flags):
    job = launch(JOB, flags, ranks=ranks, main=report_peak)
    assert estimated_over_measured(flags, ranks, job, JOB) == pytest.approx([1] * ranks, abs=0.1)


def test_a_matrix_has_one_moment_and_the_rest_two():
    muon, adam = (estimates_by_rank(flags, 1, JOB)[0] for flags in ("", "--optimizer adam"))
    matrices = 2 * 12 * 128 * 128 + 16 * 128  # two layers, and the position table
    assert adam.optimizer - muon.optimizer == 4 * matrices
