"""Both of Arrow's formats give their rows, whole or not at all."""

import json

import pyarrow
import pytest

from megatron_lite.data.arrow import UNREAD
from megatron_lite.data.readers import read_records
from megatron_lite.errors import DataError
from tests.data.files import COMPRESSORS, arrow_bytes

ROWS = [{"text": f"row\n{n}", "turns": [{"a": n}, {"b": "x"}]} for n in range(5)]
WRITERS = [pyarrow.ipc.new_stream, pyarrow.ipc.new_file]


def read(path, content, **options):
    path.write_bytes(content)
    return [record.parse() for record in read_records(path, **options)]


@pytest.mark.parametrize("writer", WRITERS)
def test_rows_are_read_under_any_name_and_compression(writer, tmp_path):
    content = arrow_bytes(ROWS, writer)
    assert read(tmp_path / "a", content) == ROWS
    assert read(tmp_path / "a.arrow.zst", COMPRESSORS[".zst"](content)) == ROWS
    first, *_ = read(tmp_path / "a", content, is_read="text".__eq__)
    assert first == {"text": "row\n0", "turns": UNREAD}


def test_joined_streams_and_large_batches_are_read_whole(tmp_path):
    rows = [{"n": n} for n in range(600)]
    assert read(tmp_path / "a.arrow", arrow_bytes(rows, batch_rows=600) * 2) == rows * 2


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_is_cut_anywhere_is_refused(writer, tmp_path):
    content = arrow_bytes(ROWS, writer)
    for size in range(0, len(content), 8):  # batches end at multiples of 8
        with pytest.raises(DataError, match=r"a\.arrow:\d: .*cut short or damaged"):
            read(tmp_path / "a.arrow", content[:size])


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_a_changed_byte_gives_rows_or_a_named_error(writer, tmp_path):
    content = arrow_bytes(ROWS, writer)
    for at in range(len(content)):
        try:
            rows = read(tmp_path / "a.arrow", content[:at] + b"\x7f" + content[at + 1 :])
        except DataError as error:
            assert "a.arrow" in str(error)
        else:
            assert all(isinstance(row, dict) for row in rows)


def test_values_of_the_json_type_are_parsed(tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "calls": [1]}]
    values = pyarrow.array(map(json.dumps, turns), pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 2], values)})
    assert read(tmp_path / "a.arrow", arrow_bytes(table)) == [{"messages": turns}]
