"""What one document of a text is, standard input, and the notices on both."""

import io
import sys
import textwrap
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.data import text_formats
from megatron_lite.data.corpus import Corpus, texts_of
from megatron_lite.errors import UserError
from tests.data.files import COMPRESSORS, arrow_bytes, json_lines, write_files

PLAY = "\nAnna:\n  Who is there?\n\n \f\nBen:\nOnly I. \n"
DOCUMENTS = {
    "line": ["Anna:", "  Who is there?", " \f", "Ben:", "Only I. "],
    "paragraph": ["Anna:\n  Who is there?", "Ben:\nOnly I. "],
    "file": [PLAY],
}
ROWS = [{"text": "one\ntwo"}, {"text": "three"}]


def read(path, documents=None):
    """The texts, and what was said."""
    said = []
    corpus = Corpus([str(path)], (), documents, said.append)
    return [texts_of(record, corpus.keys)[0][0] for record in corpus.records()], "\n".join(said)


class Trickle(io.RawIOBase):
    """A pipe that gives one byte at a time."""

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:1])


@pytest.fixture
def pipe(monkeypatch):
    def pipe(content):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(Trickle(content))))
        return "-"

    return pipe


@pytest.mark.parametrize("documents", DOCUMENTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_has_the_same_documents_however_saved(documents, encoding, line_end, tmp_path, pipe):
    content = PLAY.replace("\n", line_end).encode(encoding)
    write_files(tmp_path, {"a.txt": content, "a.md.xz": COMPRESSORS[".xz"](content)})
    for path in (tmp_path / "a.txt", tmp_path / "a.md.xz", pipe(content)):
        assert read(path, documents) == (DOCUMENTS[documents], "")


LINES = st.lists(st.text("ab \t{\u00e9", min_size=1).filter(str.strip), min_size=1, max_size=3)


@settings(max_examples=40)
@given(st.lists(LINES.map("\n".join), min_size=1, max_size=4), st.sampled_from(["\n\n", "\n \n\n"]))
def test_paragraphs_come_back_as_they_were_joined(tmp_path, paragraphs, gap):
    (path := tmp_path / "a.txt").write_bytes(gap.join(paragraphs).encode())
    assert read(path, "paragraph")[0] == paragraphs
    assert read(path, "file")[0] == [gap.join(paragraphs)]


@pytest.mark.parametrize("documents", ["paragraph", "file"])
def test_a_bad_line_and_a_long_document_are_named(documents, tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes(b"one\n\ntwo\ncaf\xe9\n")
    with pytest.raises(UserError, match=r"a\.txt:4: character 4 is not valid UTF-8"):
        read(path, documents)
    monkeypatch.setattr(text_formats, "MAX_RECORD_CHARACTERS", 10)
    path.write_text("short\n" * 3)
    with pytest.raises(UserError, match=r"a\.txt:1: .* longer than 10 .* --text-documents"):
        read(path, documents)


@pytest.mark.parametrize(
    ("text", "is_prose"),
    [
        (PLAY * 3, True),
        (textwrap.fill("It rained, and then the sun came out over the hills. " * 40, 60), True),
        ("A whole sentence.\nAnd another one.\n" * 50, False),
        ("A paragraph on one line.\n\n" * 50, False),
        ("apple\npear\n" * 50, False),
        ("1 2 3\n4 5\n\n" * 50, False),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_prose_draws_one_notice_unless_lines_were_asked_for(text, is_prose, tmp_path):
    write_files(tmp_path, {"a.txt": text, "b.txt": text})
    texts, said = read(tmp_path / "*.txt")
    assert said.count("looks like prose") == is_prose
    assert read(tmp_path / "*.txt", "line") == (texts, "")


def test_text_under_another_name_needs_the_flag_and_json_ignores_it_aloud(tmp_path):
    write_files(tmp_path, {"a.md": "# A\nb\n", "b.jsonl": json_lines(ROWS), "README.md": "# No"})
    with pytest.raises(UserError, match=r"a\.md:1: .* give --text-documents"):
        read(tmp_path / "a.md")
    texts, said = read(tmp_path, "file")
    assert texts == ["# A\nb\n", "one\ntwo", "three"]
    assert f"--text-documents has no effect on {tmp_path}/b.jsonl" in said


@pytest.mark.parametrize(
    "content",
    [
        json_lines(ROWS),
        b'\r\n[\n {"text": "one\\ntwo"}, {"text": "three"}]',
        json_lines(ROWS).decode().encode("utf-16"),
        *(compress(json_lines(ROWS)) for compress in COMPRESSORS.values()),
        b'id;Text\r\n1;"one\ntwo"\r\n2;three',
        arrow_bytes(ROWS),
        arrow_bytes(ROWS, pyarrow.ipc.new_file),
    ],
    ids=lambda content: repr(content[:4]),
)
def test_the_format_of_standard_input_is_recognised(content, pipe):
    assert read(pipe(content)) == (["one\ntwo", "three"], "")


def test_standard_input_as_text_and_its_mistakes(pipe):
    texts, said = read(pipe(b"[Enter Anna]\nWho?\n"))
    assert (texts, "is not JSON" in said) == (["[Enter Anna]", "Who?"], True)
    with pytest.raises(UserError, match="<stdin>:2: not valid JSON"):
        read(pipe(b'{"text": "a"}\n{"text'))
    with pytest.raises(UserError, match="<stdin>:2: this line looks like JSON"):
        read(pipe(b"// exported today\n" + json_lines(ROWS)))
    with pytest.raises(UserError, match="standard input twice"):
        Corpus(["-", "-"], (), None, print)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_an_empty_shard_is_named(name, tmp_path):
    write_files(tmp_path, {"b.jsonl": json_lines(ROWS)})
    (tmp_path / name).touch()
    texts, said = read(tmp_path)
    assert texts == [row["text"] for row in ROWS]
    assert f"WARNING: --input {Path(tmp_path, name)} holds no documents" in said


def test_a_file_that_two_paths_reach_draws_a_warning(tmp_path):
    write_files(tmp_path, {"a.jsonl": json_lines(ROWS), "b.jsonl": json_lines(ROWS)})
    said = []
    corpus = Corpus([str(tmp_path), str(tmp_path / "b.jsonl")], (), None, said.append)
    assert len(list(corpus.records())) == 3 * len(ROWS)
    assert f"WARNING: --input reads {tmp_path / 'b.jsonl'} more than once" in said
