"""An evaluation never costs a checkpoint, whether it is killed or fails."""

import json
import os
import signal

import pytest

from megatron_lite import api
from tests.checkpoint.support import DROPOUT, assert_identical, iteration, refusal, saved, train
from tests.data.sft.chats import conversations, write_rows
from tests.data.support import write_documents
from tests.support import GOLDEN, TINY_JOB, launch

# A rate that rises until it does harm puts the best loss in the middle of the run.
BEST = f"""{DROPOUT} --lr 0.1 --train-iters 14 --lr-warmup-iters 11 --eval-interval 1 --eval-iters 1
    --save-interval 100 --keep-last-checkpoints 1 --keep-best-checkpoint
    --early-stopping-patience 2"""


def scores(*jobs):
    return [(r["iteration"], r["split"], r["loss"]) for job in jobs for r in job.events("eval")]


def manifest(folder, number):
    stored = json.loads((iteration(folder, number) / "checkpoint.json").read_text())
    return stored["progress"], stored["validation_loss"]


class Preempted:
    """Gets the warning signal during one step, and the kill during the evaluation after it."""

    def __init__(self, step):
        self.step = step

    def __call__(self, argv):
        api.pretrain([*argv[1:], "--exit-signal-handler"], hooks=[self])

    def on_train_step_end(self, step, loss, step_time):
        if step == self.step - 1:
            signal.raise_signal(signal.SIGTERM)

    def on_evaluation_start(self, step):
        if step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = train(folder, BEST)
    best, last = saved(folder)
    assert best > 1 and last == best + 2 < 14
    return folder, job


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(("after_best", "flags"), [(0, "--async-save"), (1, ""), (2, "")])
def test_a_stop_saves_first_and_the_run_goes_on_as_if_unbroken(
    unbroken, tmp_path, after_best, flags, killed
):
    whole, kept = unbroken[1], saved(unbroken[0])
    stop = kept[0] + after_best
    if killed:
        first = train(tmp_path, BEST, flags, main=Preempted(stop), check=False)
        assert first.exit_codes == [-signal.SIGKILL]
    else:
        first = train(tmp_path, BEST, flags, f"--exit-interval {stop}")
        published = first.output.index(f"saved checkpoint from iteration {stop:7d}")
        assert published < first.output.index(f"validation loss at iteration {stop} ")
    assert saved(tmp_path)[-1] == stop

    second = train(tmp_path, BEST, flags)
    assert first.losses + second.losses == whole.losses
    assert list(dict.fromkeys(scores(first, second))) == scores(whole)
    assert saved(tmp_path) == kept
    for number in kept:
        assert manifest(tmp_path, number) == manifest(unbroken[0], number)
        assert_identical(iteration(tmp_path, number), iteration(unbroken[0], number))


def test_a_signal_in_the_last_step_saves_first_too(tmp_path):
    train(
        tmp_path,
        "--save-interval 9 --eval-iters 1 --eval-interval 6",
        main=Preempted(6),
        check=False,
    )
    assert saved(tmp_path) == [6]


@pytest.mark.parametrize(
    ("flags", "ranks", "kept"),
    [
        ("--save-interval 4", 2, [4]),
        ("--save-interval 3 --async-save", 2, [3]),
        ("--async-save --keep-last-checkpoints 1 --pipeline-model-parallel-size 2", 4, [4]),
    ],
)
def test_a_bad_token_that_one_replica_reads_loses_no_save(tmp_path, flags, ranks, kept):
    tokens = [5] * 400
    tokens[200] = 1500
    job = TINY_JOB.replace("--split 70,25,5", "").replace("--data-path", "--train-data-path")
    command = (job, "--eval-interval 4 --save-interval 2", flags)
    command += ("--eval-iters 9 --save", tmp_path / "run", "--load", tmp_path / "run")
    bad = write_documents(tmp_path / "bad", [[tokens]])
    failed = launch(*command, "--valid-data-path", bad, ranks=ranks, check=False)
    assert "holds token id 1500" in refusal(failed)
    assert saved(tmp_path / "run") == kept

    mended = launch(*command, "--valid-data-path", GOLDEN / "data" / "b_u16", ranks=ranks)
    assert [score[0] for score in scores(mended)] == [4, 6]


class FailingHook:
    def on_evaluation_end(self, step, results):
        raise OSError("the upload failed")


def test_a_failed_evaluation_hook_loses_no_save(tmp_path):
    flags = f"--eval-iters 1 --eval-interval 2 --hooks {__name__}:FailingHook"
    assert "the upload failed" in refusal(train(tmp_path, flags, ranks=2, check=False), code=1)
    assert saved(tmp_path) == [2]


def set_that_fails_on_one_rank():
    def share(rank, size):
        yield from conversations(9)
        if rank == size - 1:
            raise ConnectionError("the store went away")

    return {"mine": share}


@pytest.mark.slow
def test_a_fine_tune_saves_when_its_loader_fails_and_not_when_it_is_ruined(jobs, tmp_path):
    chats = write_rows(tmp_path / "chats.jsonl", conversations(20))
    flags = ("--eval-interval 2 --save-interval 2 --async-save --data-path", chats, "--save")
    ruinous = "--lr 1e30 --lr-warmup-iters 1 --save-interval 1 --keep-last-checkpoints 1"
    done = jobs.on_ranks(
        2,
        {
            "loader": ((*flags, tmp_path / "loader"), set_that_fails_on_one_rank),
            "ruined": ((*flags, tmp_path / "ruined", ruinous), None),
        },
    )
    assert all("the store went away" in failure for failure in done["loader"])
    assert saved(tmp_path / "loader") == [2]
    assert all("--ckpt-step 1 " in failure for failure in done["ruined"])
    assert saved(tmp_path / "ruined") == [1]
