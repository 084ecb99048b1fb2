"""Whole jobs with bf16 gradients and moments, and resuming under another precision."""

import json
import re

import pytest
import torch

from megatron_lite import cli
from tests.checkpoint.samples import MODEL, PLAN, write_inputs
from tests.checkpoint.support import (
    DROPOUT,
    assert_identical,
    copied,
    iteration,
    tensors_in,
    train,
)
from tests.data.sft.chats import assistant, conversations, write_rows
from tests.recipes.sft_jobs import BASE
from tests.support import TINY_JOB, launch, words

GRADIENTS = "--bf16 --grad-reduce-in-bf16"
MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
FP32_SUM = "--ddp-reduce-scatter-with-fp32-accumulation"
NARROW = f"{GRADIENTS} {MOMENTS}"
ZERO1 = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
SPARSE = "--num-experts 4 --moe-ffn-hidden-size 24 --disable-bias-linear --moe-router-topk 4"
slow = pytest.mark.slow


def stored_types(checkpoint):
    """The types of the weights and of each moment, from the checkpoint's index."""
    index, types = json.loads((checkpoint / "index.json").read_text()), {}
    for box in (box for file in index["files"] for box in file["boxes"]):
        prefix = box["name"].partition(".")[0]
        types.setdefault(prefix if "exp_avg" in prefix else "weights", set()).add(box["dtype"])
    return types


def first_gradients(folder, *flags, ranks):
    """With no momentum, clipping or decay, SGD's buffer is the gradient over a power of two."""
    plain = "--optimizer sgd --sgd-momentum 0 --clip-grad 0 --weight-decay 0 --train-iters 1"
    train(folder, plain, *flags, ranks=ranks)
    tensors = tensors_in(iteration(folder, 1)).items()
    return {k.removeprefix("momentum."): v for k, v in tensors if k.startswith("momentum.")}


def is_bf16(tensor):
    return torch.equal(tensor, tensor.bfloat16().float())


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, ZERO1),
        pytest.param(4, f"--use-megatron-fsdp --micro-batch-size 1 {FP32_SUM}", marks=slow),
        pytest.param(4, f"{TP} --sequence-parallel {PP}", marks=slow),
        pytest.param(4, f"--context-parallel-size 2 {ZERO1}", marks=slow),
        pytest.param(2, f"{SPARSE} --expert-model-parallel-size 2", marks=slow),
    ],
)
def test_bf16_gradients_are_the_fp32_ones_to_rounding(tmp_path, ranks, layout):
    wide = first_gradients(tmp_path / "wide", layout, "--bf16", ranks=ranks)
    narrow = first_gradients(tmp_path / "narrow", layout, GRADIENTS, ranks=ranks)
    assert all(map(is_bf16, narrow.values())) and not all(map(is_bf16, wide.values()))
    # A key bias changes no score, so its gradient is only rounding noise.
    for name in (name for name in wide if not name.endswith("attention.k.bias")):
        assert (narrow[name] - wide[name]).norm() <= 2**-7 * wide[name].norm(), name


@slow
def test_fp32_accumulation_rounds_the_replicas_sum_once(tmp_path):
    """Each of four ranks has one microbatch, which is rounded to bf16 before it is sent."""
    exact, ring, once = (
        first_gradients(tmp_path / str(number), ZERO1, flags, ranks=4)["layers.0.mlp.up.weight"]
        for number, flags in enumerate(("--bf16", GRADIENTS, f"{GRADIENTS} {FP32_SUM}"))
    )
    assert 0 < (once - exact).norm() < 0.9 * (ring - exact).norm()


@slow
@pytest.mark.parametrize("optimizer", ["adam", "muon", "muon --muon-scalar-optimizer lion"])
def test_a_run_learns_as_it_does_with_fp32_state(tmp_path, monkeypatch, optimizer):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    flags = (
        MODEL,
        PLAN.replace("--metrics-file metrics.jsonl", ""),
        "--train-iters 16 --lr 0.01 --optimizer",
        optimizer,
        ZERO1,
    )
    wide, narrow = (launch(*flags, types, ranks=2).losses for types in ("--bf16", NARROW))
    assert wide[-1] < wide[0] - 0.2
    assert narrow != wide and narrow == pytest.approx(wide, abs=0.01)


@slow
def test_dpo_on_adapters_learns_as_it_does_with_fp32_state(chat_model, tmp_path):
    chats = [row["messages"] for row in conversations(8)]
    pairs = [{"chosen": chat, "rejected": [*chat[:-1], assistant("no no")]} for chat in chats]
    flags = (BASE, "--lora-rank 4 --train-iters 4 --pretrained-checkpoint", chat_model, ZERO1)
    flags += ("--lr 0.01 --data-path", write_rows(tmp_path / "pairs.jsonl", pairs))
    wide, narrow = (launch(*flags, t, ranks=2, command="dpo").losses for t in ("--bf16", NARROW))
    assert wide[-1] < wide[0] - 0.1
    assert narrow == pytest.approx(wide, abs=0.02)


@slow
def test_verify_checks_the_bf16_gradients_too(capsys):
    assert cli.main(words("verify --world-size 4", TINY_JOB, NARROW, ZERO1, FP32_SUM)) == 0
    exact, narrow = capsys.readouterr().out.split("again with the gradients in bf16")
    assert "within 1e-09" in exact and re.search(r"gradients +\d\.\de-0[34]", narrow)


@pytest.fixture(scope="module")
def narrow_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow") / "run"
    return folder, train(folder, DROPOUT, NARROW, ZERO1, ranks=2)


def test_the_master_weights_stay_fp32_and_the_moments_are_stored_as_they_are_held(narrow_run):
    last = iteration(narrow_run[0], 6)
    assert stored_types(last) == {"weights": {"F32"}, "exp_avg": {"BF16"}, "exp_avg_sq": {"BF16"}}
    assert not is_bf16(tensors_in(last)["layers.0.mlp.up.weight"])
    assert "ignored" not in narrow_run[1].output


def test_it_resumes_bit_for_bit(narrow_run, tmp_path):
    folder, whole = narrow_run
    saving = ("--save-interval 2 --async-save --save", tmp_path, "--load", iteration(folder, 2))
    job = launch(TINY_JOB, DROPOUT, NARROW, ZERO1, *saving, ranks=2)
    assert job.losses == whole.losses[2:]
    assert_identical(iteration(tmp_path, 6), iteration(folder, 6))


@slow
def test_widening_the_moments_and_narrowing_them_again_changes_no_bit(narrow_run, tmp_path):
    """Each batch is passed over, so what is saved is what was loaded."""
    folder = copied(narrow_run[0], tmp_path)
    for number, ranks, flags, moment in (
        (7, 1, "", "F32"),
        (8, 2, f"--fp16 {TP}", "F32"),
        (9, 3, f"{NARROW} {ZERO1} --global-batch-size 6", "BF16"),
    ):
        longer = f"--train-iters {number} --override-opt-param-scheduler"
        train(folder, longer, f"--iterations-to-skip {number}", flags, ranks=ranks)
        assert_identical(iteration(folder, number), iteration(folder, 6))
        assert stored_types(iteration(folder, number))["exp_avg_sq"] == {moment}


@slow
@pytest.mark.parametrize("model", ["", "--freeze embedding.*"])
def test_one_command_goes_on_through_every_precision(tmp_path, model):
    """With no --load, --save resumes only what it takes for the same command."""
    common = (TINY_JOB, model, "--train-iters 12 --lr 1e-2 --lr-decay-style constant")
    whole, losses = launch(*common), []
    for flags in ("", NARROW, "--fp16 --initial-loss-scale 1024", MOMENTS, GRADIENTS, ""):
        job = launch(*common, flags, "--save-interval 100 --exit-interval 2 --save", tmp_path)
        losses += job.losses
    assert "was trained in bfloat16, and goes on in float32" in job.output
    assert losses == pytest.approx(whole.losses, abs=0.005)
    # Moments that were lost on the way would be smaller by half or more.
    train(tmp_path / "whole", *common[1:], "--save-interval 100")
    ours, theirs = (tensors_in(iteration(run, 12)) for run in (tmp_path, tmp_path / "whole"))
    name = "exp_avg_sq.layers.0.mlp.up.weight"
    assert (ours[name] - theirs[name]).norm() < 0.1 * theirs[name].norm()
