"""The documents of `--input`, which preprocessing and tokenizer training read alike."""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from megatron_lite.data.compression import format_suffix
from megatron_lite.data.readers import JSON_SUFFIXES, STDIN, read_records
from megatron_lite.data.records import Record
from megatron_lite.data.shards import DATA_SUFFIXES, find_shards
from megatron_lite.data.text_formats import TextDocuments
from megatron_lite.errors import ConfigError, DataError

_MARKUP_SUFFIXES = (".md", ".markdown", ".rst")  # a folder's are read under --text-documents
_JSON_LINE = re.compile(r'\s*(\[?\s*\{\s*"|"\w+": )')
_PROSE_LINES, _PROSE_CHARACTERS = 300, 1000  # how many lines are looked at, and how much of each


class Corpus:
    """The files behind `--input`. `say` gets notices on what is left out or may be misread."""

    def __init__(
        self,
        inputs: Sequence[str],
        keys: Sequence[str],
        text_documents: TextDocuments | None,
        say: Callable[[str], None],
    ) -> None:
        self.keys = list(dict.fromkeys(keys or ["text"]))
        self.files: list[str] = []
        self._text_documents, self._say = text_documents, say
        self._said: set[str] = set()
        if inputs.count(STDIN) > 1:
            raise ConfigError("--input names standard input twice, but it can be read only once.")
        if STDIN in inputs and (sys.stdin is None or sys.stdin.isatty()):
            raise ConfigError("--input - reads standard input; pipe the text in, or name a file.")
        suffixes = DATA_SUFFIXES + (_MARKUP_SUFFIXES if text_documents else ())
        for path in inputs:
            if path == STDIN:
                self.files.append(path)
                continue
            shards = find_shards("--input", path, suffixes)
            self.files += shards.files
            for note in shards.notes:
                say(note)
        counts = Counter(map(os.path.realpath, self.files))
        if again := [file for file in self.files if counts[os.path.realpath(file)] > 1]:
            others = len(set(map(os.path.realpath, again))) - 1
            more = f" and {others:,} more" if others else ""
            say(f"WARNING: --input reads {again[0]}{more} more than once")

    @property
    def pipes(self) -> list[str]:
        """The inputs that can be read only once."""
        return [file for file in self.files if file == STDIN or not Path(file).is_file()]

    @property
    def size(self) -> int | None:
        """The bytes of all files, for a progress bar. None if one is a pipe."""
        return None if self.pipes else sum(Path(file).stat().st_size for file in self.files)

    def records(self, on_read: Callable[[int], object] = int) -> Iterator[Record]:
        for file in self.files:
            records = read_records(file, on_read, self._is_read, self._text_documents)
            if (first := next(records, None)) is None:
                self._say_once(file, f"WARNING: --input {file} holds no documents")
                continue
            self._check_format(file, first)
            records = itertools.chain([first], records)
            by_default = first.is_text and self._text_documents is None
            yield from self._checked_lines(file, records) if by_default else records

    def _is_read(self, column: str) -> bool:
        return column.lower() in map(str.lower, self.keys)

    def _check_format(self, file: str, first: Record) -> None:
        is_not_json = isinstance(first.content, str) and not first.content.startswith("{")
        if is_not_json and file != STDIN and format_suffix(file) not in JSON_SUFFIXES:
            raise DataError(
                f"{first.where}: a record must be a JSON object, but this one starts "
                f"{str(first.content)[:20]!r}. If the file is plain text, give --text-documents "
                "line, paragraph or file."
            )
        if self._text_documents and not first.is_text:
            self._say_once(
                "not text",
                f"NOTICE: --text-documents has no effect on {first.path}, which is not plain text",
            )
        if file == STDIN and first.is_text and not self._text_documents:
            self._say("<stdin> is not JSON or CSV, so each of its lines is read as a document")

    def _checked_lines(self, file: str, lines: Iterator[Record]) -> Iterator[Record]:
        """Pass on a text's lines, and look at the first for signs that they are no documents."""
        start = []
        for record in itertools.islice(lines, _PROSE_LINES):
            start.append((record.line, record.parse()["text"][:_PROSE_CHARACTERS]))
            if file == STDIN and _JSON_LINE.match(start[-1][1]):
                raise DataError(
                    f"{record.where}: this line looks like JSON, but the first one is not. Remove "
                    "what precedes the JSON, or give --text-documents line for plain text."
                )
            yield record
        if looks_like_prose(start):
            self._say_once(
                "prose",
                f"NOTICE: {record.path} looks like prose, but each of its lines becomes a "
                "document, and the line breaks are lost. To keep them, give --text-documents "
                "paragraph or file; --text-documents line silences this",
            )
        yield from lines

    def _say_once(self, topic: str, notice: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(notice)


def looks_like_prose(lines: Sequence[tuple[int, str]]) -> bool:
    """Whether numbered lines form paragraphs between blank lines, or break inside sentences."""
    text = "\n".join(line for _, line in lines)
    if not re.search(r"[^\W\d]{2}", text):  # token ids, perhaps
        return False
    pairs = list(itertools.pairwise(lines))
    adjacent = [(line, below) for (at, line), (next_at, below) in pairs if next_at == at + 1]
    gaps = len(pairs) - len(adjacent)
    if gaps and 5 * len(adjacent) >= gaps and 50 * gaps >= len(adjacent):
        return True
    broken = sum(
        bool(re.search(r"[\w,;]\s*$", a)) and b.lstrip()[:1].islower() for a, b in adjacent
    )
    has_sentences = 10 * len(re.findall(r"[.!?]\s+[A-Z]", text)) >= len(lines)
    return has_sentences and 3 * broken > len(lines)


def texts_of(record: Record, keys: Sequence[str]) -> list[list[str]]:
    """For each key, the record's text as a list of sequences. Keys match in any case."""
    fields, row = record.parse(), []
    for key in keys:
        name = key if key in fields else {n.lower(): n for n in fields}.get(key.lower())
        if name is None:
            raise DataError(
                f"{record.where}: the record has no {key!r}, only {str(list(fields))[:200]}; "
                "name the field that holds the text with --json-keys."
            )
        texts = fields[name] if isinstance(fields[name], list) else [fields[name]]
        if not all(isinstance(text, str) for text in texts):
            raise DataError(
                f"{record.where}: {key!r} must be a string or a list of strings, and is "
                f"{str(fields[name])[:60]}."
            )
        row.append(texts)
    return row
