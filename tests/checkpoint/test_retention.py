"""Which checkpoints the retention flags keep."""

import math
import shutil

import pytest

from megatron_lite.checkpoint.retention import iterations_to_delete, last_good_iterations
from megatron_lite.config import CheckpointConfig
from tests.checkpoint.support import iteration, saved, train


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        ({}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_best_checkpoint": True}, [1, 2, 3, 4, 5, 6, 7]),
        ({"keep_last_checkpoints": 2}, [6, 7]),
        ({"keep_last_checkpoints": 9}, [1, 2, 3, 4, 5, 6, 7]),
        ({"save_retain_interval": 3}, [3, 6, 7]),
        ({"keep_last_checkpoints": 1, "keep_best_checkpoint": True}, [2, 7]),
        ({"keep_last_checkpoints": 3, "save_retain_interval": 4}, [4, 5, 6, 7]),
    ],
)
def test_a_checkpoint_stays_while_any_flag_keeps_it(flags, kept):
    losses = {1: math.nan, 2: 0.5, 3: None, 4: 0.5, 5: 0.7, 6: None, 7: 0.9}
    assert (
        sorted(losses.keys() - set(iterations_to_delete(losses, CheckpointConfig(**flags)))) == kept
    )


@pytest.mark.parametrize(
    ("soundness", "spared"),
    [
        ({2: True, 4: True}, [4]),
        ({2: True, 4: True, 6: False, 8: None}, [4]),
        ({2: None, 4: None, 6: False}, [2, 4]),
        ({2: None, 4: True}, [4]),
    ],
)
def test_the_last_checkpoint_with_sound_weights_is_spared(soundness, spared):
    assert last_good_iterations(soundness) == spared


def test_the_best_checkpoint_is_kept_across_a_resume(tmp_path):
    # A rate that rises until it does harm puts the best loss in the middle of the run.
    flags = """--lr 0.1 --train-iters 12 --lr-warmup-iters 11 --eval-interval 1 --eval-iters 1
        --save-interval 4 --keep-last-checkpoints 1 --keep-best-checkpoint"""
    jobs = [train(tmp_path, flags, "--exit-interval 9"), train(tmp_path, flags)]
    scores = [r for job in jobs for r in job.events("eval") if r["split"] == "valid"]
    best = min(scores, key=lambda record: record["loss"])["iteration"]
    assert 1 < best < 9
    assert saved(tmp_path) == [best, 12]
    assert f"the best checkpoint is iteration {best}," in jobs[1].output


def test_only_a_runs_own_checkpoints_are_ever_deleted(unbroken, tmp_path):
    train(tmp_path, "--save-interval 100 --exit-interval 4")
    shutil.copytree(iteration(unbroken[0], 2), iteration(tmp_path, 2))
    iteration(tmp_path, 1).mkdir()
    (iteration(tmp_path, 1) / ".metadata").write_text("Megatron's")
    train(tmp_path, "--keep-last-checkpoints 1")
    assert saved(tmp_path) == [1, 2, 6]
