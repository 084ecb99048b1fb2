"""The zero-bubble schedule on real ranks: 1F1B's results bit for bit, and its timers.

`test_layouts` holds it to one process as well, and `tests/planner` measures its memory.
"""

import re
from dataclasses import dataclass

import pytest
import torch

from megatron_lite import api, cli
from megatron_lite.arguments.parse import parse
from megatron_lite.commands.verify import compare_with_one_process
from megatron_lite.kernels import choose, linear
from megatron_lite.kernels.wgrad_queue import DeferredWgrads
from megatron_lite.telemetry.recorder import SpanRecorder
from megatron_lite.verify.miniature import miniature
from megatron_lite.verify.traces import report, trace_rank
from tests.checkpoint.support import tensors_in
from tests.kernels.doubles import TRANSFORMER_ENGINE, With
from tests.support import TINY_JOB, launch, words
from tests.telemetry.clocks import ManualClock

JOB = f"""{TINY_JOB} --num-layers 4 --train-iters 2 --distributed-backend gloo
    --pipeline-model-parallel-size 2"""
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"
LLAMA = """--swiglu --ffn-hidden-size 96 --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --group-query-attention --num-query-groups 2"""
SPARSE = "--num-experts 4 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.1"
SP, EP = "--tensor-model-parallel-size 2 --sequence-parallel", "--expert-model-parallel-size 2"
OVERLAPPED = "--use-distributed-optimizer --overlap-grad-reduce --ddp-bucket-size 1000"
INTERLEAVED = "--num-virtual-stages-per-pipeline-rank 2"
FP8 = "--fp8-format hybrid --seq-length 32 --max-position-embeddings 32"
ZERO = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads"
slow = pytest.mark.slow


@dataclass(frozen=True)
class Counting:
    """A `main` for `launch` that prints how many tasks each rank has deferred."""

    kernels: str

    def __call__(self, argv):
        counts, run = [], DeferredWgrads.run
        DeferredWgrads.run = lambda self: counts.append(len(self.tasks)) or run(self)
        if self.kernels == "grouped_mm":
            choose.find_grouped_mm_problem = lambda config, device: None
        mains = {"local": cli.main, "grouped_mm": With([]), "te": With([TRANSFORMER_ENGINE])}
        code = mains[self.kernels](argv)
        print(f"\ndeferred {sum(counts)} tasks\n", end="", flush=True)
        return code


CASES = {
    "dropout": (2, "local", "--hidden-dropout 0.1 --attention-dropout 0.1"),
    "bf16, a skipped step": (2, "local", f"{LLAMA} --bf16 --train-iters 3 --iterations-to-skip 2"),
    "one microbatch": (2, "local", f"{LLAMA} {INTERLEAVED} --global-batch-size 2"),
    "grouped_mm": (4, "grouped_mm", f"{SPARSE} {EP} {OVERLAPPED} --freeze *.experts.[23].*"),
    "te": (2, "te", f"{LLAMA} {SPARSE} --moe-layer-freq 2"),
    "fp8": (4, "te", f"{FP8} {SPARSE} {EP} {OVERLAPPED} {INTERLEAVED} --freeze *.experts.[023].*"),
    "fp8 under ZeRO-2": (4, "te", f"{FP8} {SPARSE} --moe-layer-freq 2 {ZERO}"),
    "te under ZeRO-3": (
        4,
        "te",
        f"{SPARSE} --moe-layer-freq 2 --disable-bias-linear {ZERO}_params",
    ),
    "bf16 gradients": (4, "local", f"{LLAMA} --bf16 --grad-reduce-in-bf16 {OVERLAPPED}"),
    "fp8 under SP": (4, "te", f"{FP8} {SP} --fp8-recipe tensorwise --recompute-activations"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "dropout")) for name in CASES]
)
def test_weights_and_moments_are_those_of_1f1b_bit_for_bit(tmp_path, name):
    ranks, kernels, flags = CASES[name]
    saved, deferred = [], []
    for schedule in ("1f1b", "zero-bubble"):
        save = ("--save", tmp_path / schedule, "--save-interval 100 --pipeline-schedule", schedule)
        job = launch(JOB, flags, *save, ranks=ranks, main=Counting(kernels))
        saved.append(tensors_in(max((tmp_path / schedule).glob("iter_*"))))
        deferred.append(sum(map(int, re.findall(r"deferred (\d+) tasks", job.output))))
    assert deferred[0] == 0 < deferred[1]
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def losing_the_last_deferred_gradients(config):
    run = DeferredWgrads.run
    calls = iter(range(1, 10**6))
    DeferredWgrads.run = lambda self: next(calls) % 4 and run(self)
    return trace_rank(config)


@slow
def test_verify_exercises_the_deferred_gradients(capsys):
    flags = """--num-layers 32 --recompute-granularity full --recompute-method block
        --recompute-num-layers 4"""
    config = miniature(parse(words(JOB, ZERO_BUBBLE, flags), world_size=2, planning=True).config)
    assert report(compare_with_one_process(config, trace_rank)) == 0
    assert report(compare_with_one_process(config, losing_the_last_deferred_gradients)) == 1
    assert re.search(r"differs is layers\.3\.\S+weight \(gradients", capsys.readouterr().out)


def where_only_weight_gradients_take_time(argv):
    clock, product, take = ManualClock(), linear.accumulate_wgrad_, SpanRecorder.take_steps

    def printing_steps(recorder):
        steps = take(recorder)
        print("".join(f"\ncompute {step.compute:g}\n" for step in steps), end="", flush=True)
        return steps

    linear.accumulate_wgrad_ = lambda *args: clock.advance(1) or product(*args)
    SpanRecorder.take_steps = printing_steps
    api.pretrain(argv[1:], clock=clock)


@slow
def test_the_timers_and_the_straggler_detector_count_weight_gradients_as_compute():
    flags = f"{ZERO_BUBBLE} --log-straggler --timing-log-level 2"
    job = launch(JOB, flags, ranks=2, main=where_only_weight_gradients_take_time)
    products = 4 * 2 * 4  # microbatches, layers on a stage, and products in each
    assert re.findall(r"^compute (.*)", job.output, re.MULTILINE) == [str(products)] * 4
    times = re.findall(r"backward-compute \.*: \((.*), (.*)\)", job.output)
    assert times == [(f"{1000 * products:.2f}",) * 2] * 2
