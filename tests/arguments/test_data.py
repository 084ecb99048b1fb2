"""Blends, splits and named sets."""

import pytest

from megatron_lite.config import (
    Blend,
    SftConfig,
)
from tests.arguments.support import (
    SFT,
    SHAPE,
    TOKENIZER,
    parsed,
    refusal,
)

NO_DATA = f"{SHAPE} {TOKENIZER} --lr 1e-3 --train-iters 10"


def test_the_default_split_is_announced():
    invocation = parsed(NO_DATA, "--data-path 0.25 a 3 b")
    assert invocation.config.data.data_path == Blend(("a", "b"), (0.25, 3))
    assert invocation.config.data.split == (969, 30, 1)
    assert invocation.notes == ("no --split was given; using 969,30,1",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_blends_from_files(tmp_path, encoding):
    whole, per_split = tmp_path / "blend.txt", tmp_path / "blend.json"
    whole.write_bytes("0.25 é\r\n\r\n3 b \r\n".encode(encoding))
    per_split.write_bytes('{"train": [0.25, "é", "3", "b"], "valid": "v w"}'.encode(encoding))
    expected = Blend(("é", "b"), (0.25, 3))

    assert parsed(NO_DATA, "--data-args-path", whole).config.data.data_path == expected
    data = parsed(NO_DATA, "--per-split-data-args-path", per_split).config.data
    assert data.train_data_path == expected
    assert (data.valid_data_path, data.test_data_path) == (Blend(("v", "w")), None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"train": "a",\n oops}', "blend.json:2: this is not valid JSON"),
        ('{"train": "a", "validation": "b"}', 'the keys "train", "valid" and "test"'),
        ('{"train": [["a"]]}', "a flat list"),
        pytest.param("[" * 100_000, "must be a JSON object", id="deep"),
    ],
)
def test_a_bad_blend_file_is_named(tmp_path, text, expected):
    (tmp_path / "blend.json").write_text(text)
    assert expected in refusal(NO_DATA, "--per-split-data-args-path", tmp_path / "blend.json")


def test_named_sets(tmp_path, monkeypatch):
    def sets(flags):
        return parsed(
            SFT, f"--valid-data-path {flags}", recipe=SftConfig
        ).config.data.valid_data_path

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en.jsonl").touch()
    assert sets("a=x.jsonl b=y=z.jsonl") == Blend(("x.jsonl", "y=z.jsonl"), names=("a", "b"))
    assert sets("lang=en.jsonl d/k=v.jsonl") == Blend(("lang=en.jsonl", "d/k=v.jsonl"))
