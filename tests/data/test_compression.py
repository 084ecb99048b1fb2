"""A compressed file gives all of its rows, or an error that names it."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data import readers
from megatron_lite.data.readers import read_records
from megatron_lite.errors import DataError
from tests.data.files import COMPRESSORS, json_lines, zstd

ROWS = [{"text": f"row {n} \u00e9"} for n in range(6)]
LINES = json_lines(ROWS)
DAMAGED = r"a\.jsonl\.\w+:\d+: the file is cut short or damaged.*download it again"


def read(path, content):
    path.write_bytes(content)
    return [record.parse() for record in read_records(path)]


@pytest.mark.parametrize("suffix", COMPRESSORS)
@settings(max_examples=15)
@given(cuts=st.lists(st.integers(0, len(LINES)), max_size=4).map(sorted))
def test_streams_may_begin_anywhere_in_the_text(suffix, cuts, tmp_path):
    parts = map(slice, [0, *cuts], [*cuts, None])
    content = b"".join(COMPRESSORS[suffix](LINES[part]) for part in parts)
    assert read(tmp_path / "any name", content) == ROWS


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_the_suffix_before_the_compression_gives_the_format(suffix, tmp_path):
    content = COMPRESSORS[suffix]("text\r\none\r\n".encode("utf-16"))
    assert read(tmp_path / f"a.CSV{suffix.upper()}", content) == [{"text": "one"}]
    assert read(tmp_path / f"a.txt{suffix}", content) == [{"text": "text"}, {"text": "one"}]
    assert read(tmp_path / f"unpacked.jsonl{suffix}", LINES) == ROWS


@pytest.mark.parametrize("suffix", [".zst", ".xz", ".bz2"])
def test_a_file_that_is_cut_inside_any_stream_is_refused(suffix, tmp_path):
    stream = COMPRESSORS[suffix](LINES)
    for size in set(range(2 * len(stream))) - {len(stream)}:
        with pytest.raises(DataError, match=DAMAGED):
            read(tmp_path / f"a.jsonl{suffix}", (stream * 2)[:size])


@pytest.mark.parametrize("suffix", [".zst", ".xz", ".bz2"])
def test_no_changed_byte_changes_or_loses_a_row(suffix, tmp_path):
    content = COMPRESSORS[suffix](LINES) * 2
    for at in range(len(content)):
        damaged = content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]
        try:
            assert read(tmp_path / f"a.jsonl{suffix}", damaged) == ROWS * 2
        except DataError as error:
            assert "cut short or damaged" in str(error)


@pytest.mark.parametrize(("content", "rows"), [(b"", []), (b"\n", []), (b'{"a": 1}', [{"a": 1}])])
def test_a_short_plain_file_is_read_under_the_name_of_a_gzipped_one(content, rows, tmp_path):
    assert read(tmp_path / "a.jsonl.gz", content) == rows


def test_what_parallel_and_long_range_compressors_write(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    long_window = compressor.compress(LINES) + compressor.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(long_window)
    assert read(tmp_path / "a.zst", (skippable + long_window) * 2) == ROWS * 2
    assert read(tmp_path / "a.xz", (COMPRESSORS[".xz"](LINES) + bytes(8)) * 2) == ROWS * 2


@pytest.mark.parametrize("suffix", [".zst", ".xz", ".bz2"])
def test_endless_blanks_are_refused_without_unpacking_them(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BLANK_BYTES", 100_000)
    with pytest.raises(DataError, match="blank lines"):
        read(tmp_path / f"a.jsonl{suffix}", COMPRESSORS[suffix](b" " * 2**20) * 10_000)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    for package in ("backports", "compression"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(DataError, match=r"a\.zst .* pip install backports\.zstd"):
        read(tmp_path / "a.zst", COMPRESSORS[".zst"](LINES))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar.gz", COMPRESSORS[".gz"](bytes(257) + b"ustar\x0000"), "is a tar archive"),
        ("a.gz.xz", COMPRESSORS[".xz"](COMPRESSORS[".gz"](LINES)), "is compressed twice"),
        ("a.zst", b"version https://git-lfs.example/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04", "is a zip archive"),
    ],
    ids=lambda value: repr(value[:10]),
)
def test_other_containers_are_named(name, content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(tmp_path / name, content)
