"""Converts TRL, ShareGPT and Anthropic-style preference rows to a pair of conversations."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_lite.data.sft import rows
from megatron_lite.data.sft.fields import BadRow, Fields, preview, unwrap_json
from megatron_lite.data.sft.rows import Conversation, Turn, TurnReader, holds_messages, text_message

REJECTED_KEYS = ("rejected", "rejected_response", "response_rejected")
_BODY_KEYS = (*rows.CONTENT_KEYS, *rows.CALL_KEYS)
_EMPTY: tuple[object, ...] = (None, "", [])
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant): ?")


@dataclass(frozen=True)
class TextPair:
    """Two continuations, which go through no template."""

    prompt: str | None  # None: it is the tokens that both start with
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Pair:
    # In a conversation, only the turns after the prompt have a weight.
    sides: tuple[Conversation, Conversation] | TextPair
    unread: Mapping[str, int]
    converted: bool

    @property
    def is_equal(self) -> bool:
        if isinstance(self.sides, TextPair):
            return self.sides.chosen == self.sides.rejected
        return self.sides[0].messages == self.sides[1].messages


def read_pair(row: Mapping[str, Any], is_rendered: re.Pattern[str]) -> Pair:
    """Recognise a row's format, and convert it. Raises only `BadRow`.

    A prompt that is a string is a user's message, unless `is_rendered` finds something in it.
    """
    reader = _PairReader()
    with reader.fields(row, "row") as fields:
        sides = reader.sides(fields, is_rendered)
    return Pair(sides, reader.unread, reader.converted)


def is_read(key: str) -> bool:
    return rows.is_read(key) or key.strip().lower() in REJECTED_KEYS


class _PairReader(TurnReader):
    def sides(
        self, fields: Fields, is_rendered: re.Pattern[str]
    ) -> tuple[Conversation, Conversation] | TextPair:
        chosen, rejected = _take_replies(fields)
        keys = [
            key
            for key in (*rows.MESSAGES_KEYS, *rows.PROMPT_KEYS)
            if fields.peek(key) not in _EMPTY
        ]
        key = keys[0] if keys else None
        prompt = _decoded(fields.peek(key)) if key else None
        if isinstance(chosen, str) and isinstance(rejected, str) and key not in rows.MESSAGES_KEYS:
            if key is None:
                return TextPair(None, chosen, rejected)
            if isinstance(prompt, str) and is_rendered.search(prompt):
                return TextPair(fields.take(key), chosen, rejected)

        sides = [self._side(chosen, "chosen"), self._side(rejected, "rejected")]
        if all(side[0][0]["role"] != "assistant" for side in sides):  # each has its own prompt
            context = self._context_before(fields, key, sides)
            context, sides = _split_common_start([context + side for side in sides])
        elif any(side[0][0]["role"] != "assistant" for side in sides):
            raise BadRow(
                'one of "chosen" and "rejected" starts with a prompt, and the other with a reply; '
                "give the prompt in both or in neither"
            )
        elif key is None:
            raise BadRow('the replies have no "prompt"; add it, or start both with its messages')
        else:
            context = self._context(fields, key)
            # Some files end the conversation with one of the replies, as SFT reads it.
            if repeated := next((side for side in sides if context[-len(side) :] == side), None):
                del context[-len(repeated) :]
            if not context:
                raise BadRow(f'"{key}" has no messages before the reply')
            if isinstance(prompt, _Transcript):  # the space after "Assistant:" is not the reply's
                sides = [_without_first_space(side) for side in sides]

        context[:0] = self.system_turn(fields, context[0][0])
        tools, has_weight = rows.read_tools(fields), not rows.take_zero_weight(fields)
        first, second = (
            Conversation(
                [message for message, _ in context + side],
                [False] * len(context) + [weighted and has_weight for _, weighted in side],
                tools,
            )
            for side in sides
        )
        return first, second

    def _side(self, value: Any, key: str) -> list[Turn]:
        if isinstance(value, _Transcript):
            return value.turns
        if holds_messages(value):
            return list(self._messages(value, key))
        if isinstance(value, list) and len(value) > 1 and all(isinstance(v, str) for v in value):
            raise BadRow(f'"{key}" is a list of {len(value)} answers; give each pair its own row')
        return [(text_message("assistant", self.text(value, f'"{key}"')), True)]

    def _context(self, fields: Fields, key: str) -> list[Turn]:
        turns = list(self._history(fields.take("history") or []))
        value = _decoded(fields.take(key))
        if isinstance(value, _Transcript):
            return turns + value.without_open_turn()
        if key in rows.MESSAGES_KEYS or holds_messages(value):
            return turns + list(self._messages(value, key))
        return [*turns, (text_message("user", self._question(fields, key, "output", value)), True)]

    def _context_before(
        self, fields: Fields, key: str | None, sides: list[list[Turn]]
    ) -> list[Turn]:
        """The row's prompt, unless the two conversations repeat it, as UltraFeedback's do."""
        contents = {message["content"].strip() for message, _ in sides[0]}
        for other in fields.among(rows.PROMPT_KEYS):
            if isinstance(text := fields.peek(other), str) and text.strip() in contents:
                fields.take(other)
        if key is None or key not in fields or isinstance(_decoded(fields.peek(key)), str):
            return []  # a string that they do not repeat is listed as not read
        context = self._context(fields, key)
        return [] if context == sides[0][: len(context)] else context


@dataclass(frozen=True)
class _Transcript:
    """Anthropic's format: each turn starts with a blank line and `Human:` or `Assistant:`."""

    turns: list[Turn]

    def without_open_turn(self) -> list[Turn]:
        """A prompt ends with an `Assistant:` that the reply completes."""
        last = self.turns[-1][0]
        is_open = last["role"] == "assistant" and not last["content"].strip()
        return self.turns[:-1] if is_open else self.turns


def _take_replies(fields: Fields) -> tuple[Any, Any]:
    given = sorted(fields.unread())
    chosen, rejected = fields.take(*rows.CHOSEN_KEYS), fields.take(*REJECTED_KEYS)
    if chosen is None and rejected not in _EMPTY:  # ms-swift's rows: it is the last message
        chats = (_decoded(fields.peek(key)) for key in fields.among(rows.MESSAGES_KEYS))
        chosen = next((chat[-1:] for chat in chats if holds_messages(chat)), None)
    if chosen is None or rejected is None or [] in (chosen, rejected) or chosen == rejected == "":
        raise BadRow(
            f'expected the keys "chosen" and "rejected", but the row has values only for '
            f"{preview(given)}; to learn from single replies, use `megatron-lite sft`"
        )
    for key, value in (("chosen", chosen), ("rejected", rejected)):
        if isinstance(value, bool):
            raise BadRow(f'"{key}" must hold the reply itself, not {preview(value)}')
    return _decoded(chosen), _decoded(rejected)


def _decoded(value: Any) -> Any:
    """Messages as a list, also from a CSV cell or a single object; a transcript; or the value."""
    if isinstance(value, str):
        before, *parts = _SPEAKER.split(value)
        if not before and parts[:1] == ["Human"] and "Assistant" in parts[::2]:
            roles = ({"Human": "user", "Assistant": "assistant"}[name] for name in parts[::2])
            messages = map(text_message, roles, parts[1::2])
            return _Transcript([(message, True) for message in messages])
    parsed = value
    if isinstance(value, str) and value.lstrip(' \t\r\n"').startswith(("[", "{")):
        with suppress(BadRow):
            parsed = unwrap_json(value, "")
    parsed = [parsed] if isinstance(parsed, Mapping) else parsed
    if not holds_messages(parsed):
        return value
    # A reply may itself be JSON, such as {"from": "Paris"}. A message has content or calls too.
    keys = {str(key).lower() for each in parsed if isinstance(each, Mapping) for key in each}
    return value if isinstance(value, str) and keys.isdisjoint(_BODY_KEYS) else parsed


def _split_common_start(sides: list[list[Turn]]) -> tuple[list[Turn], list[list[Turn]]]:
    """The prompt, and what follows it on each side. Equal sides keep their last turn."""
    same = 0
    while same < min(map(len, sides)) - 1 and sides[0][same][0] == sides[1][same][0]:
        same += 1
    if any(side[same][0]["role"] != "assistant" for side in sides) or not same:
        raise BadRow(
            f'message {same + 1} of "chosen" and of "rejected" must be the same, or else both be '
            "the assistant's: a pair is two replies to one prompt"
        )
    return sides[0][:same], [side[same:] for side in sides]


def _without_first_space(side: list[Turn]) -> list[Turn]:
    (message, weighted), *rest = side
    return [(message | {"content": message["content"].removeprefix(" ")}, weighted), *rest]
