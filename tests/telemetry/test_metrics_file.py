"""The metrics file across kills, resumes and other runs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_lite.errors import ConfigError
from megatron_lite.telemetry.metrics_file import append_record, prepare_file


def train(*iterations):
    return [{"event": "train", "iteration": iteration} for iteration in iterations]


def texts(*iterations):
    return [{"event": "generation", "iteration": iteration} for iteration in iterations]


def summary(status):
    return [{"event": "summary", "status": status}]


def write(path, records):
    for record in records:
        append_record(path, record)


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "metrics.jsonl"


def test_numbers_that_are_not_finite_are_null(path):
    append_record(path, {"event": "x", "loss": float("nan"), "ranks": [{"etpt": float("inf")}]})
    assert read(path) == [{"event": "x", "loss": None, "ranks": [{"etpt": None}]}]


OTHER_RUN = train(10, 20) + summary("finished")


@pytest.mark.parametrize(
    ("before", "resumed_at", "after"),
    [
        (train(2, 4, 6, 8), 4, train(2, 4)),
        (train(2, 4, 6) + summary("finished"), 3, train(2)),
        (train(2, 4) + summary("stopped"), 4, train(2, 4) + summary("stopped")),
        (train(6, 8), 4, []),
        (train(2.0, 6.0), 4, train(2)),
        (OTHER_RUN, 0, OTHER_RUN),
        (OTHER_RUN, 4, OTHER_RUN),
        (OTHER_RUN + train(2, 4, 6), 4, OTHER_RUN + train(2, 4)),
        (OTHER_RUN + train(6), 4, OTHER_RUN),
        (train(4) + texts(4, 4, 6, 6) + train(8) + texts(8), 4, train(4) + texts(4, 4)),
        (texts(2, 4, 6), 4, texts(2, 4)),
        (train(20) + texts(20) + train(6) + texts(6), 4, train(20) + texts(20)),
    ],
)
def test_a_resume_sets_aside_what_its_run_wrote_past_the_checkpoint(
    path, before, resumed_at, after
):
    write(path, before)
    aside = prepare_file(path, resumed_at)
    assert read(path) == after
    assert after + (read(aside) if aside else []) == before
    assert set(path.parent.iterdir()) == {path, aside or path}


def test_text_from_an_older_checkpoint_does_not_hide_what_a_resume_repeats(path):
    write(path, train(2, 4, 6) + texts(2))
    prepare_file(path, 4)
    assert read(path) == train(2, 4) + texts(2)


def test_going_back_again_keeps_what_was_set_aside_before(path):
    write(path, train(2, 4, 6))
    prepare_file(path, 4)
    write(path, train(5))
    assert read(prepare_file(path, 2)) == train(6, 4, 5) and read(path) == train(2)


def test_nothing_is_removed_that_cannot_be_set_aside(path):
    write(path, train(2, 4))
    path.with_name("metrics.jsonl.set-aside").mkdir()
    with pytest.raises(ConfigError, match="cannot be written"):
        prepare_file(path, 2)
    assert read(path) == train(2, 4)


@pytest.mark.parametrize("resumed_at", [0, 4])
@pytest.mark.parametrize("cut", range(2, 35, 8))
def test_a_line_torn_by_a_kill_is_dropped(path, resumed_at, cut):
    write(path, train(2, 4, 6))
    path.write_bytes(path.read_bytes()[:-cut])
    prepare_file(path, resumed_at)
    write(path, train(6))
    assert read(path) == train(2, 4, 6)


def test_a_file_that_an_editor_saved_resumes_like_a_clean_one(path):
    write(path, train(2, 4, 6))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", b"\r\n"))
    prepare_file(path, 4)
    write(path, train(6))
    assert read(path) == train(2, 4, 6)


def test_a_link_stays_a_link(path, tmp_path):
    write(path, train(2, 4))
    link = tmp_path / "link.jsonl"
    link.symlink_to(path)
    prepare_file(link, 2)
    assert link.is_symlink() and read(path) == train(2)


@given(st.lists(st.binary(max_size=20).filter(lambda line: not line.startswith(b"{"))))
def test_lines_that_are_not_ours_survive(tmp_path_factory, notes):
    path = tmp_path_factory.mktemp("metrics") / "metrics.jsonl"
    write(path, train(2))
    kept = path.read_bytes() + b"".join(note + b"\n" for note in notes)
    path.write_bytes(kept)
    write(path, train(4))
    prepare_file(path, 2)
    assert path.read_bytes() == kept


def test_a_path_that_cannot_be_written_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=f"--metrics-file {tmp_path} cannot be written"):
        prepare_file(tmp_path)
