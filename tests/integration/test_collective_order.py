"""Whole jobs issue their communication in an order that cannot deadlock NCCL, across all groups."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite import cli
from tests.collectives import Collective, Message, P2PBatch, communication_of, find_deadlock
from tests.support import TINY_JOB

# Evaluation has an odd number of samples, and every log that communicates is on.
JOB = f"""{TINY_JOB} --num-layers 4 --micro-batch-size 1 --global-batch-size 6 --train-iters 2
    --eval-at-start --eval-interval 1 --eval-iters 1 --eval-global-batch-size 3
    --log-params-norm --log-num-zeros-in-grad --log-straggler --timing-log-level 2
    --check-weight-hash-across-dp-replicas-interval 1 --ddp-bucket-size 1"""
TP = "--tensor-model-parallel-size 2"
SP = f"{TP} --sequence-parallel"
CP = "--context-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PP} --num-layers-per-virtual-pipeline-stage 1"
SHARDED = "--use-distributed-optimizer"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"
ZERO_3 = "--use-megatron-fsdp"
INSTANCES = "--num-distributed-optimizer-instances 2 --outer-dp-sharding-strategy optim"
EXPERTS = """--num-experts 4 --expert-model-parallel-size 2 --disable-bias-linear
    --global-batch-size 8 --freeze '*.experts.0.*'"""
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SELECTIVE = "--recompute-granularity selective"
SHARED_KV = "--group-query-attention --num-query-groups 1 --qk-layernorm"
UNTIED = "--untie-embeddings-and-output-weights"


def frozen(layers):
    return f"--freeze 'embedding.*' 'layers.[{layers}].*'"


def case(name, ranks, *flags, slow=False):
    return pytest.param(ranks, flags, id=name, marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        case("sp-interleaved-dp", 8, SP, INTERLEAVED, OVERLAPPED, RECOMPUTED, SHARED_KV),
        case("pp-dp-frozen stage", 4, PP, OVERLAPPED, UNTIED, frozen("0-2")),
        case("sp-cp-frozen", 4, SP, CP, OVERLAPPED, RECOMPUTED, frozen("0")),
        case("tp-cp-pp", 8, TP, CP, PP, SHARDED, SELECTIVE, slow=True),
        case("sp-cp-dp", 8, SP, CP, OVERLAPPED, SELECTIVE, SHARED_KV, slow=True),
        case("cp-interleaved-dp", 8, CP, INTERLEAVED, "--overlap-grad-reduce", slow=True),
        case("sp-interleaved-dp-frozen", 8, SP, INTERLEAVED, OVERLAPPED, frozen("0-1"), slow=True),
        case("pp4-dp", 8, "--pipeline-model-parallel-size 4", OVERLAPPED, RECOMPUTED, slow=True),
        case("zero3-interleaved", 8, SP, INTERLEAVED, ZERO_3, RECOMPUTED, frozen("0"), slow=True),
        case("zero3-instances-experts", 8, ZERO_3, INSTANCES, EXPERTS, slow=True),
        case("all", 16, SP, CP, INTERLEAVED, OVERLAPPED, RECOMPUTED, frozen("0"), slow=True),
    ],
)
def test_no_layout_can_deadlock(ranks, flags, tmp_path):
    logs = communication_of(JOB, *flags, "--save-interval 1 --save", tmp_path, ranks=ranks)
    assert find_deadlock(logs) == {}
    for log in logs:
        assert len({event.ranks for event in log if isinstance(event, Collective)}) >= 3
        assert any(isinstance(event, P2PBatch) for event in log) == ("--pipeline" in str(flags))


class Inversion:
    """Ranks 0 and 1 start an all-reduce in each of two groups, in opposite orders."""

    def on_train_step_end(self, step, loss, step_time):
        groups = [dist.new_group([0, 1]) for _ in range(2)][:: 1 if dist.get_rank() else -1]
        for work in [dist.all_reduce(torch.ones(7), group=g, async_op=True) for g in groups]:
            work.wait()


def with_an_inversion(argv):
    return cli.main([*argv, "--hooks", f"{__name__}:Inversion"])


def test_a_planted_inversion_passes_on_gloo_and_is_found():
    flags = TINY_JOB, TP, "--train-iters 1 --distributed-backend gloo"
    logs = communication_of(*flags, ranks=2, main=with_an_inversion)
    first, second = find_deadlock(logs).values()
    assert first.tensors == second.tensors == ((7, "torch.float32"),)
    assert first.group != second.group


def all_reduce(*ranks, size=1):
    return Collective(str(ranks), ranks, "allreduce", ((size, "float32"),))


def batch(*messages):
    return P2PBatch(tuple(Message("pp", a, b, (size, "float32")) for a, b, size in messages))


@pytest.mark.parametrize(
    "logs",
    [
        # No two ranks share two groups, and yet the three wait in a ring.
        [
            [all_reduce(0, 1), all_reduce(0, 2)],
            [all_reduce(1, 2), all_reduce(0, 1)],
            [all_reduce(0, 2), all_reduce(1, 2)],
        ],
        [[all_reduce(0, 1)], []],
        [[all_reduce(0, 1)], [all_reduce(0, 1, size=2)]],
        [[batch((0, 1, 1)), batch((1, 0, 1))], [batch((1, 0, 1)), batch((0, 1, 1))]],
        [[batch((0, 1, 1)), all_reduce(0, 1)], [all_reduce(0, 1), batch((0, 1, 1))]],
        [[batch((0, 1, 1), (0, 1, 2))], [batch((0, 1, 2), (0, 1, 1))]],
    ],
    ids=["ring", "left out", "sizes", "both send first", "send and collective", "messages swapped"],
)
def test_each_kind_of_deadlock_is_found(logs):
    assert find_deadlock(logs)


@given(st.lists(st.tuples(st.permutations(range(4)), st.integers(0, 2)), max_size=30))
def test_operations_taken_from_one_global_order_never_deadlock(operations):
    logs = [[] for _ in range(4)]
    for (a, b, c, _), kind in operations:
        ranks = (a, b, c) if kind == 0 else (a, b)
        exchange = [(a, b, 1), (b, a, 2)][:kind]
        for rank in ranks:  # the two ends list an exchange in opposite orders
            listed = exchange[:: 1 if rank == a else -1]
            logs[rank].append(batch(*listed) if kind else all_reduce(*ranks))
    assert find_deadlock(logs) == {}
