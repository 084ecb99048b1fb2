"""The flags that store gradients and Adam's moments in bf16."""

import pytest

from tests.arguments.support import PRETRAIN, parsed, refusal

AWARE = "--use-precision-aware-optimizer"


@pytest.mark.parametrize(
    ("flags", "types", "note"),
    [
        ("--bf16", "fp32 fp32 fp32", None),
        ("--bf16 --grad-reduce-in-bf16", "bf16 fp32 fp32", None),
        (f"--bf16 {AWARE} --main-grads-dtype bf16 --exp-avg-dtype bf16", "bf16 bf16 fp32", None),
        (f"{AWARE} --exp-avg-sq-dtype bf16 --main-params-dtype fp32", "fp32 fp32 bf16", None),
        ("--fp16 --grad-reduce-in-bf16", "fp32 fp32 fp32", "has no effect without --bf16"),
        (
            "--bf16 --grad-reduce-in-bf16 --ddp-reduce-scatter-with-fp32-accumulation",
            "bf16 fp32 fp32",
            "has no effect without --use-distributed-optimizer",
        ),
        (f"--bf16 {AWARE}", "fp32 fp32 fp32", f"{AWARE} has no effect without bf16 in"),
        (f"{AWARE} --exp-avg-dtype bf16 --optimizer sgd", "fp32 bf16 fp32", "no effect with --opt"),
        (
            "--bf16 --grad-reduce-in-bf16 --accumulate-allreduce-grads-in-fp32",
            "bf16 fp32 fp32",
            "--grad-reduce-in-bf16 overrides --accumulate-allreduce-grads-in-fp32",
        ),
        (
            "--bf16 --grad-reduce-in-bf16 --main-grads-dtype fp32",
            "bf16 fp32 fp32",
            "--grad-reduce-in-bf16 overrides --main-grads-dtype fp32",
        ),
    ],
)
def test_the_types_and_what_start_up_says(flags, types, note):
    invocation = parsed(PRETRAIN, flags)
    stored = invocation.config.optimizer
    assert f"{stored.main_grads_dtype} {stored.exp_avg_dtype} {stored.exp_avg_sq_dtype}" == types
    assert note in "\n".join(invocation.notes) if note else not invocation.notes


@pytest.mark.parametrize(
    "flag",
    ["--exp-avg-dtype fp8", "--exp-avg-sq-dtype fp16", "--main-params-dtype fp16"],
)
def test_other_types_are_refused_by_name(flag):
    message = refusal(PRETRAIN, "--bf16", AWARE, flag)
    assert all(word in message for word in (*flag.split(), "fp32"))


def test_a_narrow_type_needs_the_switch():
    assert f"--exp-avg-dtype bf16 needs {AWARE}" in refusal(PRETRAIN, "--exp-avg-dtype bf16")


@pytest.mark.parametrize(
    ("flags", "dtype", "note"),
    [
        ("--bf16 --megatron-fsdp-main-grads-dtype bf16", "bf16", None),
        ("--bf16 --megatron-fsdp-main-grads-dtype auto --grad-reduce-in-bf16", "bf16", None),
        ("--bf16 --megatron-fsdp-main-grads-dtype fp32 --grad-reduce-in-bf16", "fp32", "overrides"),
        ("--megatron-fsdp-main-grads-dtype bf16", "fp32", "no effect without --bf16"),
        ("--bf16 --megatron-fsdp-grad-comm-dtype fp32", "fp32", None),
        ("--bf16 --megatron-fsdp-grad-comm-dtype bf16", "fp32", "gradients travel in fp32"),
    ],
)
def test_megatron_fsdp_has_its_own_flags_for_the_gradients(flags, dtype, note):
    invocation = parsed(PRETRAIN, "--use-megatron-fsdp", flags, ranks=2)
    assert invocation.config.optimizer.main_grads_dtype == dtype
    assert [note in each for each in invocation.notes] == [True] * bool(note)
