"""An index is built once, is never read half-written or stale, and can lie anywhere."""

import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_lite.commands.local_ranks import fork_server
from megatron_lite.data.cache import cached_folder
from megatron_lite.errors import DataError
from tests.data.support import A, counting_dataset, data_config, train


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))


def write_answer(folder):
    (folder / "answer").write_text("42")


def race(root, build):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: cached_folder(root, "x", 1, build), range(4)))
    assert [(folder / "answer").read_text() for folder in folders] == ["42"]


def test_racing_builders_build_once(tmp_path):
    builds = []
    race(tmp_path, lambda folder: builds.append(write_answer(folder)))
    assert len(builds) == 1


def test_racing_builders_need_no_locks(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    all_building = threading.Barrier(4)
    race(tmp_path, lambda folder: (write_answer(folder), all_building.wait(60)))


def _die_while_building(root):
    cached_folder(root, "x", 1, lambda folder: ((folder / "answer").write_text("4"), os._exit(9)))


def test_what_a_killed_builder_left_is_cleared_and_never_read(tmp_path):
    builder = fork_server().Process(target=_die_while_building, args=(tmp_path,))
    builder.start()
    builder.join()
    assert builder.exitcode == 9
    folder = cached_folder(tmp_path, "x", 1, write_answer)
    assert (folder / "answer").read_text() == "42"
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [folder]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 200)])
def test_a_damaged_index_is_built_again(damage, tmp_path):
    config = data_config(tmp_path, A)
    expected = train(config, 2)
    damage(*tmp_path.glob("*/shuffle.npy"))
    assert train(config, 2) == expected


def test_new_data_at_the_same_path_gets_a_new_index(tmp_path):
    prefix = counting_dataset(tmp_path / "data", 0, documents=20, length=10)
    before = train(data_config(tmp_path / "cache", prefix), 1)
    counting_dataset(prefix, 0, documents=10, length=20)
    after = train(data_config(tmp_path / "cache", prefix), 1)
    assert before != after == train(data_config(tmp_path / "fresh", prefix), 1)


def test_the_index_lies_beside_the_data_unless_that_cannot_be_written(tmp_path):
    expected = train(data_config(None, counting_dataset(tmp_path / "open", 0)), 1)[0]
    assert list((tmp_path / "open" / "cache").glob("*/shuffle.npy"))
    (tmp_path / "closed").touch()  # in the way of the folder, which stops even the superuser
    assert train(data_config(None, counting_dataset(tmp_path / "closed", 0)), 1)[0] == expected
    assert list((tmp_path / "home" / "megatron_lite").glob("*/shuffle.npy"))


def test_with_nowhere_to_write_the_flag_is_named(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(DataError, match="give a --data-cache-path that is writable"):
        cached_folder(tmp_path / "home", "x", 1, write_answer)
