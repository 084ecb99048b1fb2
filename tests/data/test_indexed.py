"""The .bin and .idx format: Megatron's bytes, huge files, and damaged ones."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite import cli
from megatron_lite.data.indexed import IndexedDataset, token_dtype, write_dataset
from megatron_lite.errors import DataError, Error
from tests.data.support import A, B, data_config, train, write_documents
from tests.support import GOLDEN, golden

DATASETS = [d for d in golden("indexed_datasets")["datasets"] if "documents" in d]


def pair(prefix):
    return [Path(f"{prefix}{suffix}").read_bytes() for suffix in (".bin", ".idx")]


def copy(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        for suffix in (".bin", ".idx"):
            shutil.copyfile(GOLDEN / "data" / (name + suffix), folder / (name + suffix))


def merge(folder, output):
    return cli.main(["merge", "--input", str(folder), "--output-prefix", str(output)])


@pytest.mark.parametrize("case", DATASETS, ids=lambda case: case["prefix"])
def test_megatrons_files_are_read_and_written_byte_for_byte(case, tmp_path):
    dataset = IndexedDataset(GOLDEN / case["prefix"])
    spans = map(range, dataset.documents[:-1], dataset.documents[1:])
    assert [[dataset.read(i).tolist() for i in span] for span in spans] == case["documents"]
    written = write_documents(tmp_path / "out", case["documents"], token_dtype(case["vocab_size"]))
    assert pair(written) == pair(GOLDEN / case["prefix"])


def test_tokens_take_two_bytes_below_a_vocabulary_of_65500():
    assert (token_dtype(65499), token_dtype(65500)) == (np.uint16, np.int32)


def test_merging_gives_megatrons_bytes(tmp_path):
    copy(tmp_path / "in", "f_empty_u16", "b_u16", "e_sentences_u16")
    assert merge(tmp_path / "in", tmp_path / "out") == 0
    assert pair(tmp_path / "out") == pair(GOLDEN / "data" / "merged_u16")


def test_a_bad_merge_is_refused_and_writes_nothing(tmp_path, capsys):
    folder = tmp_path / "in"
    copy(folder, "a_u16", "d_i32")
    assert merge(folder, tmp_path / "out") == 2
    assert "d_i32 holds int32 tokens" in capsys.readouterr().err
    assert merge(folder, folder / "a_u16") == 2
    assert "merged into itself" in capsys.readouterr().err
    (folder / "d_i32.idx").unlink()
    assert merge(folder, tmp_path / "out") == 2
    assert "d_i32.bin has no .idx beside it" in capsys.readouterr().err
    assert cli.main(["merge", "--multimodal"]) == 2
    assert "--multimodal is not supported" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [folder]


def sparse_dataset(prefix):
    """Over 2**31 tokens and 2**32 bytes, all zero but for the last sequence."""
    lengths = np.array([2**30 + 1, 2**30 + 2, 17])
    offsets = 2 * (np.cumsum(lengths) - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    arrays = lengths.astype("<i4"), offsets.astype("<i8"), np.arange(4, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with Path(f"{prefix}.bin").open("wb") as file:
        file.seek(offsets[-1])
        file.write(np.arange(1, 18, dtype="<u2").tobytes())
    return str(prefix)


def test_tokens_past_four_gibibytes_are_read(tmp_path):
    prefix = sparse_dataset(tmp_path / "huge")
    assert IndexedDataset(prefix).read(2).tolist() == list(range(1, 18))
    sizes = {"seq_length": 2**16, "global_batch_size": 2}
    rows, state = train(data_config(tmp_path, prefix, training=sizes), 1)
    assert np.shape(rows) == (2, 2**16)
    assert state["sources"][0]["cursor"] == 2


@pytest.mark.slow
def test_tokens_past_four_gibibytes_survive_a_merge(tmp_path):
    copy(tmp_path / "in", "b_u16")
    sparse_dataset(tmp_path / "in" / "a_huge")
    assert merge(tmp_path / "in", tmp_path / "out") == 0
    merged = IndexedDataset(tmp_path / "out")
    assert merged.read(2).tolist() == list(range(1, 18))
    assert merged.read(52).tolist() == IndexedDataset(B).read(49).tolist()


def test_a_failed_write_keeps_the_old_dataset(tmp_path):
    before = pair(write_documents(tmp_path / "data", [[[1, 2]]]))
    with (
        pytest.raises(Error, match="No space left"),
        write_dataset(tmp_path / "data", "<u2") as new,
    ):
        new.add(np.arange(3), np.array([3]), np.array([1]))
        raise OSError(28, "No space left on device")
    assert pair(tmp_path / "data") == before
    assert len(list(tmp_path.iterdir())) == 2


def test_two_runs_cannot_write_one_dataset(tmp_path):
    with write_dataset(tmp_path / "data", "<u2") as first:
        first.add(np.arange(3), np.array([3]), np.array([1]))
        with pytest.raises(DataError, match="another run is writing"):
            write_documents(tmp_path / "data", [[[7]]])
    assert IndexedDataset(tmp_path / "data").read(0).tolist() == [0, 1, 2]


@pytest.mark.parametrize("typed", [f"{A}.bin", f"{A}.idx", A.removesuffix("_u16")])
def test_a_near_miss_of_the_prefix_gets_the_right_one(typed):
    with pytest.raises(DataError, match=r"Did you mean the prefix .*a_u16\?"):
        IndexedDataset(typed)


def test_a_truncated_token_file_is_named(tmp_path):
    copy(tmp_path, "b_u16")
    (tmp_path / "b_u16.bin").write_bytes(pair(B)[0][:-2])
    with pytest.raises(DataError, match=r"describes 1,328 bytes, and .*b_u16.bin has 1,326"):
        IndexedDataset(tmp_path / "b_u16")


@settings(max_examples=400)
@given(
    edits=st.lists(st.tuples(st.integers(0, 110), st.binary(min_size=1, max_size=8)), max_size=3),
    length=st.none() | st.integers(0, 110),
)
def test_any_index_is_readable_or_refused(edits, length, tmp_path):
    (tmp_path / "data.bin").write_bytes(bytes(12))
    index = bytearray(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4))
    index += struct.pack("<3i3q4q", 2, 1, 3, 0, 4, 6, 0, 2, 2, 3)
    for at, replacement in edits:
        index[at : at + len(replacement)] = replacement
    (tmp_path / "data.idx").write_bytes(index[:length])
    try:
        dataset = IndexedDataset(tmp_path / "data")
    except DataError as error:
        assert str(tmp_path / "data") in str(error)
    else:
        assert [len(dataset.read(i)) for i in range(len(dataset.lengths))] == list(dataset.lengths)
        assert dataset.fingerprint
