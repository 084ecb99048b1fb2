"""--dry-run's tokens, step time, days and GPU-hours, against sums made step by step."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.planner import advice
from megatron_lite.planner.forecast import forecast
from megatron_lite.schedules.batch_size import batch_size_at
from megatron_lite.spec.gpus import GPUS, find_gpu
from tests.arguments.support import PRETRAIN, SFT, SHAPE, TOKENIZER, parsed, refusal
from tests.support import golden, words

# 6 T (L h (2q + 2k + 2f) + h V) + 6 L q S^2, for one sample of SHAPE
SAMPLE_FLOPS = 6 * 24 * (4 * 96 * (4 * 96 + 2 * 384) + 96 * 128) + 6 * 4 * 96 * 24**2
H100 = "--bf16 --gpu h100 --assumed-mfu 0.5"


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(*flags, command="pretrain"):
        path = tmp_path / "plan.jsonl"
        assert cli.main(words(command, *flags, "--dry-run --metrics-file", path)) == 0
        return capsys.readouterr().out, json.loads(path.read_text().splitlines()[-1])

    return run


def test_llama_3_8b_on_eight_h100s(dry_run):
    (script,) = (
        each for each in golden("flagsets")["flagsets"] if each["name"] == "llama3_8b_bf16"
    )
    (flops,) = (case["flops"] for case in golden("flops")["cases"] if case["name"] == "llama3_8b")
    text, record = dry_run(*(f'"{flag}"' for flag in script["flags"]), "--world-size 8 --gpu H100")
    seconds, steps = flops / (8 * 989e12 * 0.4), 1_953_125_000 // 128
    assert record["step_seconds"] == pytest.approx(seconds)
    assert record["gpu_hours"] == pytest.approx(seconds * steps * 8 / 3600)
    assert f"total tokens:     {steps * 128 * 8192:,} in {steps:,} steps" in text
    assert "assumed MFU:      40% of 989 TFLOP/s, the dense bfloat16 peak of one H100" in text
    assert f"step time:        {seconds:.1f} s\n" in text
    assert f"{seconds * steps / 86400:,.0f} days, {record['gpu_hours']:,.0f} GPU-hours" in text
    assert "fits in 80 GiB" in text


@settings(max_examples=20, deadline=None)
@given(
    st.sampled_from(
        ["", "--rampup-batch-size 4 4 100", "--step-batch-size-schedule 0:4 1K:16 3K:8"]
    ),
    st.sampled_from(["--train-iters", "--train-samples"]),
    st.integers(16, 400),
)
def test_the_gpu_hours_add_up_each_steps_own_batch(schedule, unit, length):
    flags = f"{SHAPE} {TOKENIZER} --bf16 --global-batch-size 16 {schedule} {unit} {length}"
    config = parsed(flags, "--dry-run", ranks=2).config.with_vocabulary(100)
    samples = 0
    for _ in range(config.training.train_iters):
        samples += batch_size_at(config.training, samples)
    times, rate = forecast(config, find_gpu("a100"), 0.25), 0.25 * 312e12
    assert times.gpu_hours == pytest.approx(samples * SAMPLE_FLOPS / rate / 3600, rel=1e-12, abs=0)
    assert times.step_seconds == pytest.approx(16 * SAMPLE_FLOPS / 2 / rate, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ("--fp16 --gpu a100", 0.4 * 312),
        ("--gpu 'NVIDIA A100-SXM4-40GB' --assumed-mfu 1", 19.5),
        ("--bf16 --fp8-format hybrid --gpu h200", 0.3 * 1979),
    ],
)
def test_the_peak_is_that_of_the_precision(dry_run, flags, rate):
    _, record = dry_run(PRETRAIN, "--seq-length 16 --kv-channels 16", flags)
    assert record["flops_per_step"] / record["step_seconds"] == pytest.approx(rate * 1e12)


def test_only_the_experts_that_a_token_uses_take_time(dry_run):
    sparse = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 192"
    assert (
        dry_run(PRETRAIN, H100, sparse)[1]["gpu_hours"] == dry_run(PRETRAIN, H100)[1]["gpu_hours"]
    )


def test_skip_train_takes_the_forward_passes_of_its_evaluation(dry_run):
    flags = f"{PRETRAIN} {H100} --skip-train --eval-global-batch-size 6"
    text, record = dry_run(flags, "--eval-iters 5")
    assert record["gpu_hours"] == pytest.approx(
        30 * SAMPLE_FLOPS / 3 / 494.5e12 / 3600, rel=1e-12, abs=0
    )
    assert "at most 720 in 5 steps, for each set" in text
    text, record = dry_run(flags, "--full-validation")
    assert record["gpu_hours"] is None and "set by the data; give --eval-steps" in text


def test_sft_has_upper_bounds_and_no_length_in_epochs(dry_run):
    text, record = dry_run(SFT, H100, command="sft")
    assert record["step_seconds"] > 0 and record["gpu_hours"] is None
    assert "set by the data; give --train-iters" in text and "days" not in text
    text, record = dry_run(SFT, H100, "--train-iters 3600", command="sft")
    assert record["gpu_hours"] == pytest.approx(record["step_seconds"], rel=1e-12, abs=0)
    assert len(re.findall(r"(?:total tokens|step time|run time): +at most", text)) == 3


def test_without_a_gpu_no_time_is_made_up(dry_run):
    text, record = dry_run(PRETRAIN, "--assumed-mfu 0.5")
    assert (record["step_seconds"], record["gpu_hours"]) == (None, None)
    assert "480 in 10 steps" in text and "--assumed-mfu has no effect without --gpu" in text


@pytest.mark.parametrize(
    ("flags", "gib"), [("a100-40g", 40), ("A100-80GB", 80), ("h200 --gpu-memory-gb 60", 60)]
)
def test_the_gpu_gives_the_memory_unless_a_flag_does(dry_run, flags, gib):
    assert f"fits in {gib} GiB" in dry_run(PRETRAIN, "--gpu", flags)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h100", "--gpu goes only with --dry-run"),
        ("--assumed-mfu 0.4", "--assumed-mfu goes only with --dry-run"),
        ("--dry-run --gpu 0", "--gpu: '0' is not known; choose from A100, A100-40GB, B200"),
        ("--dry-run --gpu h100 --assumed-mfu 40", "above 0 and at most 1"),
        ("--dry-run --gpu a100 --fp8-format e4m3 --seq-length 16 --kv-channels 16", "has no FP8"),
        (
            "--dry-run --gpu l40s --fp8-format e4m3 --fp8-recipe blockwise --seq-length 16 "
            "--kv-channels 16",
            "--gpu L40S cannot run --fp8-recipe blockwise; choose from delayed, tensorwise.",
        ),
    ],
)
def test_mistakes(flags, message):
    assert message in refusal(PRETRAIN, flags)


def test_only_blackwell_runs_mxfp8():
    assert [gpu.name for gpu in GPUS if "mxfp8" in gpu.fp8_recipes] == ["GB200", "B200"]
    assert all(bool(gpu.fp8) == bool(gpu.fp8_recipes) for gpu in GPUS)


def test_the_plan_is_printed_before_the_search_starts(dry_run, capsys, monkeypatch):
    def search(*args):
        assert "This layout fits in 80 GiB" in capsys.readouterr().out
        return []

    monkeypatch.setattr(advice, "best_layouts", search)
    assert "fits in 80 GiB" not in dry_run(PRETRAIN, H100)[0]
