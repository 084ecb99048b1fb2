"""`megatron-lite preprocess`: Megatron's bytes, for any worker count, or nothing at all."""

import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite import cli
from megatron_lite.data import preprocess as preprocessing
from megatron_lite.data.indexed import IndexedDataset
from tests.support import GOLDEN, ROOT, golden, words

NULL = "--tokenizer-type NullTokenizer --vocab-size 1000 --workers 1"
TOOL = [sys.executable, ROOT / "tools" / "preprocess_data.py"]


def preprocess(folder, source, *flags):
    return cli.main(
        words("preprocess --input", source, "--output-prefix", folder / "out", NULL, *flags)
    )


def documents(prefix):
    dataset = IndexedDataset(prefix)
    spans = map(range, dataset.documents[:-1], dataset.documents[1:])
    return [[dataset.read(i).tolist() for i in span] for span in spans]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def assert_golden(prefix):
    for suffix in (".bin", ".idx"):
        expected = GOLDEN / (golden("preprocess")["expected"] + suffix)
        assert Path(f"{prefix}_text_document{suffix}").read_bytes() == expected.read_bytes()


def test_the_tool_writes_megatrons_bytes_without_torch(tmp_path):
    case = golden("preprocess")
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    flags = ["--input", GOLDEN / case["input"], "--output-prefix", tmp_path / "out", *case["flags"]]
    output = subprocess.check_output(
        [*TOOL, *flags], env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert b"wrote 12 documents (1 empty) and 150 tokens" in output
    assert_golden(tmp_path / "out")


def test_the_output_is_the_same_for_several_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocessing, "TASK_RECORDS", 1)
    assert preprocess(tmp_path, GOLDEN / "data" / "corpus.jsonl", "--append-eod --workers 3") == 0
    assert_golden(tmp_path / "out")


def test_each_key_gets_a_dataset_and_empty_text_gets_no_eod(tmp_path):
    rows = [{"a": "", "b": ["1", "", "2 3", ""]}, {"A": "4", "b": []}]
    assert (
        preprocess(tmp_path, write_lines(tmp_path / "in", rows), "--json-keys a b --append-eod")
        == 0
    )
    assert documents(tmp_path / "out_a_document") == [[], [[4, 999]]]
    assert documents(tmp_path / "out_b_document") == [[[1], [2, 3, 999]], []]


@pytest.mark.parametrize(
    ("flags", "order"),
    [("--partitions 2", [0, 2, 4, 1, 3]), ("--partitions 2 --keep-sequential-samples", range(5))],
)
def test_partitions_order_the_documents_of_several_files_as_in_megatron(flags, order, tmp_path):
    (tmp_path / "in1.txt").write_text("0\n1\n\n2\n")
    (tmp_path / "in2.jsonl.gz").write_bytes(gzip.compress(b'{"text": "3"}\n{"text": "4"}'))
    assert preprocess(tmp_path, tmp_path / "in*", flags) == 0
    assert documents(tmp_path / "out_text_document") == [[[number]] for number in order]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "1', "in:3: not valid JSON"),
        (b'{"body": "1"}', "in:3: the record has no 'text', only ['body']"),
        (b'{"text": null}', "in:3: 'text' must be a string or a list of strings"),
        (b'{"text": "7 1000"}', "in:3: id 1000 is outside --vocab-size 1000"),
        (b'{"text": ""}', "--input has no text under 'text'"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(line, message, tmp_path, capsys):
    (tmp_path / "in").write_bytes(b'{"text": ""}\n\n' + line)
    assert preprocess(tmp_path, tmp_path / "in") == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_tokenizer_flags_that_are_missing_or_unused_are_named(tmp_path, capsys):
    source = write_lines(tmp_path / "in.jsonl", [{"text": "1 2"}])
    assert preprocess(tmp_path, source, "--tokenizer-type GPT2BPETokenizer") == 2
    assert "required: --vocab-file and --merge-file" in capsys.readouterr().err
    assert preprocess(tmp_path, source, "--merge-file merges.txt") == 0
    assert "NullTokenizer does not read --merge-file" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--split-sentences", "--keep-newlines", "--lang=english"])
def test_sentence_splitting_is_refused_by_name(flag, tmp_path, capsys):
    assert preprocess(tmp_path, GOLDEN / "data" / "corpus.jsonl", flag) == 2
    assert f"{flag.partition('=')[0]} is not supported" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_dataset_and_no_worker(number, tmp_path):
    flags = words("--input /dev/stdin --log-interval 1 --output-prefix", tmp_path / "out", NULL)
    with subprocess.Popen([*TOOL, *flags], stdin=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdin.write(b'{"text": "1 2 3"}\n' * 20_000)
        run.stdin.flush()
        assert run.stderr.readline().startswith(b"processed")
        run.send_signal(number)
        _, errors = run.communicate(timeout=60)  # ends only when the workers have closed it too
    assert run.returncode != 0
    assert b"Traceback" not in errors
    left = [path.name for path in tmp_path.iterdir()]
    assert all(name.endswith(".partial") and number == signal.SIGKILL for name in left)
    assert preprocess(tmp_path, GOLDEN / "data" / "corpus.jsonl", "--append-eod") == 0
    assert_golden(tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 3


def test_a_recursive_pattern_reads_every_level_and_says_how_many_files(tmp_path, capsys):
    for number, folder in enumerate(("deep", "deep/x", "deep/x/y")):
        (tmp_path / folder).mkdir()
        write_lines(tmp_path / folder / "a.jsonl", [{"text": str(number)}])
    assert preprocess(tmp_path, tmp_path / "deep/**/*.jsonl") == 0
    assert "read 3 files" in capsys.readouterr().out
    assert documents(tmp_path / "out_text_document") == [[[0]], [[1]], [[2]]]


def test_only_the_named_columns_of_parquet_are_read(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    junk = pyarrow.array([b"\xff"]).view(pyarrow.string())
    parquet.write_table(pyarrow.table({"Text": ["1 2"], "junk": junk}), tmp_path / "a.parquet")
    assert preprocess(tmp_path, tmp_path / "a.parquet") == 0
    assert documents(tmp_path / "out_text_document") == [[[1, 2]]]


def test_endless_empty_documents_are_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(preprocessing, "MAX_EMPTY_DOCUMENTS", 1000)
    content = gzip.compress(b'{"text": "1"}\n') + gzip.compress(b'{"text": ""}\n' * 10**5) * 10**4
    (tmp_path / "a.gz").write_bytes(content)
    assert preprocess(tmp_path, tmp_path / "a.gz") == 2
    assert "2,047 empty documents" in capsys.readouterr().err
