"""Users' own datasets."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import megatron_lite
from megatron_lite import Error
from megatron_lite.errors import ConfigError, DataError
from tests.data.sft.chats import conversations, write_rows
from tests.extensions.support import WITHOUT_DATA
from tests.support import TINY_JOB, launch

ROWS = [[(7 * row + 3 * n) % 900 for n in range(3 + row % 15)] for row in range(20)]


@pytest.fixture
def train(run):
    return lambda *flags, **data: run(*flags, base=WITHOUT_DATA, **data)


def tokens(job):
    return [record["loss_tokens"] for record in job.events("train")]


def test_rows_are_read_in_order_epoch_after_epoch(train):
    lengths = [len(ROWS[n % 20]) - 1 for n in range(48)]
    assert tokens(train(train_data=ROWS)) == [sum(lengths[n : n + 8]) for n in range(0, 48, 8)]


def test_cyclic_shuffles_each_epoch_and_drops_nothing(train):
    flags = "--dataloader-type cyclic --global-batch-size 4 --train-iters 10"
    counts = tokens(train(flags, train_data=ROWS))
    assert sum(counts[:5]) == sum(counts[5:]) == sum(len(row) - 1 for row in ROWS)
    assert counts[:5] != counts[5:] and counts[0] != sum(len(row) - 1 for row in ROWS[:4])


@pytest.mark.slow
def test_every_form_of_a_row_trains_alike(train):
    def padded(row, side):
        fill = 17 - len(row)
        parts = [(row, [1] * len(row)), ([5] * fill, [0] * fill)][::side]
        return {"input_ids": parts[0][0] + parts[1][0], "attention_mask": parts[0][1] + parts[1][1]}

    forms = [
        [torch.tensor(row) for row in ROWS],
        [tuple(torch.tensor(row)) for row in ROWS],
        [{"input_ids": np.array(row, np.uint16), "id": "x"} for row in ROWS],
        [{"input_ids": row, "labels": row} for row in ROWS],
        [{"tokens": r[:-1], "labels": r[1:], "loss_mask": torch.ones(len(r) - 1)} for r in ROWS],
        [padded(row, 1) for row in ROWS],
        [padded(row, -1) for row in ROWS],
    ]
    expected = train("--train-iters 2", train_data=ROWS).losses
    for rows in forms:
        assert train("--train-iters 2", train_data=rows).losses == expected


def test_a_label_of_minus_100_is_no_target(train):
    rows = [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, -100]}]
    assert tokens(train("--train-iters 1", train_data=rows)) == [8]


def test_keys_that_are_not_read_are_named(train, capsys):
    rows = [{"input_ids": [1, 2], "attention_mask": [1, 1], "completion_mask": [0, 1]}]
    train("--train-iters 1 --logging-level 30", train_data=rows)
    assert "train_data has keys that are not read: completion_mask\n" in capsys.readouterr().out


def test_texts_are_joined_with_eods_and_cut_into_samples(train):
    stream = [token for row in ROWS for token in (*row, 999)]
    windows = [stream[start : start + 17] for start in range(0, len(stream) - 16, 16)]
    texts = [{"text": " ".join(map(str, row))} for row in ROWS]
    flags = "--train-iters 2 --null-tokenizer-eod-id 999 --eod-mask-loss"
    assert train(flags, train_data=texts).losses == train(flags, train_data=windows).losses


def test_held_out_rows_and_named_sets_are_each_scored_once(train, run):
    sets = {"extra": ROWS[:3]}
    train("--train-iters 1 --split 60,25,15 --eval-steps 0", train_data=ROWS, valid_sets=sets)
    scores = run.result.scores
    counted = {name: (score["samples"], score["loss_tokens"]) for name, score in scores.items()}
    parts = {"valid": ROWS[12:17] + ROWS[:3], "valid/extra": ROWS[:3], "test": ROWS[17:]}
    assert counted == {k: (len(p), sum(len(row) - 1 for row in p)) for k, p in parts.items()}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["single", "cyclic"])
def test_a_resume_is_exact_and_needs_the_same_data(train, run, order):
    flags = f"--dataloader-type {order}"
    whole = train(flags, *run.saves, train_data=ROWS)
    assert train(flags, *run.resumes, train_data=tuple(ROWS)).losses == whole.losses[3:]
    for rows in (ROWS[:-1], ROWS[::-1]):
        with pytest.raises(ConfigError, match="with the train_data list:20 rows with the hash"):
            train(flags, *run.resumes, train_data=rows)
    with pytest.raises(ConfigError, match=r"this run has none. Give the same one with train_data="):
        run(*run.resumes)
    with pytest.raises(ConfigError, match="--split differs from the checkpoint's"):
        train(flags, *run.resumes, "--split 50,50", train_data=ROWS)


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return random.choices(range(900), k=9)


def test_rows_that_change_draw_a_warning(train, capsys):
    train("--train-iters 1", train_data=Noisy())
    assert "gives other rows each time it is read, so no resume is exact" in capsys.readouterr().out


class Broken(list):
    def __getitem__(self, index):
        if index == 41:
            raise OSError("shard 3 is gone")
        return [1, 2, 3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (iter(ROWS), "train_data is a list_iterator; give rows with a length and an index"),
        ({"train": ROWS}, "Choose one split of it"),
        ([], "train_data has no rows"),
        ([{"content": [1, 2]}], r"train_data\[0\] has the keys content; a row must be"),
        ([[1, 2], [1] * 18], r"train_data\[1\] has 18 tokens, and --seq-length 16 allows 2 to 17"),
        ([[1, 2], [1, 5000]], r"train_data\[1\] has the id 5000"),
        ([torch.ones(2, 4)], r"has a Tensor of shape \[2, 4\] as its input_ids"),
        ([[1.5, 2]], "give whole numbers"),
        ([{"input_ids": [1, 2], "labels": [1]}], "give 2 whole numbers, one for each token"),
        ([{"input_ids": [1, 2], "loss_mask": [1, 2]}], "other than 0 and 1 in its loss_mask"),
        (np.arange(99, dtype=np.uint16), r"Cut a stream of ids into rows"),
        ([(torch.arange(4), torch.arange(4) + 1)], "tuple of sequences"),
        ([{"input_ids": ROWS[9][:-1], "labels": ROWS[9][1:]}], "shifted already"),
        ([{"tokens": ROWS[9], "labels": [-100, *ROWS[9][1:]]}], 'equal its "tokens"'),
        (["1 2 3"], "has 4 tokens, and one sample takes 17"),
        (["1 2 3", None], r"train_data\[1\] has no text"),
        (Broken([0] * 1000), r"train_data\[41\] failed: OSError: shard 3 is gone .*test_data.py:"),
    ],
)
def test_bad_data_is_named_by_its_row(train, rows, message):
    with pytest.raises(Error, match=message):
        train(train_data=rows)


def test_a_flag_cannot_give_the_training_data_too(run):
    with pytest.raises(ConfigError, match="--data-path and train_data= cannot go together"):
        run(base=TINY_JOB, train_data=ROWS)


@dataclass(frozen=True)
class ByRank:
    rows: tuple

    def __call__(self, argv):
        try:
            megatron_lite.pretrain(argv[1:], train_data=self.rows[torch.distributed.get_rank()])
        except Error as error:
            return error.exit_code
        return 0


@pytest.mark.slow
def test_ranks_with_other_data_are_refused_and_a_failure_ends_all():
    job = launch(WITHOUT_DATA, ranks=2, main=ByRank((ROWS, ROWS[::-1])), check=False)
    assert job.exit_codes == [2, 2] and "the ranks of this job disagree" in job.output
    job = launch(WITHOUT_DATA, ranks=2, main=ByRank((Broken([0] * 1000),) * 2), check=False)
    assert job.exit_codes == [2, 2] and job.output.count("train_data[41] failed") == 1


@pytest.mark.slow
def test_fine_tuning_reads_rows_as_it_reads_a_file(jobs, tmp_path):
    rows, flags = conversations(24), "--train-iters 4 --eval-interval 2"
    expected = jobs.run(flags, "--data-path", write_rows(tmp_path / "chats.jsonl", rows))
    whole = jobs.run(flags, "--save-interval 2 --save", tmp_path / "run", train_data=rows)
    assert whole.losses == expected.losses
    assert [r["loss"] for r in whole.events("eval")] == [r["loss"] for r in expected.events("eval")]
    resume = (
        flags,
        "--ckpt-step 2 --load",
        tmp_path / "run",
        "--data-cache-path",
        tmp_path / "new",
    )
    assert jobs.run(*resume, train_data=rows).losses == whole.losses[2:]
    with pytest.raises(ConfigError, match="was trained with the train_data list:24 rows"):
        jobs.run(*resume, train_data=[*rows[:5], rows[0], *rows[6:]])
    with pytest.raises(DataError, match=r"^train_data\[2\]"):
        jobs.run(flags, train_data=[*rows[:2], {"messages": 5}])
    with pytest.raises(DataError, match=r"train_data\[0\] is a list; .* must be a dict"):
        jobs.run(flags, train_data=[[{"role": "user", "content": "Hi"}]] * 8)
