import pytest

from tests.arguments.support import PRETRAIN, parsed, refusal

MUON = f"{PRETRAIN} --optimizer muon"


def test_dist_muon_is_muon_with_the_distributed_optimizer():
    old = parsed(PRETRAIN, "--optimizer dist_muon --overlap-param-gather --overlap-grad-reduce")
    new = parsed(MUON, "--use-distributed-optimizer --overlap-param-gather --overlap-grad-reduce")
    assert old.config == new.config and old.config.layout.use_distributed_optimizer


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--use-torch-fsdp2", "--use-torch-fsdp2 (ZeRO-3)"),
        ("--use-megatron-fsdp", "--use-megatron-fsdp (ZeRO-3)"),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", "(ZeRO-2)"),
    ],
)
def test_zero_2_and_3_are_refused_with_what_to_give(flags, named):
    message = refusal(MUON, flags, ranks=2)
    assert "--optimizer muon cannot go with" in message and named in message
    assert "--use-distributed-optimizer in its place" in message


@pytest.mark.parametrize(
    "flag",
    [
        "--muon-fp32-matmul-prec fp8",
        "--muon-momentum 1.5",
        "--muon-num-ns-steps 0",
        "--muon-coefficient-type cubic",
        "--muon-extra-scale-factor 0",
    ],
)
def test_a_bad_value_is_refused_by_name(flag):
    assert flag.split()[0] in refusal(MUON, flag)


@pytest.mark.parametrize(
    ("job", "flags"),
    [
        (PRETRAIN, "--muon-nesterov"),
        (PRETRAIN, "--lion-beta1 0.9 --muon-scalar-optimizer lion"),
        (MUON, "--lion-beta1 0.9"),
        (MUON, "--adam-eps 1e-6 --muon-scalar-optimizer lion"),
        (MUON, "--moe-router-skip-muon"),
        (MUON, "--muon-no-split-qkv --multi-latent-attention --position-embedding-type rope"),
        (MUON, "--muon-no-split-qkv --lora-rank 4 --dry-run"),
        (MUON, "--sgd-momentum 0.5"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_flag_that_cannot_act_says_so(job, flags):
    assert any(f"{flags.split()[0]} has no effect" in note for note in parsed(job, flags).notes)


def test_the_flags_that_act_draw_no_note():
    flags = "--optimizer dist_muon --muon-nesterov --adam-beta2 0.95 --muon-fp32-matmul-prec low"
    assert not [note for note in parsed(PRETRAIN, flags, ranks=2).notes if "no effect" in note]
