import csv
import gzip
import json
import os

import pytest

from megatron_lite.data.readers import read_records
from megatron_lite.data.sft.dataset import load_sft_dataset
from megatron_lite.data.sft.rows import read_conversation
from megatron_lite.errors import DataError
from tests.data.sft.chats import (
    CHATML,
    TOOLS_TEMPLATE,
    assistant,
    conversations,
    encoder_for,
    user,
    write_rows,
)


@pytest.fixture
def load(tokenizer, tmp_path):
    def load(path, template=CHATML, workers=None, cache="cache", **settings):
        encoder = encoder_for(tokenizer, template, **settings)
        return load_sft_dataset(str(path), encoder, "tiny", str(tmp_path / cache), workers)

    return load


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [user("?"), assistant(None, tool_calls=[call])]}


def test_every_kind_of_file_gives_the_same_tokens(load, tmp_path):
    rows = [*conversations(3), calling(city="Oslo"), calling(days=2)]
    plain = write_rows(tmp_path / "a.jsonl", rows)
    (tmp_path / "b.json").write_text(json.dumps(rows, indent=1))
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    windows = b"\xef\xbb\xbf" + plain.read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "d.jsonl").write_bytes(windows)
    with (tmp_path / "e.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], *([json.dumps(r["messages"])] for r in rows)])
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "f.parquet")

    first, *others = (load(p, TOOLS_TEMPLATE.read_text()) for p in sorted(tmp_path.glob("?.*")))
    assert (len(first), len(others)) == (5, 5)
    for other in others:
        assert other.tokens.tobytes() == first.tokens.tobytes(), other.path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("line_end", "pack"), [("\n", bytes), ("\r\n\r\n", gzip.compress)])
def test_a_file_keeps_the_digest_that_checkpoints_hold(load, tmp_path, encoding, line_end, pack):
    rows = ['{"prompt": "naïve", "completion": "yes"}', '{"prompt": "cat", "completion": "no"}']
    (path := tmp_path / "a.jsonl").write_bytes(pack(line_end.join(rows).encode(encoding)))
    assert load(path).digest == "6f3824e67d9f44a08e3b9ca451fee810"


def test_a_bad_row_is_named_or_else_counted(load, tmp_path):
    good = json.dumps(conversations(1)[0])
    path = tmp_path / "chats.jsonl"
    path.write_text(f'{good}\n\n{{"messages": [\n{{"title": "x"}}\n{good}\n')
    with pytest.raises(DataError, match=r"chats.jsonl:3: not valid JSON.*--skip-bad-rows"):
        load(path)

    file = load(path, skip_bad_rows=True)
    assert (len(file), file.row_counts.rows, file.row_counts.bad) == (2, 4, 2)
    assert f"2 bad rows skipped, the first being {path}:3" in file.row_counts.describe(9)
    with pytest.raises(DataError):  # the cache of the lenient run does not hide it
        load(path)


def test_the_cache_is_reused_until_the_file_or_a_setting_changes(load, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "cat", "completion": "yes"}])
    before, status = load(path), path.stat()
    load(path)
    assert len(list(tmp_path.glob("cache/sft-*"))) == 1
    assert load(path, train_on="all").row_counts.targets > before.row_counts.targets

    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        write_rows(path, [{"prompt": "cat", "completion": "dog"}])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(path).tokens.tolist() != before.tokens.tolist()
    assert load(path).digest != before.digest


def test_a_share_goes_by_place_in_the_file_whichever_rows_are_dropped(load, tmp_path):
    rows = conversations(20)
    rows[0] = rows[18] = {"messages": [user("unanswered")]}
    file = load(write_rows(tmp_path / "a.jsonl", rows))
    assert file.slice_fraction(0, 0.9).index["row"].tolist() == [*range(1, 18)]
    assert file.slice_fraction(0.9, 1).index["row"].tolist() == [19]


@pytest.mark.slow
def test_workers_write_what_one_process_does(load, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", conversations(1200))
    alone, together = load(path), load(path, workers=2, cache="other")
    assert together.tokens.tobytes() == alone.tokens.tobytes()
    assert together.index.tobytes() == alone.index.tobytes()
    assert (together.row_counts, together.digest) == (alone.row_counts, alone.digest)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("sft_messages.jsonl", 600),
        ("sft_messages_tools.jsonl", 56),
        ("sft_sharegpt.json", 65),
        ("sft_alpaca.json", 155),
        ("sft_prompt_completion.jsonl", 800),
    ],
)
def test_real_files_train_on_their_replies(load, tokenizer, reference_dir, name, rows):
    path = reference_dir / "data" / name
    file = load(path, TOOLS_TEMPLATE.read_text(), limit=2**16)
    assert (len(file), file.row_counts.cut, file.row_counts.partly_rendered) == (rows, 0, 0)
    for number, record in enumerate(read_records(path)):
        expected = ""
        for message in read_conversation(record.parse()).messages:
            if message["role"] == "assistant":
                calls = [call["function"] for call in message.get("tool_calls", [])]
                calls = [
                    f"<tool_call>{json.dumps(c, ensure_ascii=False)}</tool_call>" for c in calls
                ]
                expected += message["content"] + "\n".join(calls) + "<|im_end|>"
        labels = file[number].labels
        assert tokenizer.decode(labels[labels >= 0].tolist()) == expected
