"""What --dry-run says of the zero-bubble schedule."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.pipeline_simulator import simulated_bubble
from megatron_lite import cli
from megatron_lite.config import ParallelConfig
from megatron_lite.planner.bubble import pipeline_bubble
from tests.support import words

JOB = """
    --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048
    --max-position-embeddings 2048 --tokenizer-type NullTokenizer --vocab-size 32000 --bf16
    --micro-batch-size 1 --global-batch-size 8 --pipeline-model-parallel-size 4
"""
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(*flags):
        path = tmp_path / "plan.jsonl"
        assert cli.main(["pretrain", *words(JOB, *flags, "--dry-run --metrics-file", path)]) == 0
        return capsys.readouterr().out, json.loads(path.read_text().splitlines()[-1])

    return run


@settings(max_examples=40)
@given(st.integers(2, 16), st.integers(1, 20), st.floats(0.01, 1 / 3), st.floats(0, 1))
def test_the_bubble_is_that_of_the_simulated_plans(pp, microbatches, share, on_the_last):
    deferred = [share] * (pp - 1) + [share * on_the_last]
    bubble = pipeline_bubble(ParallelConfig(pp=pp), microbatches, deferred)
    assert bubble == pytest.approx(simulated_bubble(pp, 1, microbatches, deferred))


def test_the_recommendation_can_be_followed(dry_run):
    text, before = dry_run()
    bubble, peak = re.search(rf"Add {ZERO_BUBBLE}: .* to (\S+), .* needs (.*)\.", text).groups()
    text, after = dry_run(ZERO_BUBBLE, "--gpu-memory-gb 80")
    assert f"{bubble} of each step (27.3% under 1F1B)" in text and f"Add {ZERO_BUBBLE}" not in text
    assert f"its fullest stage needs {peak}" in text
    # Weight gradients are a little under a third of the work, which would leave 1/9.
    assert 1 / 9 < after["pipeline_bubble"] < 0.15 < before["pipeline_bubble"] == 3 / 11
    first, *_, last = before["memory_bytes_per_stage"]
    assert after["memory_bytes_per_stage"][0] == first
    assert last < after["memory_bytes_per_stage"][-1] < 1.02 * first


@pytest.mark.parametrize(
    "flags",
    [
        "--global-batch-size 1024",  # hardly a bubble to fill
        "--global-batch-size 32 --tensor-model-parallel-size 8",  # it costs TP's overlap
        "--recompute-granularity full",
        "--decoder-last-pipeline-num-layers 14 --gpu-memory-gb 60",  # the last stage is full
    ],
)
def test_it_is_not_recommended_where_it_does_not_win(dry_run, flags):
    assert f"Add {ZERO_BUBBLE}" not in dry_run(flags)[0]


def test_1f1b_is_offered_where_it_needs_less_memory(dry_run):
    text, _ = dry_run(ZERO_BUBBLE, "--decoder-last-pipeline-num-layers 14 --gpu-memory-gb 60")
    assert "GiB  --pipeline-schedule 1f1b" in text


def test_the_search_offers_it_for_a_pipeline_with_few_microbatches(dry_run):
    text, _ = dry_run("--world-size 4 --gpu-memory-gb 60")
    assert re.search(rf"--pipeline-model-parallel-size [24] .*{ZERO_BUBBLE}", text)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--pipeline-model-parallel-size 1", "without --pipeline-model-parallel-size"),
        ("--recompute-granularity full", "a recomputed layer"),
        ("--skip-train", "--skip-train"),
        ("--lora-rank 8", "LoRA"),
        ("--freeze layers.*.weight", "all frozen"),
        ("--pipeline-model-parallel-layout Et*32|||L", "on the first stage"),
    ],
)
def test_a_job_with_nothing_to_defer_is_told_why(dry_run, flags, reason):
    text, record = dry_run(ZERO_BUBBLE, flags)
    assert re.search(f"--pipeline-schedule .*has no effect.*{reason}", text)
    assert record == dry_run(flags)[1]
