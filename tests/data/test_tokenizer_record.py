"""A dataset is trained on, and merged, only under the tokenizer that preprocessed it."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_lite import cli
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.indexed import IndexedDataset
from megatron_lite.data.tokenizers import load_tokenizer
from megatron_lite.errors import DataError
from tests.checkpoint.hf import digits
from tests.data.support import A, counting_dataset, data_config, workload_of
from tests.support import words

SIZE, EOD = 261, 2


def hugging_face(folder, **more):
    return TokenizerConfig("HuggingFaceTokenizer", tokenizer_model=str(folder), **more)


def null(size, eod):
    return TokenizerConfig("NullTokenizer", vocab_size=size, null_tokenizer_eod_id=eod)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two tokenizers that differ only in the pre-tokenizer, and a dataset of each."""
    folder = tmp_path_factory.mktemp("records")
    (folder / "text.txt").write_text("in 1212 and 12\n" * 20)
    for name in ("digits", "plain"):
        digits.write_tokenizer(folder / name, digits=name == "digits")
        flags = "--input", folder / "text.txt", "--output-prefix", folder / name, "--workers 1"
        assert cli.main(words("preprocess", *flags, "--tokenizer-model", folder / name)) == 0
    return folder


def copy(made, name, prefix):
    prefix.parent.mkdir(exist_ok=True)
    for suffix in (".bin", ".idx", ".fingerprint"):
        shutil.copyfile(made / f"{name}_text_document{suffix}", f"{prefix}{suffix}")
    return str(prefix)


def notes(prefix, tokenizer):
    config = data_config(Path(prefix).parent, prefix)
    return "\n".join(workload_of(replace(config, tokenizer=tokenizer)).notes)


def test_the_same_tokenizer_passes_from_anywhere_and_with_tokens_added(made, tmp_path):
    prefix = copy(made, "digits", tmp_path / "moved")
    load_tokenizer(hugging_face(made / "digits")).save_huggingface(tmp_path / "exported")
    grown = hugging_face(made / "digits", add_special_tokens=("<|new|>",))
    for tokenizer in (hugging_face(tmp_path / "exported"), grown, null(SIZE, EOD)):
        assert "WARNING" not in notes(prefix, tokenizer)


def test_another_tokenizer_is_refused(made, tmp_path):
    prefix = copy(made, "digits", tmp_path / "data")
    shutil.copytree(made / "digits", tmp_path / "renamed")
    path = tmp_path / "renamed" / "tokenizer.json"
    path.write_text(path.read_text().replace('"~"', '"tilde"'))
    for tokenizer, cause in (
        (hugging_face(made / "plain"), "pre-tokenizer"),
        (hugging_face(tmp_path / "renamed"), "another vocabulary"),
        (null(1000, EOD), "has 1000 tokens, not 261"),
        (null(SIZE, 7), "ends a document with id 7, not 2"),
    ):
        with pytest.raises(DataError, match=f"data was preprocessed with .*digits, .*{cause}"):
            notes(prefix, tokenizer)
    Path(f"{prefix}.fingerprint").unlink()
    notes(prefix, hugging_face(made / "plain"))


def test_a_record_beside_files_that_another_tool_rewrote_is_set_aside_with_a_warning(
    made, tmp_path
):
    prefix = copy(made, "digits", tmp_path / "data")
    for suffix in (".bin", ".idx"):
        shutil.copyfile(A + suffix, prefix + suffix)
    assert "data.fingerprint was written for other contents" in notes(prefix, null(1000, 999))
    counting_dataset(prefix, 0)
    assert not Path(f"{prefix}.fingerprint").exists()


@pytest.mark.parametrize("content", ["", "[]", '{"eod": 1}', "[" * 10_000])
def test_a_damaged_record_is_named(content, made, tmp_path):
    prefix = copy(made, "digits", tmp_path / "data")
    Path(f"{prefix}.fingerprint").write_text(content)
    with pytest.raises(DataError, match=r"data\.fingerprint.*delete it"):
        notes(prefix, null(SIZE, EOD))


def test_a_merge_keeps_the_record_and_refuses_two_tokenizers(made, tmp_path, capsys):
    command = words("merge --input", tmp_path / "in", "--output-prefix", tmp_path / "out")
    copy(made, "digits", tmp_path / "in" / "a")
    copy(made, "plain", tmp_path / "in" / "b")
    assert cli.main(command) == 2
    assert "in/b was preprocessed with" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    (tmp_path / "in" / "b.fingerprint").unlink()
    assert cli.main(command) == 0
    assert "in/b, have no .fingerprint file" in capsys.readouterr().out
    assert IndexedDataset(tmp_path / "out").tokenizer_record(pytest.fail).flags.endswith("digits")
