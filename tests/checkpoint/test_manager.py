"""Background saves, the choice of the best checkpoint, and the lock on the save folder."""

import threading
from dataclasses import replace

import pytest
import torch

from megatron_lite.checkpoint import writer
from megatron_lite.checkpoint.manager import Checkpoints
from megatron_lite.checkpoint.save_lock import LEASE, SaveLock
from megatron_lite.checkpoint.writer import Saved
from megatron_lite.config import CheckpointConfig
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import InUseError
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.barrier import poll
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.state import Evaluation, Progress
from tests.checkpoint.support import iteration, refusal, saved, tensors_in, train
from tests.oracle import build
from tests.support import tiny_config


def checkpoints_in(folder, **flags):
    config = replace(tiny_config(), checkpoint=CheckpointConfig(str(folder), str(folder), **flags))
    parallel = ParallelContext()
    store = build(config, parallel)[1]
    optimizer = Optimizer(store, config, parallel)
    tokenizer = load_tokenizer(config.tokenizer)
    shards = store.sharded_weights() + optimizer.sharded_moments()
    return Checkpoints(config, parallel, tokenizer, store, optimizer, print), shards


def test_a_background_save_returns_at_once_and_holds_one_steps_state(tmp_path, monkeypatch):
    disk, write = threading.Event(), writer.write_rank_file
    monkeypatch.setattr(writer, "write_rank_file", lambda *args: disk.wait(60) and write(*args))
    checkpoints, shards = checkpoints_in(tmp_path, async_save=True)
    state = {"cursors": [1]}
    for shard in shards:
        shard.tensor.fill_(1)

    assert checkpoints.save(Progress(iteration=1), state, None) == []
    for shard in shards:
        shard.tensor.fill_(2)
    state["cursors"][0] = 2
    assert checkpoints.poll() == []
    assert saved(tmp_path) == []

    disk.set()
    first, second = (Saved(n, str(iteration(tmp_path, n))) for n in (1, 2))
    assert checkpoints.save(Progress(iteration=2), state, None) == [first]
    while not (published := checkpoints.poll()):
        pass
    assert published == [second]
    assert checkpoints.finish() == []
    for number in (1, 2):
        tensors = tensors_in(iteration(tmp_path, number)).values()
        assert torch.cat([tensor.flatten() for tensor in tensors]).unique().tolist() == [number]
    assert checkpoints_in(tmp_path, ckpt_step=1)[0].restore().data_state == {"cursors": [1]}


def test_a_score_of_other_data_starts_the_comparison_anew():
    progress, seen = Progress(), []
    for loss, tokens in [(1.0, 100), (2.0, 100), (5.0, 70), (6.0, 70), (4.0, 70)]:
        progress = progress.after_validation([Evaluation(1, "valid", "all", loss, 1, tokens, 0)])
        seen.append((progress.best_validation_loss, progress.evaluations_since_best))
    assert seen == [(1, 0), (1, 1), (5, 0), (5, 1), (4, 0)]


def test_the_best_checkpoint_is_chosen_among_scores_of_the_same_data(tmp_path):
    checkpoints, _ = checkpoints_in(tmp_path, keep_last_checkpoints=1, keep_best_checkpoint=True)
    for number, (loss, tokens) in enumerate([(1.0, 100), (5.0, 70), (6.0, 70)], 1):
        checkpoints.save(Progress(number, validation_tokens=tokens), None, loss)
    assert saved(tmp_path) == [2, 3]


def test_the_lock_outlives_a_background_save_that_the_job_abandons(tmp_path, monkeypatch):
    disk, write = threading.Event(), writer.write_rank_file
    monkeypatch.setattr(writer, "write_rank_file", lambda *args: disk.wait(60) and write(*args))
    monkeypatch.setattr(writer, "_CLOSE_SECONDS", 0)
    checkpoints, _ = checkpoints_in(tmp_path, async_save=True)
    checkpoints.restore()
    checkpoints.save(Progress(iteration=1), None, None)
    checkpoints.close()
    with pytest.raises(InUseError):
        SaveLock(tmp_path, print).acquire()

    disk.set()
    assert poll(lambda: not (tmp_path / LEASE).exists(), 1, timeout=60)
    assert (tmp_path / ".iter_0000001.partial" / "rank_00000.safetensors").exists()


def test_a_second_job_is_kept_out_of_a_folder_in_use(tmp_path):
    first, _ = checkpoints_in(tmp_path)
    first.restore()
    (in_flight := tmp_path / ".iter_0000001.partial").mkdir()
    assert "in use by a job that is still running" in refusal(train(tmp_path, check=False))
    assert in_flight.exists()
    first.close()
    train(tmp_path)
    assert not in_flight.exists()
