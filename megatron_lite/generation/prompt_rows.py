"""The rows of a prompts file, before any tokenizer: text to continue, or messages to reply to."""

import os.path
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any, TypeVar

from megatron_lite.data.dpo.rows import REJECTED_KEYS, Pair, TextPair, read_pair
from megatron_lite.data.patterns import matching_files
from megatron_lite.data.readers import read_records
from megatron_lite.data.records import Record
from megatron_lite.data.sft.fields import BadRow, ValueReader, is_missing, preview
from megatron_lite.data.sft.rows import (
    CHOSEN_KEYS,
    MESSAGES_KEYS,
    REPLY_KEYS,
    Message,
    Tools,
    read_conversation,
)
from megatron_lite.data.sft.sandbox import RunawayTemplate
from megatron_lite.data.shards import find_shards
from megatron_lite.errors import DataError

T = TypeVar("T")
MAX_PROMPTS = 100_000  # in a file: every rank holds them all

_WORD = re.compile(r"\w+|\s\w*|.")  # with the space before it, as a token has
_QUESTION_KEYS = {"instruction", "question", "query", "problem"}


@dataclass(frozen=True)
class PromptRow:
    content: str | list[Message]
    unread: Mapping[str, int]
    tools: Tools = None
    is_rendered: bool = False  # its text may start with the BOS that the tokenizer adds


def prompt_rows(
    path: str, is_rendered: re.Pattern[str] | None, say: Callable[[str], None] = lambda note: None
) -> Iterator[tuple[str, PromptRow]]:
    """Each row with its file and line, from a text file or any format that fine-tuning reads.

    `is_rendered` matches a pair's prompt that takes no template. It is None if there is none.
    """
    shards, count = find_shards("the prompts file", path), 0
    for note in shards.notes:
        say(note)
    for count, record in enumerate(chain.from_iterable(map(read_records, shards.files)), 1):
        if count > MAX_PROMPTS:
            raise DataError(f"{record.where}: the file has over {MAX_PROMPTS:,} prompts; split it.")
        with naming_row(record.where):
            row = _read_row(_parse(record), is_rendered)
        yield record.where, row
    if not count:
        raise DataError(f"{path} has no prompts; write one on each line.")


def check_prompts_file(path: str) -> str:
    """For --dry-run, which loads no tokenizer. Returns a line that says what was checked."""
    is_here = os.path.exists(path)  # noqa: PTH110 (false also in a folder that cannot be entered)
    if not (is_here or matching_files("--eval-prompts", path)):
        return f"--eval-prompts {path} is not here, so it is not checked; a real run needs it"
    count = sum(1 for _ in prompt_rows(path, re.compile("(?!)")))
    return f"--eval-prompts {path}: {count:,} prompts; a real run also checks their lengths"


@contextmanager
def naming_row(where: str) -> Iterator[None]:
    try:
        yield
    except RunawayTemplate as error:
        raise RunawayTemplate(f"{where}: {error}") from None
    except BadRow as error:
        raise DataError(f"{where}: {error}.") from None


def _parse(record: Record) -> dict[str, Any]:
    if isinstance(record.content, str) and not record.content.startswith("{"):
        raise BadRow(
            f'a prompt must be a JSON object, such as {{"prompt": "..."}}, and this one is '
            f"{preview(record.content)}; for a prompt on each line, end the file's name in .txt"
        )
    return record.parse()


def _read_row(row: Mapping[str, Any], is_rendered: re.Pattern[str] | None) -> PromptRow:
    """A row of SFT or DPO goes through that recipe's reader, so its prompt is the trained one."""
    fields = {k.strip().lower(): v for k, v in row.items() if not is_missing(v) and v != ""}
    if any(fields.get(key) for key in REJECTED_KEYS):
        return _prompt_of_pair(read_pair(row, is_rendered or re.compile("")))
    if (whole := _as_conversation(fields, has_template=is_rendered is not None)) is not None:
        chat = read_conversation(whole)
        return PromptRow(_without_final_replies(chat.messages), chat.unread, chat.tools)
    reader = ValueReader()
    with reader.fields(row, "row") as given:
        if (text := given.take("prompt", "text")) is None:
            keys = sorted(given.unread())
            found = f"values only for {preview(keys)}" if keys else "no values"
            raise BadRow(
                'expected "prompt" or "text" to continue, or "messages" or "instruction" to reply '
                f"to, but the row has {found}"
            )
        text = reader.text(text, "the prompt")
    return PromptRow(text, reader.unread)


def _prompt_of_pair(pair: Pair) -> PromptRow:
    if isinstance(sides := pair.sides, TextPair):
        words = (_WORD.findall(text) for text in (sides.chosen, sides.rejected))
        text = sides.prompt or "".join(_common_start(*words))
        return PromptRow(text, pair.unread, is_rendered=True)
    shared = _common_start(sides[0].messages, sides[1].messages)
    return PromptRow(_without_final_replies(shared), pair.unread, sides[0].tools)


def _common_start(first: list[T], second: list[T]) -> list[T]:
    both = zip(first, second, strict=False)
    return [item for item, _ in takewhile(lambda items: items[0] == items[1], both)]


def _without_final_replies(conversation: list[Message]) -> list[Message]:
    messages = list(conversation)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise BadRow("the conversation has no message to reply to")
    return messages


def _as_conversation(row: Mapping[str, Any], has_template: bool) -> dict[str, Any] | None:
    """The row as SFT reads it, with a blank for a reply that it lacks. None if it is text."""
    fields = {key: value for key, value in row.items() if key not in CHOSEN_KEYS}
    if fields.keys() & MESSAGES_KEYS:
        return fields
    has_reply = bool(fields.keys() & REPLY_KEYS)
    if (prompt := fields.get("prompt")) is None:
        is_chat = bool(fields.keys() & _QUESTION_KEYS) or (has_reply and "input" in fields)
    else:
        is_turn = has_reply or len(fields) < len(row) or "system" in fields
        is_chat = isinstance(prompt, list) or (is_turn and has_template)
    if not is_chat:
        return None
    return fields if has_reply else fields | {"response": " "}
