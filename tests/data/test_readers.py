"""Files as people save them give the same records, and a bad one is named by file and line."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data import readers, text_formats
from megatron_lite.data.arrow import UNREAD
from megatron_lite.data.readers import read_records
from megatron_lite.data.records import MAX_NESTING
from megatron_lite.errors import DataError

ROWS = [{"text": 'Zo\u00eb said,\n"yes"; \U0001f600\u2028', "id": "1"}, {"text": "]}", "id": "2"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, ["text", "id"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record.parse() for record in read_records(folder / name)]


FORMS = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.txt": LINES,
    "joined.jsonl": LINES.replace("\n", "\n\ufeff", 1),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "commas.csv": table(","),
    "excel.CSV": "sep=;\n" + table(";") + ";\n",
    "tabs.tsv": table("\t"),
}
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(name, tmp_path):
    for how, save in SAVED.items():
        assert read(tmp_path, name, save(FORMS[name])) == ROWS, how


def test_a_line_of_plain_text_is_a_record(tmp_path):
    content = gzip.compress(b"{one}\r\n\r\n  two \r\n")
    assert read(tmp_path, "a.txt.gz", content) == [{"text": "{one}"}, {"text": "  two "}]


def test_a_large_cell_is_read(tmp_path):
    assert read(tmp_path, "a.csv", "text\n" + "x" * 200_000) == [{"text": "x" * 200_000}]


def test_parquet_rows_borrow_no_keys_from_each_other(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    rows = [{"calls": [{"city": "Oslo"}]}, {"calls": [{"days": 2}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    assert read(tmp_path, "a.parquet", content) == rows
    with pytest.raises(DataError, match=r"a\.parquet:1: not valid Parquet"):
        read(tmp_path, "a.parquet", content[:-20])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "character 14 is not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'"text"', "must be a JSON object"),
        (b'{"a":' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested more than 100"),
        (b'{"a":' + b"[" * 100_000, "nested more than 100"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_line_is_named_and_the_next_is_still_read(line, cause, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b"{}\n\n" + line + b'\n{"b": 1}\n')
    _, bad, following = read_records(tmp_path / "a.jsonl")
    with pytest.raises(DataError, match=rf"a\.jsonl:3: .*{cause}"):
        bad.parse()
    assert following.parse() == {"b": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"a": 1},\n{"a":\n oops}]', "a.json:4: not valid JSON"),
        ("a.json", '[\n{"a": 1},\n', "a.json:3: .* ends before its array"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', "a.json:1: the file goes on after"),
        ("a.json", "[" * 100_000, "a.json:1: the record is nested"),
        ("a.csv", 'a,b\n"1\n",2\n3\n', "a.csv:4: the row has 1 cells"),
        ("a.csv", 'a,b\n1,"2\n', "a.csv:2: not valid CSV"),
        ("a.csv", "a,a\n1,2\n", "a.csv:1: .* names a column twice"),
        ("a.gz", gzip.compress(b"{}\n", mtime=0)[:-4], "a.gz:2: the file is cut short"),
        ("a.zst", b"\x28\xb5\x2f\xfd....", "a.zst:1: the file is cut short"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_file_is_named(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("layout", ['{{}}\n{{"a": "{}"}}', '[{{}},\n{{"a": "{}"}}]'])
def test_a_record_past_the_limit_is_refused(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_RECORD_CHARACTERS", 100)
    assert len(read(tmp_path, "a.json", layout.format("x" * 91))) == 2
    with pytest.raises(DataError, match=r"a\.json:2: the record is longer than 100 characters"):
        read(tmp_path, "a.json", layout.format("x" * 92))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=5,
)


@given(
    rows=st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4),
    chunk=st.integers(8, 40),
)
def test_an_array_is_streamed_wherever_its_chunks_end(rows, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(text_formats, "READ_SIZE", chunk)
    assert read(tmp_path, "a.json", json.dumps(rows, indent=1)) == rows


PIECES = [*(bytes([b]) for b in b'[]{}",:;\n\r\\ a1\0\xff'), b"\xff\xfe", b"\x1f\x8b", b'{"a":1}']


@settings(max_examples=500)
@given(
    name=st.sampled_from(["a.json", "a.csv", "a.txt"]),
    content=st.binary() | st.lists(st.sampled_from(PIECES)).map(b"".join),
)
def test_any_bytes_give_records_or_a_named_error(name, content, tmp_path):
    try:
        rows = read(tmp_path, name, content)
    except DataError as error:
        assert name in str(error)
    else:
        assert all(isinstance(row, dict) for row in rows)
        json.dumps(rows, ensure_ascii=False).encode()


def test_a_space_after_the_delimiter_is_text_unless_the_header_has_one_too(tmp_path):
    assert read(tmp_path, "a.csv", 'a, b\n1, "x, y"\n') == [{"a": "1", "b": "x, y"}]
    assert read(tmp_path, "b.csv", "a,b\n1, x\n") == [{"a": "1", "b": " x"}]


def test_parquet_columns_that_are_not_wanted_are_not_read_and_times_never_fail(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    times = pyarrow.array([1], pyarrow.timestamp("ns"))
    turns = pyarrow.array([[{"at": 1}]], pyarrow.list_(pyarrow.struct([("at", times.type)])))
    junk = pyarrow.array([b"\xff"]).view(pyarrow.string())
    columns = {"text": ["a"], "seen": times, "turns": turns, "junk": junk}
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")

    def row(*wanted):
        (record,) = read_records(path, is_read=wanted.__contains__)
        return record.parse()

    assert row() == dict.fromkeys(columns, UNREAD)
    assert row("text") == row() | {"text": "a"}
    (turn,) = row("text", "seen", "turns")["turns"]
    assert str(turn["at"]).endswith("00:00:00.000000001")


@pytest.mark.parametrize(
    ("name", "start", "blank"),
    [
        ("a.jsonl", "", "\n"),
        ("a.jsonl", "", " "),
        ("a.jsonl", '{"a": 1}\n', " \r\n"),
        ("a.json", '[{"a": 1}', ","),
        ("a.json", "[]", "\t"),
        ("a.csv", "a,b\n", ",\n"),
        ("a.txt", "a\n", "\r"),
        ("a.txt", "", "\f\n"),
        ("a.txt", "", "\xa0\n"),
        ("a.txt", "", " " * 10_000 + "\n"),
    ],
    ids=lambda value: repr(value[:10]),
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_gzip_of_endless_blanks_is_refused(name, start, blank, encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BLANK_LINES", 1000)
    monkeypatch.setattr(readers, "MAX_BLANK_BYTES", 100_000)
    blanks = gzip.compress((blank * (2**18 // len(blank))).encode(encoding))
    content = gzip.compress(start.encode(encoding)) + blanks * 4000
    with pytest.raises(DataError, match=rf"{name}\.gz:\d+: .* blank lines"):
        read(tmp_path, f"{name}.gz", content)


def test_blank_lines_between_records_never_add_up_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BLANK_LINES", 1000)
    assert len(read(tmp_path, "a.txt", "abc\n\n\n\n" * 20_000)) == 20_000
