"""The data path through the real commands, on real ranks."""

import os
import subprocess
import sys

import pytest

from megatron_lite import cli
from tests.data.support import counting_dataset, write_documents
from tests.support import ROOT, TINY_JOB, golden, launch, words

SINGLE_EPOCH = golden("gpt_samples")["cases"][0]["splits"]


def _with_a_disk_of_its_own(argv):
    return cli.main([word.replace("HOST", os.environ["RANK"]) for word in argv])


def test_ranks_need_no_shared_disk_and_score_each_sample_once(tmp_path):
    flags = TINY_JOB, "--eval-iters 100 --data-cache-path", tmp_path / "HOST"
    apart = launch(*flags, ranks=2, main=_with_a_disk_of_its_own)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]
    assert apart.losses == pytest.approx(launch(TINY_JOB).losses, rel=1e-5)
    assert [(r["split"], r["samples"]) for r in apart.events("eval")] == [
        (split, SINGLE_EPOCH[split]["length"]) for split in ("valid", "test")
    ]


def test_data_that_one_host_lacks_stops_all_ranks(tmp_path):
    counting_dataset(tmp_path / "0", 0)
    flags = TINY_JOB, "--data-path", tmp_path / "HOST"
    job = launch(*flags, ranks=2, main=_with_a_disk_of_its_own, check=False)
    assert job.exit_codes == [2, 2]
    assert "the .bin of --data-path: rank 1" in job.output


def test_an_id_outside_the_vocabulary_stops_all_ranks(tmp_path):
    tokens = [1] * 129
    tokens[40] = 1000
    prefix = write_documents(tmp_path / "data", [[tokens]])
    job = launch(TINY_JOB, "--split 1,0,0 --data-path", tmp_path / prefix, ranks=2, check=False)
    assert 0 not in job.exit_codes
    assert "sequence 0 holds token id 1000" in job.output


def test_a_checkpoint_keeps_the_position_of_what_was_trained_not_prefetched(tmp_path):
    # With a learning rate of 0, a step's loss tells which samples it had.
    flags = TINY_JOB, "--lr 0 --split 8,1,1 --data-path", tmp_path / "data", "--save-interval 3"
    counting_dataset(tmp_path / "data", 0)
    unbroken = launch(*flags[:-1])
    saving = *flags, "--save", tmp_path / "run", "--load", tmp_path / "run"
    first = launch(*saving, "--exit-interval 2")
    longer = launch(*saving, "--train-iters 12 --override-opt_param-scheduler", ranks=2)
    assert first.losses + longer.losses[:4] == pytest.approx(unbroken.losses, rel=1e-6)
    counting_dataset(tmp_path / "data", 1)
    changed = launch(*saving, "--train-iters 13 --override-opt_param-scheduler", check=False)
    assert changed.exit_codes == [2]
    assert "have changed since the checkpoint was saved" in changed.output


@pytest.mark.slow
def test_the_shakespeare_example_scores_the_last_tenth_whole(tmp_path):
    (tmp_path / "input.txt").write_text("To be, or not to be.\n" * 100)
    example = [sys.executable, ROOT / "examples" / "tiny_shakespeare.py", tmp_path / "input.txt"]
    flags = words("--output", tmp_path, "--train-iters 3 --lr-warmup-iters 1")
    assert "over 192 characters" in subprocess.check_output([*example, *flags], text=True)
