"""A saved data position goes on exactly, under another layout, length or blend, or is refused."""

import json
import shutil
from dataclasses import replace

import pytest

from megatron_lite.data.pretrain import gpt_dataset
from megatron_lite.errors import CheckpointError, ConfigError, DataError
from tests.data.support import A, B, C, counting_dataset, data_config, train


@pytest.fixture
def sources(tmp_path):
    """Three datasets of 12 samples an epoch, told apart by `token // 300`."""
    return [counting_dataset(tmp_path / name, 300 * j) for j, name in enumerate("xyz")]


def in_stages(*stages):
    """The rows of a run that is saved and resumed after each `(config, steps)`."""
    rows, state = [], None
    for config, steps in stages:
        more, state = train(config, steps, len(rows), json.loads(json.dumps(state)))
        rows += more
    return rows


def of_source(rows, source):
    return [row for row in rows if row[0] // 300 == source]


@pytest.mark.parametrize("loader", ["single", "cyclic"])
@pytest.mark.parametrize("weights", [None, (5, 3, 2)])
def test_resuming_anywhere_under_any_layout_keeps_the_order(loader, weights, tmp_path):
    def config(dp, micro):
        training = {"micro_batch_size": micro, "train_iters": 20}
        return data_config(
            tmp_path, A, B, C, weights=weights, dp=dp, training=training, dataloader_type=loader
        )

    stages = (config(2, 2), 1), (config(4, 1), 19), (config(1, 8), 3), (config(2, 4), 27)
    assert in_stages(*stages) == train(config(2, 2), 50)[0]


def test_a_position_can_be_reached_without_a_saved_state(tmp_path):
    config = data_config(tmp_path, A, B, weights=(2, 1))
    assert train(config, 2, consumed=32)[0] == train(config, 6)[0][32:]


@pytest.mark.parametrize("cached", [False, True])
def test_a_longer_run_finishes_its_index_and_then_takes_new_epochs(cached, tmp_path, monkeypatch):
    if cached:
        monkeypatch.setattr(gpt_dataset, "MIN_CACHED_ENTRIES", 1)
    prefix = counting_dataset(tmp_path / "data", 0, documents=13, length=10)  # 8 samples an epoch
    short = data_config(tmp_path / "cache", prefix, training={"train_iters": 3})
    long = replace(short, training=replace(short.training, train_iters=6))
    rows = in_stages((short, 2), (long, 2), (long, 2))
    assert rows[:24] == train(short, 3)[0] != train(long, 3)[0]
    epochs = [rows[start : start + 8] for start in (24, 32, 40)]
    assert all(len({token for row in epoch for token in row}) == 128 for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert len(list((tmp_path / "cache").glob("windows*"))) == (5 if cached else 2)


def test_a_dataset_shorter_than_a_sample_still_goes_on(tmp_path):
    prefix = counting_dataset(tmp_path / "data", 0, documents=1, length=5)
    rows = train(data_config(tmp_path, prefix, training={"train_iters": 1}), 3)[0]
    assert all(row == tuple((row[0] + i) % 5 for i in range(16)) for row in rows)


def test_new_weights_and_sources_continue_each_source_where_it_stopped(sources, tmp_path):
    x, y, z = sources
    first = data_config(tmp_path, x, y, weights=(1, 1))
    rows = in_stages(
        (first, 2),
        (data_config(tmp_path, y, x, weights=(1, 3)), 1),
        (data_config(tmp_path, x, z, weights=(1, 1)), 1),
        (data_config(tmp_path, x, y, z, weights=(0, 1, 1)), 3),
    )
    stages = rows[:16], rows[16:24], rows[24:32], rows[32:]
    shares = [[len(of_source(stage, j)) for j in range(3)] for stage in stages]
    assert shares == [[8, 8, 0], [6, 2, 0], [4, 0, 4], [0, 12, 12]]
    unbroken = train(first, 12)[0]
    assert of_source(rows, 0) == of_source(unbroken, 0)[:18]
    assert of_source(rows, 1) == of_source(unbroken, 1)[:22]
    assert len(set(of_source(rows, 2)[:12])) == 12


def test_datasets_may_move_and_swap_names(sources, tmp_path):
    x, y, _ = sources
    config = data_config(tmp_path, x, y, weights=(2, 1))
    unbroken, (rows, state) = train(config, 4)[0], train(config, 1)
    moved = str(tmp_path / "moved")
    for suffix in (".bin", ".idx"):
        shutil.move(x + suffix, moved + suffix)
        shutil.move(y + suffix, x + suffix)
    assert rows + train(data_config(tmp_path, moved, x, weights=(4, 2)), 3, 8, state)[0] == unbroken


def test_changed_contents_are_refused(sources, tmp_path):
    config = data_config(tmp_path, sources[0])
    state = train(config, 1)[1]
    counting_dataset(sources[0], 1)
    with pytest.raises(DataError, match=r"the contents of .*x have changed"):
        train(config, 1, 8, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training": {"seq_length": 8}}, "--seq-length 8 cannot .* --seq-length 16"),
        ({"training": {"seed": 7}}, "--seed 7 cannot .* --seed 1234"),
        ({"split": (9, 1, 0)}, "--split now gives training 108 sequences"),
        ({"dataloader_type": "cyclic"}, "--dataloader-type cyclic cannot .* single"),
    ],
)
def test_a_change_that_cannot_be_honoured_is_named(change, message, tmp_path):
    state = train(data_config(tmp_path, A), 1)[1]
    with pytest.raises(ConfigError, match=message):
        train(data_config(tmp_path, A, **change), 1, 8, state)


def test_the_cyclic_loader_refuses_a_new_blend(tmp_path):
    state = train(data_config(tmp_path, A, B, weights=(1, 1), dataloader_type="cyclic"), 1)[1]
    with pytest.raises(ConfigError, match="cyclic cannot go on with other datasets or weights"):
        train(data_config(tmp_path, A, B, weights=(2, 1), dataloader_type="cyclic"), 1, 8, state)


def test_the_stored_form_of_the_position_never_changes(tmp_path):
    stored = {
        "recipe": "pretrain",
        "seq_length": 16,
        "seed": 1234,
        "sources": [
            {
                "path": B,
                "fingerprint": "84b3d60f759a2ad1eb8f62945531df1a",
                "first_sequence": 0,
                "num_sequences": 50,
                "request": 48,
                "weight": 1.0,
                "cursor": 96,
                "walked": 96,
            }
        ],
        "cyclic": None,
    }
    config = data_config(tmp_path, B)
    assert train(config, 12)[1] == stored
    assert train(config, 1, 96, stored)[0][0][:4] == (999, 115, 803, 707)  # of an appended epoch
    with pytest.raises(CheckpointError, match="data position is damaged"):
        train(config, 1, 96, stored | {"sources": [{}]})
