"""Spikes, bad batches, ruined weights and bad imports. Every piece of advice is followed."""

import json
import math
import re
from functools import partial

import numpy as np
import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from megatron_lite import cli, divergence
from megatron_lite.model.forward_step import ForwardStep
from tests.checkpoint.models import save_random_model
from tests.checkpoint.support import (
    DROPOUT,
    assert_identical,
    copied,
    iteration,
    refusal,
    saved,
    train,
    write_manifest,
)
from tests.data.support import write_documents
from tests.support import TINY_JOB, launch

KEEP_ONE = "--keep-last-checkpoints 1 --save-interval 1"
RUIN = "--lr 1e30 --override-opt-param-scheduler"
VALIDATING = "--eval-iters 1 --eval-interval 1"
PP2 = "--pipeline-model-parallel-size 2"


def advised_flags(message):
    (flags,) = re.findall(r"`(--[^`]+)`", message)
    return flags


def all_finite(losses):
    return bool(losses) and all(loss is not None for loss in losses)  # a record has null for NaN


@pytest.fixture(scope="module")
def at_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good") / "a run"
    train(folder, "--exit-interval 2")
    return folder


@pytest.fixture
def folder(at_two, tmp_path):
    return copied(at_two, tmp_path)


@pytest.mark.parametrize(
    ("flags", "ranks", "finding"),
    [
        (VALIDATING, 1, "at iteration 3, the validation loss is not finite"),
        ("--train-iters 3", 1, "after iteration 3, the loss is not finite"),
        (f"--async-save --exit-interval 3 {VALIDATING} {PP2}", 2, "after iteration 3, the loss"),
        ("--no-check-for-nan-in-loss-and-grad", 1, "after iteration 3, the loss is not finite"),
        ("--save-interval 9 --use-distributed-optimizer", 2, "at iteration 4, the loss is not"),
        ("--fp16 --initial-loss-scale 2", 1, "try --bf16"),
        ("--async-save --lr 1e3", 1, "is marked as ruined"),  # the loss is huge, and finite
    ],
)
def test_ruined_weights_fail_the_run_and_cost_no_checkpoint(folder, flags, ranks, finding):
    command = (KEEP_ONE, RUIN, flags, "--exit-status-file", folder / "status")
    message = refusal(train(folder, *command, ranks=ranks, check=False), code=1)
    assert finding in message and "--iterations-to-skip" not in message
    assert (folder / "status").read_text() == "failed\n"
    assert saved(folder)[0] == 2

    again = train(folder, *command, advised_flags(message), "--lr 1e-3", ranks=ranks)
    assert "] at iteration 2\n" in again.output and all_finite(again.losses)
    assert saved(folder) == [again.events("train")[-1]["iteration"]]


@pytest.mark.parametrize("flags", ["--lr 1e30", "--lr 1e8 --train-iters 3", "--lr 3e3"])
def test_weights_that_rms_norm_turns_into_a_uniform_guess_cost_no_checkpoint(tmp_path, flags):
    command = (KEEP_ONE, VALIDATING, "--normalization RMSNorm --swiglu --disable-bias-linear")
    train(tmp_path, *command, "--exit-interval 2")
    message = refusal(train(tmp_path, *command, RUIN, flags, check=False), code=1)
    assert "--ckpt-step 2 " in advised_flags(message) and saved(tmp_path)[0] == 2
    again = train(tmp_path, *command, flags, advised_flags(message), "--lr 1e-3")
    assert all_finite(again.losses) and saved(tmp_path) == [2 + len(again.losses)]


def test_a_background_save_is_published_before_the_advice_names_it(tmp_path):
    # The first rate of a warm-up is 0, so the second update is the one that ruins.
    flags = (KEEP_ONE, "--async-save --lr 1e30 --lr-warmup-iters 1")
    message = refusal(train(tmp_path, *flags, check=False), code=1)
    assert saved(tmp_path) == [1] and "--ckpt-step 1 " in advised_flags(message)


def test_a_fine_tune_is_told_all_that_it_has_to_change(at_two, tmp_path):
    command = (TINY_JOB, KEEP_ONE, "--no-save-optim --lr 1e30 --lr-warmup-iters 1")
    command += ("--load", at_two, "--save", tmp_path)
    message = refusal(launch(*command, "--finetune", check=False), code=1)
    assert "leave out --finetune" in message
    assert all_finite(launch(*command, advised_flags(message), "--lr 1e-3").losses)


def test_with_no_checkpoint_a_final_loss_that_is_not_finite_still_fails():
    job = launch(TINY_JOB, "--lr 1e30 --train-iters 1 --eval-iters 1 --split 9,0,1", check=False)
    message = refusal(job, code=1)
    assert "the test loss is not finite" in message and "start again with a lower --lr" in message


def without_checks(argv):
    divergence.check_weights = lambda *_: True
    divergence.check_scores = lambda *_: None
    return cli.main(argv)


def ruin_as_version_0_1_did(folder, *flags):
    train(folder, RUIN, "--exit-interval 3", *flags, main=without_checks)
    for checkpoint in folder.glob("iter_*"):
        manifest = json.loads((checkpoint / "checkpoint.json").read_text())
        del manifest["sha256"], manifest["sound"]
        write_manifest(checkpoint, manifest)


def test_a_checkpoint_with_a_nan_score_is_loaded_only_by_name(folder, tmp_path, capsys):
    ruin_as_version_0_1_did(folder, "--save-interval 3 --train-iters 3", VALIDATING)
    scored = train(folder, "--skip-train --eval-iters 1 --ckpt-step 3", check=False)
    assert "holds ruined weights (its validation loss is nan)" in scored.output
    assert f"loaded from {iteration(folder, 3)}" in refusal(scored, code=1)

    assert cli.main(["convert", "--load", str(folder), "--save", str(tmp_path / "hf")]) == 0
    assert f"exported {iteration(folder, 2)}" in capsys.readouterr().out
    job = train(folder)
    assert f"WARNING: {iteration(folder, 3)} holds ruined weights" in job.output
    assert len(job.losses) == 4 and all_finite(job.losses)


@pytest.mark.parametrize("flags", ["", "--iterations-to-skip 4"])
def test_a_checkpoint_found_to_be_ruined_is_not_resumed_again(folder, flags):
    ruin_as_version_0_1_did(folder)
    command = (KEEP_ONE, "--override-opt-param-scheduler", flags)
    message = refusal(train(folder, *command, check=False), code=1)
    assert f"{iteration(folder, 3)} is marked as ruined" in message
    assert "--ckpt-step 2 " in advised_flags(message) and saved(folder) == [2, 3]
    assert "] at iteration 2\n" in train(folder, *command).output


def test_another_folders_checkpoint_is_not_marked_and_the_advice_still_works(folder, tmp_path):
    ruin_as_version_0_1_did(folder)
    command = (TINY_JOB, "--override-opt-param-scheduler", "--load", folder)
    command += ("--save-interval 2 --save", tmp_path / "new")
    message = refusal(launch(*command, check=False), code=1)
    assert not list(folder.glob("*/ruined.txt"))
    assert all_finite(launch(*command, advised_flags(message)).losses)


def with_scale(factor, iterations, argv):
    """Multiply the last rank's gradients in these iterations."""
    start = ForwardStep.__init__

    def changed(self, *arguments):
        start(self, *arguments)
        is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        self.scale *= factor if is_last and self.iteration in iterations else 1

    ForwardStep.__init__ = changed
    return cli.main(argv)


def test_a_bad_device_does_not_condemn_a_sound_checkpoint(folder):
    job = train(folder, main=partial(with_scale, 1e35, range(9)), check=False)
    assert "a bad device" in refusal(job, code=1)
    assert "] at iteration 2\n" in train(folder).output


@pytest.mark.parametrize("bad", [(1,), (3, 4), (6,)])
def test_bad_batches_are_named_together_with_those_skipped_already(tmp_path, bad):
    main, command = partial(with_scale, 1e35, bad), ("--iterations-to-skip 2", KEEP_ONE)
    message = refusal(train(tmp_path, *command, main=main, ranks=2, check=False), code=1)
    assert f"--show-batch {bad[0]}," in message and "--ckpt-step" not in message
    assert advised_flags(message).split()[1:] == [str(n) for n in sorted({2, *bad})]
    train(tmp_path, *command, advised_flags(message), main=main)
    assert saved(tmp_path) == [6]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported") / "model"
    save_random_model("mistral", folder)
    return folder


def damaged_import(source, parent, key, row):
    """The flags of a job that starts from a model with a row of NaN. No document has token 7."""
    model = copied(source, parent)
    tensors = load_file(model / "model.safetensors")
    tensors[key][row] = math.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    data = write_documents(parent / "text", (10 + np.arange(400) % 80).reshape(20, 1, 20).tolist())
    plan = """--tokenizer-type NullTokenizer --vocab-size 101 --seq-length 8 --micro-batch-size 2
        --train-iters 4 --lr 1e-3 --log-interval 1 --save-interval 2 --keep-last-checkpoints 1"""
    paths = ("--train-data-path", data, "--save", parent / "out", "--pretrained-checkpoint", model)
    return plan, *paths


@pytest.mark.parametrize("flags", ["", "--eval-at-start", "--skip-train", "--fp16"])
def test_a_bad_import_is_named_with_its_tensor(imported, tmp_path, flags):
    command = damaged_import(imported, tmp_path, "model.layers.1.mlp.down_proj.weight", 0)
    command += ("--valid-data-path", tmp_path / "text", "--eval-iters 1", flags)
    message = refusal(launch(*command, check=False), code=1)
    assert f"the weights loaded from {tmp_path / 'model'}" in message
    assert "layers.1.mlp.down.weight holds values that are not finite" in message
    assert "--iterations-to-skip" not in message and saved(tmp_path / "out") == []
    assert launch(*command, "--pretrained-checkpoint", imported).events("eval")[0]["loss"] > 0


def test_validation_data_that_gives_nan_is_blamed_and_costs_no_checkpoint(imported, tmp_path):
    command = damaged_import(imported, tmp_path, "model.embed_tokens.weight", 7)
    command += ("--valid-data-path", write_documents(tmp_path / "valid", [[[7] * 40]]))
    command += ("--eval-iters 1 --eval-interval 4",)
    message = refusal(launch(*command, check=False), code=1)
    assert "so look at the validation data" in message and "embedding.word.weight" in message
    assert saved(tmp_path / "out") == [2, 4]
    assert "] at iteration 4\n" in launch(*command, "--eval-iters 0").output


GUARDED = f"{DROPOUT} --train-iters 10 --skip-grad-spikes 4"


@pytest.mark.parametrize(
    ("flags", "ranks"), [("--clip-grad 0", 2), (f"--fp16 --initial-loss-scale 4 {PP2}", 2)]
)
def test_a_spike_on_one_rank_is_skipped_as_its_batch_would_be(tmp_path, flags, ranks):
    main = partial(with_scale, 100, [7])
    job = train(tmp_path / "guarded", GUARDED, flags, main=main, ranks=ranks)
    assert re.findall(r"--show-batch (\d+)", job.output) == ["7"]
    plain = train(
        tmp_path / "plain", DROPOUT, "--train-iters 10 --iterations-to-skip 7", flags, ranks=ranks
    )
    assert job.losses == plain.losses
    assert_identical(iteration(tmp_path / "guarded", 10), iteration(tmp_path / "plain", 10))


def test_the_guard_resumes_exactly_and_is_armed_when_added_on_a_resume(tmp_path):
    main = partial(with_scale, 100, [7, 8])
    whole = train(tmp_path / "whole", GUARDED, main=main)
    parts = [train(tmp_path / "parts", DROPOUT, "--train-iters 10 --exit-interval 6")]
    parts += [
        train(tmp_path / "parts", GUARDED, f"--exit-interval {n}", main=main) for n in (7, 99)
    ]
    assert [loss for job in parts for loss in job.losses] == whole.losses
    assert whole.losses.count(None) == 2
    assert_identical(iteration(tmp_path / "parts", 10), iteration(tmp_path / "whole", 10))


def test_too_many_spikes_in_a_row_end_the_run_even_across_a_resume(tmp_path):
    main = partial(with_scale, 100, [6, *range(8, 30)])
    command = (GUARDED, "--train-iters 20 --save-interval 5 --async-save")
    train(tmp_path, *command, "--exit-interval 12", main=main)
    message = refusal(train(tmp_path, *command, main=main, check=False), code=1)
    assert "skipped 10 updates in a row, at iterations 8 to 17" in message
    assert "--ckpt-step 5 " in advised_flags(message)  # 10 and 15 hold the same weights as 17
    assert not list(tmp_path.glob("*/ruined.txt"))
    assert all_finite(train(tmp_path, *command, "--skip-grad-spikes 1000", main=main).losses)


def test_the_advice_can_go_back_to_one_checkpoint_twice(tmp_path):
    main = partial(with_scale, 100, range(8, 30))
    command = (GUARDED, "--train-iters 20 --save-interval 5")
    for lr in ("1e-3", "5e-4"):
        message = refusal(train(tmp_path, *command, "--lr", lr, main=main, check=False), code=1)
        command += (advised_flags(message),)
    job = train(tmp_path, *command, "--lr 1e-4")
    assert "] at iteration 5\n" in job.output and all_finite(job.losses)


def test_without_the_flag_a_spike_is_applied():
    assert all_finite(
        launch(TINY_JOB, "--train-iters 8", main=partial(with_scale, 100, [7])).losses
    )
