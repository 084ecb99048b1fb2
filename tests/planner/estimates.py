"""A small job, and the plan's estimate of its memory over the peaks that its ranks report."""

import re

from megatron_lite.arguments.parse import parse
from megatron_lite.planner.memory import memory_per_stage
from megatron_lite.spec.ranks import rank_groups
from tests.support import TINY_JOB, words

JOB = f"""{TINY_JOB}
    --num-layers 4 --hidden-size 64 --seq-length 128 --max-position-embeddings 128 --train-iters 2
    --distributed-backend gloo
"""
TP2, PP2 = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"


def estimates_by_rank(flags, world_size, base=JOB):
    config = parse(words(base, flags), world_size=world_size).config
    stages = list(memory_per_stage(config.with_vocabulary(config.tokenizer.vocab_size)))
    return {r: stages[p.index(r)] for p in rank_groups(config.layout, "pp") for r in p}


def estimated_over_measured(flags, world_size, job, base=JOB):
    estimates = estimates_by_rank(flags, world_size, base)
    ratios = [
        estimates[int(rank)].total / int(peak)
        for rank, peak in sorted(re.findall(r"rank (\d+) peak (\d+)", job.output))
    ]
    print("estimate / measured:", *(f"{ratio:.3f}" for ratio in ratios))  # shown by `pytest -s`
    return ratios
