"""Properties of the layout search, and of the advice that --dry-run makes of it."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.parse import parse
from megatron_lite.errors import ConfigError
from megatron_lite.planner.advice import describe_best_layouts
from megatron_lite.planner.layout_search import USABLE_SHARE, best_layouts
from megatron_lite.planner.memory import GIB, format_bytes, peak_memory
from megatron_lite.planner.savings import BF16_GRADS, BF16_MOMENTS, ZERO_2, ZERO_3
from tests.arguments.support import PRETRAIN
from tests.support import words

JOB = f"{PRETRAIN} --global-batch-size 48 --disable-bias-linear"
PP2 = "--pipeline-model-parallel-size 2"
MODELS = [
    "",
    "--bf16",
    "--bf16 --optimizer muon",
    "--bf16 --num-experts 2",
    "--bf16 --fp8-format hybrid --fp8-param-gather --seq-length 16 --kv-channels 16",
]
LAYOUTS = [
    "--tensor-model-parallel-size 2 --sequence-parallel",
    f"{PP2} --num-layers-per-virtual-pipeline-stage 1",
    f"{PP2} --pipeline-schedule zero-bubble",
    f"{PP2} --decoder-first-pipeline-num-layers 1",
    "--recompute-activations",
    "--recompute-granularity full --recompute-method block --recompute-num-layers 1",
    "--use-distributed-optimizer --num-distributed-optimizer-instances 2",
    "--use-torch-fsdp2 --torch-fsdp2-no-reshard-after-forward",
    f"{ZERO_3} --megatron-fsdp-main-grads-dtype bf16",
    ZERO_2,
]


def planned(*flags, ranks):
    invocation = parse(words(*flags), world_size=ranks, planning=True)
    return invocation.config.with_vocabulary(100), invocation.given


def advice(*flags, ranks, size):
    """Each line, with the comment above it and the flags that are to be removed for it."""
    config, typed = planned(*flags, ranks=ranks)
    text = "\n".join(describe_best_layouts(config, size / GIB, typed))
    always = "".join(re.findall(r"and remove (.*):", text))
    found = re.findall(r"  # (.*)\n(?:  # for this line, remove (.*)\n)?  (--.*)", text)
    return [(note, line, re.findall(r"--[\w-]+", f"{always} {own}")) for note, own, line in found]


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.sampled_from(MODELS),
    st.lists(st.sampled_from(LAYOUTS), max_size=2, unique=True),
    st.sampled_from([2, 4]),
    st.floats(0.2, 1.5),
)
def test_following_the_advice_gives_what_it_promises(model, layouts, ranks, share):
    command = " ".join([JOB, model, *layouts])
    try:
        before, _ = planned(command, ranks=ranks)
    except ConfigError:
        assume(False)
    size = share * peak_memory(before)
    for comment, line, removed in advice(command, ranks=ranks, size=size):
        assert set(removed) <= set(command.split()) - set(line.split())
        flags = re.split(r"\s+(?=--)", command.strip())
        kept = [flag for flag in flags if flag.split()[0] not in removed]
        after, _ = planned(*kept, line, ranks=ranks)
        assert format_bytes(peak_memory(after)) in comment
        assert peak_memory(after) <= USABLE_SHARE * size
        assert after.training.global_batch_size == before.training.global_batch_size
        assert (after.optimizer != before.optimizer) == ("changes rounding" in comment)


@pytest.mark.slow
@settings(max_examples=15)
@given(st.sampled_from(MODELS), st.sampled_from([2, 4, 6]), st.floats(0.1, 1), st.floats(1, 2))
def test_more_memory_is_never_slower_and_stopping_early_loses_nothing(model, ranks, share, growth):
    config, _ = planned(JOB, model, ranks=ranks)
    size = share * peak_memory(config)
    everything = best_layouts(config, size, count=10_000)
    assert best_layouts(config, size, count=2) == everything[:2]
    for best in everything[:1]:
        assert best_layouts(config, growth * size, count=1)[0].seconds <= best.seconds


@pytest.mark.parametrize(
    "needed", [ZERO_2, ZERO_3, f"{ZERO_3} {BF16_GRADS}", f"{ZERO_3} {BF16_GRADS} {BF16_MOMENTS}"]
)
def test_each_way_to_save_memory_is_offered_when_nothing_milder_fits(needed):
    # One head and six layers on seven ranks leave data parallelism as the only split.
    flags = f"""{PRETRAIN} --bf16 --num-attention-heads 1 --num-layers 6 --hidden-size 512
        --micro-batch-size 1 --global-batch-size 7"""
    size = 1.001 * peak_memory(planned(flags, needed, ranks=7)[0]) / USABLE_SHARE
    _, line, removed = advice(flags, ZERO_3, ranks=7, size=size)[0]
    assert set(needed.split()) <= set(line.split()) and removed == []


def test_a_flag_is_to_be_removed_only_for_the_lines_that_lack_it():
    lines = advice(JOB, LAYOUTS[0], ranks=2, size=GIB)
    removals = {("--sequence-parallel" in line, tuple(removed)) for _, line, removed in lines}
    assert removals == {(True, ()), (False, ("--sequence-parallel",))}


def test_an_alias_is_kept_where_a_line_means_the_same():
    flags = f"{PRETRAIN} --micro-batch-size 1 --global-batch-size 1 --recompute-activations"
    size = 1.001 * peak_memory(planned(flags, ranks=1)[0]) / USABLE_SHARE
    _, line, removed = advice(flags, ranks=1, size=size)[0]
    assert line.endswith("--recompute-granularity selective") and removed == []
