"""JSON decodes to the declared types, or gives an error that names the file and the field."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest

from megatron_lite.errors import CheckpointError
from megatron_lite.formats.checked_json import decode_value, read_bytes


@dataclass(frozen=True)
class Example:
    count: int
    shape: tuple[int, ...] = ()
    rate: float | None = None
    kind: Literal["a", "b"] = "a"


def test_absent_fields_take_defaults_and_unknown_ones_are_ignored():
    value = {"count": 1, "shape": [2, 3], "from_a_newer_version": 0}
    assert decode_value(Example, value, Path("x.json")) == Example(1, (2, 3))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({}, "count is missing"),
        ({"count": True}, "count: expected int, found True"),
        ({"count": 1, "shape": [2, "3"]}, "shape: expected int, found '3'"),
        ({"count": 1, "rate": "fast"}, "rate: expected a number"),
        ({"count": 1, "kind": "c"}, "kind: expected one of"),
        ([], "expected dict, found list"),
    ],
)
def test_a_wrong_value_is_named(value, message):
    with pytest.raises(CheckpointError, match=f"x.json: {message}"):
        decode_value(Example, value, Path("x.json"))


def test_a_file_past_the_limit_is_refused(tmp_path):
    (path := tmp_path / "x.json").write_bytes(b"1234")
    assert read_bytes(path, limit=4) == b"1234"
    with pytest.raises(CheckpointError, match="larger than the limit of 3 bytes"):
        read_bytes(path, limit=3)
