"""Whole jobs under ZeRO-2 and ZeRO-3. `test_layouts` compares their gradients with one process."""

import json
import re
import sys

import pytest

from megatron_lite import cli
from tests.checkpoint.support import assert_identical, iteration, tensors_in, train
from tests.integration.launchers import run as run_command
from tests.integration.launchers import torchrun
from tests.planner.peaks import report_peak
from tests.support import TINY_JOB, launch, words

ZERO_1 = "--use-distributed-optimizer"
ZERO_2 = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads"
ZERO_3 = "--use-megatron-fsdp --ckpt-format fsdp_dtensor"
INSTANCES = "--num-distributed-optimizer-instances 2"

# Many layers and few tokens, so that a layer and the activations are small beside the model.
DEEP = f"""{TINY_JOB} --num-layers 32 --hidden-size 128 --seq-length 4 --micro-batch-size 1
    --global-batch-size 4 --train-iters 1 --eval-iters 1 --vocab-size 1000"""
MODEL_BYTES = 4 * 32 * 12 * 128**2  # of its layers' matrices, in fp32
RANKS = 4


def peak(*flags):
    """The fullest rank's tensors, from start-up to exit, as a multiple of the model's weights."""
    output = launch(DEEP, *flags, ranks=RANKS, main=report_peak).output
    peaks = [int(n) for n in re.findall(r"^rank \d+ peak (\d+)$", output, re.MULTILINE)]
    assert len(peaks) == RANKS
    return max(peaks) / MODEL_BYTES


@pytest.mark.slow
def test_no_rank_ever_holds_the_whole_model(tmp_path):
    """A rank's shards are a quarter of each buffer. One whole copy would add at least 0.75."""
    run = tmp_path / "run"
    # It initialises, trains, evaluates and saves, with weights, gradients and two moments.
    assert 1 < peak(ZERO_3, "--save-interval 1 --save", run) < 1.3
    assert 1 < peak(ZERO_3, "--load", run, "--train-iters 2 --override-opt-param-scheduler") < 1.3
    for form in ("hf", "megatron"):
        assert cli.main(words("convert --load", run, "--save", tmp_path / form, "--to", form)) == 0
        assert 0.25 < peak(ZERO_3, "--skip-train --pretrained-checkpoint", tmp_path / form) < 0.5


@pytest.mark.slow
def test_zero_2_never_holds_the_whole_gradients():
    assert 1.75 < peak(ZERO_2) < 2.05


@pytest.mark.slow
def test_frozen_weights_take_only_a_shard_of_their_own_bytes():
    """Those are half of the fp32 model's. A master copy or a gradient would add 0.25."""
    assert 0.125 < peak(ZERO_3, "--bf16 --freeze layers.* embedding.*") < 0.25


@pytest.mark.slow
def test_a_checkpoint_resumes_under_any_other_sharding(tmp_path):
    common = "--save-interval 1 --adam-eps 1e-4 --train-iters 7 --iterations-to-skip 7"
    whole = train(tmp_path / "whole", common)
    shardings = [
        (2, ZERO_3),
        (4, f"{ZERO_2} --tensor-model-parallel-size 2"),
        (4, f"{ZERO_3} {INSTANCES} --outer-dp-sharding-strategy optim --async-save"),
        (1, ""),
        (4, f"{ZERO_1} {INSTANCES}"),
        (4, "--use-torch-fsdp2 --ckpt-format torch_dcp --pipeline-model-parallel-size 2"),
        (2, ZERO_3),
    ]
    parts = tmp_path / "parts"
    jobs = [train(parts, common, flags, "--exit-interval 1", ranks=n) for n, flags in shardings]
    losses = [loss for job in jobs for loss in job.losses]
    assert losses[:6] == pytest.approx(whole.losses[:6], rel=1e-5)
    ours, theirs = (tensors_in(iteration(run, 6)) for run in (parts, tmp_path / "whole"))
    assert ours.keys() == theirs.keys()
    # A key bias changes no score, so its gradient is rounding noise.
    for name in (name for name in ours if not name.endswith("attention.k.bias")):
        assert (ours[name] - theirs[name]).norm() <= 1e-4 * theirs[name].norm(), name
    assert_identical(iteration(parts, 7), iteration(parts, 6))  # resharded, and not updated


@pytest.mark.slow
def test_zero_3_in_16_bits_resumes_exactly_and_follows_zero_1(tmp_path):
    """With one microbatch on two ranks, both add the same two terms."""
    flags = "--bf16 --global-batch-size 4 --train-iters 4 --hidden-dropout 0.1 --clip-grad 0"
    expected = train(tmp_path / "one", flags, ZERO_1, ranks=2).losses
    parts = [train(tmp_path / "three", flags, ZERO_3, "--exit-interval 2", ranks=2) for _ in "ab"]
    assert parts[0].losses + parts[1].losses == expected
    assert_identical(iteration(tmp_path / "three", 4), iteration(tmp_path / "one", 4))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="processes are found in /proc")
def test_the_manuals_command_runs_under_torchrun(tmp_path):
    flags, metrics = "--bf16 --train-iters 2", tmp_path / "metrics.jsonl"
    command = torchrun("pretrain_gpt.py")
    code, output = run_command(command, tmp_path, flags, ZERO_3, "--metrics-file", metrics)
    assert code == 0, output
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    losses = [record["loss"] for record in records if record["event"] == "train"]
    assert losses == pytest.approx(launch(TINY_JOB, flags).losses, rel=1e-4)
