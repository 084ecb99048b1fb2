"""Our own checkpoints, decoded in other layouts and batches than those that saved them."""

from functools import partial

import pytest

from megatron_lite import cli
from tests.checkpoint.support import train
from tests.collectives import communication_of, find_deadlock
from tests.generation.support import generate, generate_all, tokens_of
from tests.support import words

# With few tokens, rows stop at unlike times. Dropout, jitter and dropping must all be off.
SPARSE = """
    --num-layers 4 --num-experts 4 --moe-router-topk 2 --moe-input-jitter-eps 0.5
    --moe-expert-capacity-factor 0.5 --hidden-dropout 0.3 --attention-dropout 0.3
    --init-method-std 0.3 --train-iters 2 --mtp-num-layers 1 --position-embedding-type rope
    --normalization RMSNorm --disable-bias-linear --swiglu
"""
SAMPLED = "--prompt '5 6 7 8 9 10 11' 3 '1 2' 3 '9 8 7 6' --top-k 20 --max-new-tokens 11"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP, CP = "--expert-model-parallel-size 2", "--context-parallel-size 2"
ON_TWO_RANKS = [
    "--micro-batch-size 1",  # so that one replica has no row in the last batch
    TP + " --sequence-parallel",
    PP + " --num-virtual-stages-per-pipeline-rank 2",
    EP + " --micro-batch-size 2",
    CP,
    "--use-megatron-fsdp --micro-batch-size 2",
]
ON_FOUR_RANKS = [
    f"{TP} {PP} --sequence-parallel",
    f"{PP} {EP} --micro-batch-size 1",
    f"{TP} {EP} --sequence-parallel --use-megatron-fsdp",
    f"{CP} {PP}",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse") / "run"
    train(folder, SPARSE, EP, "--use-distributed-optimizer", ranks=2)
    return folder


@pytest.fixture(scope="module")
def alone(run):
    return generate("--load", run, SAMPLED)


def test_a_text_ends_at_the_models_last_position(alone):
    assert list(map(len, tokens_of(alone))) == [16 - 7, 11, 11, 11, 11]
    assert {record["iteration"] for record in alone} == {2}


def test_a_sample_depends_on_the_seed_and_not_on_the_batch(run, alone):
    assert generate("--load", run, SAMPLED, "--micro-batch-size 1") == alone
    assert generate("--load", run, "--prompt '1 2' --top-k 20 --max-new-tokens 11") == alone[2:3]
    assert alone[1]["tokens"] != alone[3]["tokens"]  # the same prompt
    reseeded = generate("--load", run, SAMPLED, "--seed 1")
    assert all(ours != other for ours, other in zip(alone, reseeded, strict=True))


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [(2, ON_TWO_RANKS), pytest.param(4, ON_FOUR_RANKS, marks=pytest.mark.slow)],
)
def test_a_sample_does_not_depend_on_the_layout(run, alone, ranks, layouts):
    found = generate_all([("--load", run, SAMPLED, layout) for layout in layouts], ranks)
    assert dict(zip(layouts, found, strict=True)) == dict.fromkeys(layouts, alone)


def run_all(commands, argv):
    return max(cli.main(["generate", *command]) for command in commands)


@pytest.mark.slow
def test_the_order_of_collectives_cannot_deadlock_nccl(run):
    commands = [words("--load", run, SAMPLED, layout) for layout in ON_FOUR_RANKS]
    logs = communication_of(ranks=4, main=partial(run_all, commands))
    assert min(map(len, logs)) > 100
    assert find_deadlock(logs) == {}
