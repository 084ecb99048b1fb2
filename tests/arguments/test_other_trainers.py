"""Another trainer's flag is answered with ours, and a flag that is ignored is never suggested."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.arguments.compat import IGNORED_FLAGS, refusal_reason
from megatron_lite.arguments.other_trainers import ADVICE
from megatron_lite.arguments.table import FLAGS
from tests.arguments.support import PRETRAIN, refusal

OURS = {flag.name for flag in FLAGS}
IGNORED = sorted(flag.name for flag in IGNORED_FLAGS)


def flags_in(text):
    return re.findall(r"--[\w.-]*\w", text)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--gradient-accumulation-steps 4", "--global-batch-size"),
        ("--gradient_accumulation_steps=4", "--global-batch-size"),
        ("--per_device_train_batch_size 4", "--micro-batch-size"),
        ("--gradient_checkpointing", "--recompute-granularity"),
        ("--eval_steps 100", "--eval-interval"),
        ("--deepspeed ds.json", "--use-distributed-optimizer"),
        ("--training.steps 4", "--train-iters"),
        ("--validation.steps 4", "--eval-iters"),
        ("--optimizer.lr 4", "--lr"),
        ("--parallelism.tensor_parallel_degree 2", "--tensor-model-parallel-size"),
        ("--batch_size=12", "--micro-batch-size"),
        ("--warmup_iters=12", "--lr-warmup-iters"),
        ("--weight_decay 0.1", "--weight-decay"),
        ("--fp8_format hybrid", "--fp8-format"),
    ],
)
def test_the_advice_names_our_flag(theirs, ours):
    assert flags_in(refusal(PRETRAIN, theirs))[1] == ours


def test_the_table_names_only_their_flags_and_advises_only_ours():
    names = [f"--{name}" for names in ADVICE.values() for name in names.split()]
    assert len(set(names)) == len(names)
    known = [name for name in names if name in OURS or name in IGNORED or refusal_reason(name)]
    assert known == ["--eval-steps"]  # which has another meaning there, and an underscore
    assert {name for advice in ADVICE for name in flags_in(advice)} <= OURS


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(IGNORED), st.integers(3, 45), st.sampled_from(["", "x", "-steps", "_"]))
def test_no_misspelling_leads_to_an_ignored_flag(name, length, ending):
    typed = name[:length] + ending
    if typed not in OURS and typed not in IGNORED:
        assert set(flags_in(refusal(PRETRAIN, typed))[1:]) <= OURS | {"--help"}


def test_a_misspelt_hint_can_be_left_out():
    assert refusal(PRETRAIN, "--use_flash_attn").endswith("is ignored here, so leave it out.")


def test_all_the_keys_of_another_trainers_file_are_answered_at_once(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(
        '{"bf16": "auto",\n "zero_optimization": {"stage": 2},\n "fp16": {"enabled": true},\n'
        ' "optimizer": {"params": {"lr": 1, "betas": [0.9, 0.95]}},\n "datasets": [{"path": "a"}]}'
    )
    *lines, bad_value = refusal("--config", path).splitlines()
    assert bad_value.endswith(":1: --bf16: expected true or false, not 'auto'.")
    assert [(line.split(":")[1], flags_in(line)[1]) for line in lines] == [
        ("2", "--use-distributed-optimizer"),
        ("3", "--bf16"),
        ("4", "--adam-beta1"),
        ("5", "--data-path"),
    ]


def test_a_file_of_unknown_keys_gets_a_bounded_answer(tmp_path):
    path = tmp_path / "other.yaml"
    path.write_text("".join(f"key{n}: 1\n" for n in range(1000)))
    assert refusal("--config", path).splitlines()[40:] == ["and 960 more unknown keys."]
