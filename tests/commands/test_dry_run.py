"""--dry-run as users see it: the plan, its record, the verdict and the layouts to paste."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.arguments.parse import parse
from megatron_lite.config import ParallelConfig
from megatron_lite.planner import memory
from megatron_lite.planner.bubble import pipeline_bubble
from megatron_lite.planner.layout_search import USABLE_SHARE, best_layouts, layout_flags
from megatron_lite.planner.savings import BF16_GRADS, BF16_MOMENTS, ZERO_2, ZERO_3, memory_advice
from megatron_lite.planner.step_time import all_to_all_seconds
from megatron_lite.schedules.pipeline import task_order
from megatron_lite.spec.model import spec_of
from tests.arguments.support import PRETRAIN, SHAPE, run_listing_imports
from tests.support import TINY_JOB, golden, launch, words

FLAGSETS = {case["name"]: case for case in golden("flagsets")["flagsets"]}
LLAMA_70B = """
    --num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
    --group-query-attention --num-query-groups 8 --seq-length 8192 --max-position-embeddings 8192
    --position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear
    --untie-embeddings-and-output-weights --bf16 --micro-batch-size 1 --global-batch-size 2048
    --tokenizer-type NullTokenizer --vocab-size 128256
"""
DEEPSEEK_SIZED = f"""{LLAMA_70B}
    --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --kv-channels 128 --seq-length 4096
    --num-experts 256 --moe-ffn-hidden-size 2048 --moe-router-topk 8 --moe-layer-freq [0]*3+[1]*58
    --moe-shared-expert-intermediate-size 2048 --global-batch-size 8192
"""
EP = "--expert-model-parallel-size"


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags, command="pretrain"):
        assert cli.main([command, *words(*flags, "--dry-run --metrics-file plan.jsonl")]) == 0
        record = json.loads((tmp_path / "plan.jsonl").read_text().splitlines()[-1])
        return capsys.readouterr().out, record

    return run


def planned(*flags, ranks):
    config = parse(words(*flags), world_size=ranks, planning=True).config
    return config.with_vocabulary(config.tokenizer.vocab_size)


@pytest.mark.parametrize("name", FLAGSETS)
def test_megatrons_launch_scripts_pass_and_nothing_is_written(dry_run, tmp_path, name):
    case = FLAGSETS[name]
    flags = (f'"{flag}"' for flag in case["flags"])
    text, record = dry_run(*flags, f"--world-size {case['world_size']} --gpu-memory-gb 80")

    def flag(name):
        return int(case["flags"][case["flags"].index(name) + 1]) if name in case["flags"] else 1

    assert sum(record["layers_per_stage"]) == flag("--num-layers")
    assert len(record["memory_bytes_per_stage"]) == flag("--pipeline-model-parallel-size")
    assert "The best layouts that fit" in text
    assert [path.name for path in tmp_path.iterdir()] == ["plan.jsonl"]


def test_the_record_of_llama_3_8b(dry_run):
    flags = (f'"{flag}"' for flag in FLAGSETS["llama3_8b_bf16"]["flags"])
    text, record = dry_run(*flags, "--world-size 8 --gpu-memory-gb 40")
    (flops,) = (case["flops"] for case in golden("flops")["cases"] if case["name"] == "llama3_8b")
    assert (record["event"], record["parameters"]) == ("plan", 8_030_261_248)
    assert (record["flops_per_step"], record["layers_per_stage"]) == (flops, [32])
    assert record["active_parameters"] == record["parameters"] and "expert" not in text
    assert "a vocabulary of 128256 is assumed" in text
    assert "This layout does not fit in 40 GiB" in text


def test_the_plan_of_mixtral(dry_run):
    case = next(c for c in golden("flagsets_moe")["flagsets"] if c["name"] == "mixtral_8x7b")
    text, record = dry_run(*(f'"{flag}"' for flag in case["flags"]), "--world-size 32")
    assert (record["parameters"], record["active_parameters"]) == (46_702_792_704, 12_879_925_248)
    assert "12,879,925,248 for each token" in text and "if tokens are routed evenly" in text
    assert "32 = ETP 1 x EP 8 x EDP 1 x PP 4" in text


def test_the_vocabulary_is_read_where_the_files_are_and_assumed_where_not(dry_run, tmp_path):
    flags = f"{SHAPE} --vocab-file vocab.json --merge-file merges.txt"
    text, _ = dry_run(flags)
    assert "a vocabulary of 50257 is assumed" in text
    assert "a real run also needs --data-path, --train-iters, --lr" in text

    (tmp_path / "vocab.json").write_text('{"a": 0, "b": 1, "<|endoftext|>": 2}')
    (tmp_path / "merges.txt").write_text("")
    text, record = dry_run(flags)
    assert ("assumed" in text, record["vocab_size"]) == (False, 3)


def test_a_hugging_face_tokenizer_is_counted_with_the_added_tokens(dry_run, tmp_path):
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    text, record = dry_run(SHAPE, "--tokenizer-model . --add-special-tokens b c", command="sft")
    assert record["vocab_size"] == 3
    assert "2 x at most 24 tokens" in text


def test_it_needs_no_torch_even_to_search_16384_ranks():
    flags = "--dry-run --world-size 16384 --tensor-model-parallel-size 8 --gpu-memory-gb 80"
    process, packages = run_listing_imports("pretrain_gpt.py", LLAMA_70B, flags)
    assert process.returncode == 0
    assert "70,553,706,496" in process.stdout
    assert packages.isdisjoint({"torch", "numpy", "transformers"})


def test_each_listed_layout_can_be_pasted_and_then_fits(dry_run):
    command = (LLAMA_70B, "--world-size 256 --gpu-memory-gb 80")
    text, before = dry_run(*command)
    lines = re.findall(r"^  (--tensor.*)$", text, re.MULTILINE)
    assert len(set(lines)) == 5
    for line in lines:
        _, after = dry_run(LLAMA_70B, "--world-size 256", line)
        assert max(after["memory_bytes_per_stage"]) <= 72 * memory.GIB
        assert after["parameters"] == before["parameters"]


def test_with_no_world_size_it_plans_for_one_replica(dry_run):
    text, _ = dry_run(PRETRAIN, "--tensor-model-parallel-size 3 --pipeline-model-parallel-size 2")
    assert "no --world-size was given; assuming 6" in text
    assert "6 = TP 3 x CP 1 x DP 1 x PP 2" in text


def test_when_nothing_fits_it_says_so(dry_run):
    text, _ = dry_run(LLAMA_70B, "--world-size 8 --gpu-memory-gb 80")
    assert "No layout of this batch fits" in text


def test_a_model_that_fits_one_gpu_is_best_left_whole():
    config = planned(PRETRAIN, "--seq-length 24 --global-batch-size 64", ranks=8)
    assert best_layouts(config, 80 * memory.GIB)[0].config.layout.dp == 8


@pytest.mark.slow
def test_stopping_the_search_early_loses_nothing():
    config, size = planned(LLAMA_70B, ranks=64), 80 * memory.GIB
    assert best_layouts(config, size, count=3) == best_layouts(config, size, count=10_000)[:3]


@settings(max_examples=25)
@given(st.integers(1, 24), st.integers(1, 9), st.integers(1, 4), st.floats(1e6, 3e7))
def test_any_candidate_is_valid_as_flags_and_within_the_limit(ranks, layers, per_rank, size):
    flags = f"{PRETRAIN} --num-layers {layers} --global-batch-size {2 * per_rank * ranks}"
    for candidate in best_layouts(planned(flags, ranks=ranks), size):
        pasted = planned(flags, layout_flags(candidate.config), ranks=ranks)
        assert pasted.layout == candidate.config.layout
        assert memory.peak_memory(pasted) == candidate.peak_bytes <= USABLE_SHARE * size


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 4, 6, 12, 16]),
    st.sampled_from([2, 3, 8]),
    st.sets(
        st.sampled_from(
            [
                "--disable-bias-linear",
                "--use-tp-pp-dp-mapping",
                "--moe-layer-freq 2",
                "--moe-ffn-hidden-size 50",
                "--moe-shared-expert-intermediate-size 30",
                "--freeze *.experts.1.*",
                "--skip-train --eval-iters 1",
            ]
        )
    ),
    st.floats(3e6, 6e7),
)
def test_any_sparse_candidate_is_valid_as_flags_and_within_the_limit(ranks, experts, options, size):
    flags = (PRETRAIN, f"--num-experts {experts} --global-batch-size {4 * ranks}", *sorted(options))
    for candidate in best_layouts(planned(*flags, ranks=ranks), size, count=8):
        pasted = planned(*flags, layout_flags(candidate.config), ranks=ranks)
        assert pasted.layout == candidate.config.layout
        assert memory.peak_memory(pasted) == candidate.peak_bytes <= USABLE_SHARE * size


def test_stopping_a_sparse_search_early_loses_nothing():
    config = planned(DEEPSEEK_SIZED, "--num-layers 6 --moe-layer-freq 2", ranks=16)
    best = best_layouts(config, 80 * memory.GIB, count=3)
    assert len(best) == 3 and best == best_layouts(config, 80 * memory.GIB, count=10_000)[:3]


@pytest.mark.slow
def test_a_huge_sparse_model_is_planned_without_describing_each_expert(dry_run):
    flags = f"{DEEPSEEK_SIZED} --freeze *.experts.7.* *.experts.9.*"
    text, _ = dry_run(flags, "--world-size 2048 --gpu-memory-gb 80")
    assert re.findall(rf"--tensor.* {EP} (\d+)", text)[0] == "8"  # a whole node, and no more
    spec = spec_of(planned(flags, ranks=2048))
    assert not any("experts" in vars(moe) for moe in spec.moe_layers.values())


def test_an_all_to_all_pays_for_each_part_that_leaves_the_node():
    within = all_to_all_seconds(1e9, 8, world_size=48)
    assert 0 == all_to_all_seconds(1e9, 1, 48) < all_to_all_seconds(1e9, 4, 48) < within
    assert all_to_all_seconds(1e9, 16, 48) > 3 * within
    # Groups of six straddle nodes of eight, unless there is only one group.
    assert all_to_all_seconds(1e9, 6, 48) > 3 * within > 3 * all_to_all_seconds(1e9, 6, 6)


def test_experts_are_split_only_where_there_are_too_few_to_go_round():
    config = planned(PRETRAIN, "--num-experts 2 --disable-bias-linear", ranks=8)
    layouts = [candidate.config.layout for candidate in best_layouts(config, 1e12, count=10_000)]
    assert {(layout.ep, layout.etp) for layout in layouts} == {(1, 1), (2, 1), (2, 2), (2, 4)}


@pytest.mark.slow
def test_the_line_for_the_tightest_memory_trains():
    flags = f"{TINY_JOB} --num-experts 2 --ffn-hidden-size 2048 --disable-bias-linear"
    flags += " --num-layers 1 --train-iters 2 --distributed-backend gloo"
    candidates = best_layouts(planned(flags, ranks=4), 1e12, count=10_000)
    limit = 1.01 * min(candidate.peak_bytes for candidate in candidates) / USABLE_SHARE
    best = best_layouts(planned(flags, ranks=4), limit)[0].config
    assert (best.layout.ep, best.layout.etp) == (2, 2)
    assert len(launch(flags, layout_flags(best), ranks=4).events("train")) == 2


def test_the_optimizer_is_sharded_over_the_replicas_of_each_expert():
    rest = "embedding.* output.* *attention* *norm* *shared* *router* layers.[012].*"
    config = planned(DEEPSEEK_SIZED, f"{EP} 32 --freeze {rest}", ranks=128)
    sharded = replace(config, layout=replace(config.layout, use_distributed_optimizer=True))
    elements = 58 * 8 * 3 * 7168 * 2048
    assert next(memory.memory_per_stage(config)).optimizer == 12 * elements
    assert next(memory.memory_per_stage(sharded)).optimizer == 12 * elements // 4


@pytest.mark.parametrize(("frozen", "trained"), [("[01]", 2), ("[02]", 1), ("[0-3]", 0)])
def test_the_plan_is_that_of_the_rank_with_the_most_trained_experts(frozen, trained):
    def gradients(pattern):
        flags = f"--num-experts 4 {EP} 2 --disable-bias-linear --freeze *.experts.{pattern}.*"
        return next(memory.memory_per_stage(planned(PRETRAIN, flags, ranks=2))).gradients

    assert gradients(frozen) - gradients("?") == trained * 4 * (2 * 96 * 384) * 4


def simulated_bubble(pp, chunks, microbatches):
    """Run the real order of tasks, with a backward pass twice as long as a forward one."""
    queues = [task_order(rank, pp, chunks, microbatches)[::-1] for rank in range(pp)]
    clocks, ends = [0] * pp, {}
    while any(queues):
        for rank, queue in enumerate(queues):
            if queue:
                chunk, microbatch, backward = queue[-1]
                stage = chunk * pp + rank
                source = stage + (1 if backward else -1)
                ready = ends.get((source, microbatch, backward)) if 0 <= source < pp * chunks else 0
                if ready is not None:
                    queue.pop()
                    clocks[rank] = max(clocks[rank], ready) + 1 + backward
                    ends[stage, microbatch, backward] = clocks[rank]
    return 1 - 3 * chunks * microbatches / max(clocks)


@given(st.integers(1, 6), st.integers(1, 4), st.integers(1, 20))
def test_the_bubble_is_that_of_the_real_schedule(pp, chunks, microbatches):
    chunks = chunks if pp > 1 else 1
    bubble = pipeline_bubble(ParallelConfig(pp=pp, virtual_stages=chunks), microbatches)
    # The formula is exact but for an incomplete group of microbatches behind a whole one.
    exact = chunks == 1 or microbatches < pp or microbatches % pp == 0
    expected = simulated_bubble(pp, chunks, microbatches)
    assert bubble == pytest.approx(expected, abs=1e-9 if exact else 0.03)


def test_advice_offers_only_what_helps():
    config = planned(LLAMA_70B, "--tensor-model-parallel-size 8", ranks=64)
    advice = memory_advice(config)
    offered = re.findall(r"iB  (--.*)", advice)
    assert [line.removesuffix("  # changes rounding") for line in offered] == [
        "--sequence-parallel",
        "--use-distributed-optimizer",
        ZERO_2,
        ZERO_3,
        "--recompute-granularity selective",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
        BF16_GRADS,
        BF16_MOMENTS,
    ]
    assert ["rounding" in line for line in offered] == [False] * 6 + [True] * 2


def test_advice_on_a_sparse_model_can_be_followed():
    flags = f"{DEEPSEEK_SIZED} {EP} 8 --tensor-model-parallel-size 2 --sequence-parallel"
    lines = re.findall(r"(\S+ GiB)  (--[^#\n]*)", memory_advice(planned(flags, ranks=64)))
    for peak, change in lines:
        assert memory.format_bytes(memory.peak_memory(planned(flags, change, ranks=64))) == peak
    assert {change for _, change in lines if "expert" in change or "moe" in change} == {
        f"{EP} 16",
        f"{EP} 32",
        f"{EP} 16 --expert-tensor-parallel-size 1",
        "--moe-layer-recompute",
    }
