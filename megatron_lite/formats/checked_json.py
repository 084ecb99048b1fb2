"""Decodes JSON from a checkpoint or model folder into dataclasses, checking every type."""

import json
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from megatron_lite.errors import CheckpointError
from megatron_lite.formats.storage import read_stored

T = TypeVar("T")
_Decoder = Callable[[Any], Any]

MAX_JSON_BYTES = 2**30


def read_bytes(path: Path, limit: int = MAX_JSON_BYTES) -> bytes:
    def read() -> bytes:
        if path.stat().st_size > limit:
            raise CheckpointError(f"{path} is larger than the limit of {limit} bytes")
        return path.read_bytes()

    return read_stored(read, path)


def decode_json(kind: type[T], text: bytes, path: Path) -> T:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    return decode_value(kind, value, path)


def decode_value(kind: type[T], value: Any, path: Path) -> T:
    """Convert parsed JSON to `kind`. Missing fields take defaults, so old files stay readable."""
    try:
        decoded: T = _decoder(kind)(value)  # type: ignore[arg-type]
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from error
    return decoded


@cache
def _decoder(kind: Any) -> _Decoder:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if is_dataclass(kind):
        return _dataclass_decoder(kind)
    if origin in (Union, UnionType):  # always `X | None`
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is Literal:
        return lambda value: _require(value in arguments, value, f"one of {arguments}")
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda value: {key: item(each) for key, each in _of_type(dict, value).items()}
    if origin is tuple and arguments[-1] is ...:
        item = _decoder(arguments[0])
        return lambda value: tuple(map(item, _of_type(list, value)))
    if kind is float:
        return lambda value: _require(type(value) in (int, float), value, "a number")
    return lambda value: _of_type(kind, value)


def _dataclass_decoder(kind: Any) -> _Decoder:
    decoders = {name: _decoder(hint) for name, hint in get_type_hints(kind).items()}
    required = {f.name for f in fields(kind) if f.default is f.default_factory is MISSING}

    def decode_fields(value: Any) -> Any:
        if missing := required - _of_type(dict, value).keys():
            raise ValueError(f"{min(missing)} is missing")
        values = {}
        for name in (name for name in decoders if name in value):
            try:
                values[name] = decoders[name](value[name])
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
        return kind(**values)

    return decode_fields


def _of_type(kind: type, value: Any) -> Any:
    return _require(type(value) is kind, value, kind.__name__)


def _require(condition: bool, value: Any, expected: str) -> Any:
    if not condition:
        found = type(value).__name__ if isinstance(value, list | dict) else repr(value)[:40]
        raise ValueError(f"expected {expected}, found {found}")
    return value
