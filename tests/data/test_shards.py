"""Folders, patterns and saved datasets give their data files in order, and name all others."""

import json
from pathlib import Path

import pytest

from megatron_lite.data.shards import find_shards
from megatron_lite.errors import UserError
from tests.data.files import save_to_disk, write_files

ROW = [{"text": "a"}]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    write_files(Path("d"), dict.fromkeys(names, ""))


def find(path="d"):
    shards = find_shards("--input", path)
    return [name.removeprefix("d/") for name in shards.files], "\n".join(shards.notes)


def test_a_download_gives_its_shards_and_names_the_rest():
    data = ["00.zst", "a.txt", "data/b.jsonl.zst", "data/c.parquet", "z/README.jsonl"]
    others = ["README.md", "LICENSE.txt", ".cache/x.json", "dataset_infos.json", "x.jsonl.part"]
    touch(*data[::-1], *others)
    files, note = find()
    assert files == data
    assert all(name.split("/")[0] in note.partition("left out")[2] for name in others)


def test_a_pattern_leaves_out_only_the_metadata_that_it_does_not_ask_for():
    touch("README.md", "LICENSE.txt", "a.json", "dataset_info.json", "part-0", "sub/b.jsonl")
    files, note = find("d/*")
    assert files == ["LICENSE.txt", "a.json", "part-0", "sub/b.jsonl"]
    assert "left out d/README.md and d/dataset_info.json" in note
    assert find("d/*.json")[0] == ["a.json"]
    assert find("d/*.md")[0] == ["README.md"]


def test_a_name_that_exists_is_no_pattern():
    touch("a[1].jsonl", "a1.jsonl")
    assert find("d/a[1].jsonl") == (["a[1].jsonl"], "")


def test_a_loop_of_links_is_followed_once():
    touch("sub/a.jsonl")
    Path("d/sub/up").symlink_to("..")
    assert find()[0] == ["sub/a.jsonl"]


def test_a_saved_dataset_has_the_order_of_its_state_and_no_cache_files():
    save_to_disk(Path("d"), ROW, ROW)
    touch("cache-0123456789abcdef.arrow", "data-0.arrow")
    files, note = find()
    assert files == ["data-9.arrow", "data-8.arrow"]
    assert "data-0.arrow" in note


def test_a_dataset_dict_needs_a_split_unless_it_has_only_one():
    for split in ("test", "train"):
        save_to_disk(Path("d", split), ROW)
    Path("d/dataset_dict.json").write_text('{"splits": ["test", "train"]}')
    with pytest.raises(UserError, match=r"splits test and train; .* as in d/train\."):
        find()
    assert find("d/test")[0] == ["test/data-9.arrow"]
    Path("d/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert find()[0] == ["train/data-9.arrow"]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"_data_files": [{"filename": "gone.arrow"}]}, "lacks gone.arrow"),
        ({"_data_files": [{"filename": "../d/data-9.arrow"}]}, "state.json is damaged"),
        ({"_data_files": [7]}, "state.json is damaged"),
        ([], "state.json is damaged"),
        ({"_data_files": [], "_indices_data_files": [{"filename": "i"}]}, "save it again"),
    ],
)
def test_a_damaged_saved_dataset_is_refused(state, message):
    (save_to_disk(Path("d"), ROW) / "state.json").write_text(json.dumps(state))
    with pytest.raises(UserError, match=message):
        find()


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["data/test-00000-of-00001.parquet", "data/train-00000-of-00001.parquet"], "data/train*"),
        (["Train/a.jsonl", "validation/a.jsonl"], "Train*"),
        (["wiki.train.txt", "wiki.valid.txt"], "wiki.train*"),
    ],
)
def test_splits_are_never_mixed_and_the_advice_works(names, pattern):
    touch(*names)
    with pytest.raises(UserError, match="holds the splits") as error:
        find()
    assert f"'d/{pattern}'" in str(error.value)
    assert find(f"d/{pattern}")[0] == [name for name in names if "train" in name.lower()]
    assert find("d/**")[0] == names


def test_missing_shards_draw_a_warning():
    touch("train-00000-of-00003.parquet", "train-00002-of-00003.parquet")
    assert "WARNING: d has only 2 of the 3 shards train-*-of-00003" in find()[1]
    for pattern in ("d/train-*", "d/*.parquet", "d/train-*-of-00003.parquet", "d/**"):
        assert f"WARNING: {pattern} has only 2 of the 3 shards" in find(pattern)[1]
    for by_number in ("d/train-0000[01]-*", "d/train-00000-*", "d/train-0000*"):
        assert find(by_number)[1] == ""


def test_a_pattern_does_not_read_rows_twice_without_a_word():
    touch("data-0.arrow", "cache-0123456789abcdef.arrow", "a.jsonl", "a.jsonl.gz")
    files, note = find("d/*.arrow")
    assert files == ["data-0.arrow"]
    assert "left out d/cache-0123456789abcdef.arrow" in note
    assert find("d/cache-*.arrow")[0] == ["cache-0123456789abcdef.arrow"]
    assert find("d/a.*") == (
        ["a.jsonl", "a.jsonl.gz"],
        "WARNING: d/a.* reads both d/a.jsonl and d/a.jsonl.gz, which may hold the same rows",
    )


def test_a_folder_with_one_name_in_two_formats_draws_a_warning():
    touch("train.jsonl.gz", "train.parquet")
    assert "WARNING: d reads both train.jsonl.gz and train.parquet" in find()[1]


@pytest.mark.parametrize("pattern", ["d/*", "d/*.json*"])
def test_a_pattern_reads_data_under_a_name_that_a_folder_leaves_out(pattern):
    touch("metadata.jsonl", "news.json", "summary.json")
    assert find(pattern) == (["metadata.jsonl", "news.json", "summary.json"], "")
    assert find()[0] == ["news.json"]


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        (["a.jsonl", "a.jsonl.zst"], "d", "both a.jsonl and a.jsonl.zst"),
        (["README.md", "part-0"], "d", "no data files, only README.md and part-0"),
        (["README.md"], "d/*", "names no file but d/README.md"),
        ([], "d/*.jsonl", "names no file"),
        ([], "absent", "absent cannot be read"),
        ([], "-", "cannot read standard input"),
    ],
)
def test_a_mistake_is_named(names, path, message):
    touch(*names)
    with pytest.raises(UserError, match=f"--input .*{message}"):
        find(path)
