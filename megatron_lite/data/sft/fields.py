"""Reads the values of a row's JSON objects, and keeps count of the keys that were not read."""

import json
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from megatron_lite.arguments.parser import shorten
from megatron_lite.data.records import parse_json

MEDIA_KEYS = frozenset(
    medium + suffix
    for medium in ("image", "img", "video", "audio")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
)
# Other trainers' names for OpenAI's `weight`, and the value of each that means "train on this".
WEIGHT_KEYS = {
    **dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight"), True),
    **dict.fromkeys(("loss_scale", "train", "training", "trainable"), True),
    "masked": False,
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_TEXT_PART_KEYS = ("text", "value", "content")


class BadRow(Exception):
    """A row cannot be used. The caller adds the file and line to the message."""


class Fields:
    """An object's values by lower-case key. Taking one removes it, so what is left was not read."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self._values: dict[str, tuple[str, Any]] = {}
        self._shadowed: list[tuple[str, Any]] = []  # by a key that differs only in case
        for key, value in raw.items():
            if not is_missing(value):
                if (name := key.strip().lower()) in self._values:
                    self._shadowed.append(self._values[name])
                self._values[name] = key, value

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def among(self, keys: Container[str]) -> list[str]:
        """Those of `keys` that have a value which has not been taken."""
        return [key for key in self._values if key in keys]

    def peek(self, key: str) -> Any:
        return self._values[key][1] if key in self._values else None

    def take(self, *keys: str) -> Any:
        """Remove and return the value of the first of `keys` that is not empty, or else None."""
        present = [key for key in keys if key in self._values]
        if len(present) > 1:
            present.sort(key=lambda key: self.peek(key) in ("", []))
        return self._values.pop(present[0])[1] if present else None

    def unread(self) -> list[str]:
        """The keys that are left, as they were written. An empty CSV cell is no value."""
        return [key for key, value in (*self._values.values(), *self._shadowed) if value != ""]


class ValueReader:
    """Reads one row's values, and notes what it leaves out or converts."""

    def __init__(self) -> None:
        self.unread: Counter[str] = Counter()  # by `unread_key`
        self.converted = False  # a fraction or a list of strings was turned into text

    @contextmanager
    def fields(self, raw: Any, kind: str) -> Iterator[Fields]:
        """Open a row, a message or the like. The keys that the block leaves are counted."""
        if not isinstance(raw, Mapping):
            raise BadRow(f"a {kind} must be an object, not {preview(raw)}")
        fields = Fields(raw)
        for key in fields.among(MEDIA_KEYS):
            if fields.take(key) not in (None, False, "", "[]", [], {}):
                raise BadRow(
                    f'"{key}" holds media, which a text model cannot read; remove the key if the '
                    "text makes sense without it"
                )
        yield fields
        for key in fields.unread():
            self.unread[unread_key(kind, key)] += 1

    def text(self, value: Any, what: str) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, int | float) and not (isinstance(value, bool) or is_missing(value)):
            self.converted |= isinstance(value, float)  # 1.50 loses its zero
            return str(value)  # such as the answer 42 in a numeric column
        if isinstance(value, list) and all(isinstance(p, str) or is_text_part(p) for p in value):
            self.converted |= sum(isinstance(part, str) for part in value) > 1
            return "".join(part if isinstance(part, str) else self._part(part) for part in value)
        raise BadRow(f"{what} must be text or a list of text parts, not {preview(value)}")

    def _part(self, part: Mapping[str, Any]) -> str:
        with self.fields(part, "text part") as fields:
            fields.take("type")
            for key in fields.among(WEIGHT_KEYS):
                if as_boolean(fields.peek(key)) == (not WEIGHT_KEYS[key]):
                    raise BadRow(
                        f'"{key}" keeps a part of a message out of the loss, which only a whole '
                        'message can be; give the message "weight": 0, or remove the key'
                    )
            return self.text(fields.take(*_TEXT_PART_KEYS), "a text part")


def unread_key(kind: str, key: str) -> str:
    """How start-up lists a key. The braces stand for the count."""
    return f"{shorten(json.dumps(key, ensure_ascii=not key.isprintable()))} in {{}} {kind}s"


def is_missing(value: Any) -> bool:
    """Null, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping) or part.get("type", "text") not in _TEXT_PART_TYPES:
        return False
    keys = _TEXT_PART_KEYS if "type" in part else ("text",)
    return any(isinstance(part.get(key), str) for key in keys)


def as_boolean(value: Any) -> bool | None:
    """True and false in the spellings of JSON, CSV and pandas. Any other value gives None."""
    if isinstance(value, str):
        value = value.strip().lower()
        with suppress(ValueError):  # a spreadsheet may write 0 as 0.00E+00
            value = float(value)
    if not isinstance(value, str | int | float):
        return None
    return True if value in ("true", 1) else False if value in ("false", 0) else None


def as_list(value: Any, what: str) -> list[Any]:
    value = unwrap_json(value, what)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} must be a list, not {preview(value)}")
    return list(value)


def unwrap_json(value: Any, what: str) -> Any:
    """Decode JSON in a string, repeatedly: CSV cells, tools and arguments may be encoded twice."""
    while isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise BadRow(f"{what}, {preview(value)}: {str(error).removesuffix('.')}") from None
    return value


def preview(value: Any) -> str:
    return shorten("missing" if is_missing(value) else repr(value))
