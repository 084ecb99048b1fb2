"""Converts OpenAI, ShareGPT, Alpaca and prompt-completion rows to OpenAI's messages and tools."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from megatron_lite.data.sft.fields import (
    MEDIA_KEYS,
    WEIGHT_KEYS,
    BadRow,
    Fields,
    ValueReader,
    as_boolean,
    as_list,
    is_text_part,
    preview,
    unwrap_json,
)

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None  # the definitions of the functions that the model may call
Turn = tuple[Message, bool]  # a message, and whether its weight is 1

_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT turns whose text is the call, as JSON
_ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}

MESSAGES_KEYS = ("messages", "conversations", "conversation")
# A row is read in the first of these formats whose keys it fills.
MAIN_FORMATS: tuple[tuple[str, ...], ...] = (
    *((key,) for key in MESSAGES_KEYS),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "input")
REPLY_KEYS = ("output", "completion", "response", "solution", "answer")
_OTHER_FORMATS = tuple(product(PROMPT_KEYS, REPLY_KEYS))
_CHAT_KEYS = {key for keys in MAIN_FORMATS + _OTHER_FORMATS for key in keys}

_SYSTEM_KEYS = ("system", "system_prompt", "system_message")
_LABEL_KEYS = ("label", "kto_tag")
CHOSEN_KEYS = ("chosen", "chosen_response", "response_chosen")
CONTENT_KEYS = ("content", "value", "text")
CALL_KEYS = ("tool_calls", "function_call")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ROW_KEYS = frozenset(
    {*_CHAT_KEYS, *_SYSTEM_KEYS, *_LABEL_KEYS, *CHOSEN_KEYS, *WEIGHT_KEYS, *MEDIA_KEYS}
    | {"context", "history", "tools", "functions", "text"}
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # `content` is always text, and a call's `arguments` an object
    weighted: list[bool]  # for each message; False keeps it out of the loss
    tools: Tools = None
    is_plain_text: bool = False  # a `text` row: its one message goes through no template
    unread: Mapping[str, int] = field(default_factory=dict, compare=False)  # by `unread_key`
    converted: bool = field(default=False, compare=False)  # see `ValueReader`

    def reasoning(self, turn: int) -> list[str]:
        """A message's reasoning texts: from its reasoning keys, or before a `</think>`."""
        message = self.messages[turn]
        inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
        texts = [inline, *(message.get(key, "") for key in REASONING_KEYS)]
        return [text.strip() for text in texts if text.strip()]


def read_conversation(row: Mapping[str, Any]) -> Conversation:
    """Recognise a row's format by its keys, and convert it. Raises only `BadRow`."""
    reader = TurnReader()
    with reader.fields(row, "row") as fields:
        row_format = _choose_format(fields)
        is_plain_text = row_format == ("text",)
        turns = list(reader.turns(fields, row_format))
        _refuse_unread_choice(fields, turns)
        if not row_format:
            raise BadRow(
                'expected the keys "messages", "conversations", "instruction" and "output", '
                f'"prompt" and "completion", or "text" alone, but the row has '
                f"values only for {preview(sorted(fields.unread()))}"
            )
        if not turns:
            raise BadRow("the conversation has no messages")
        tools = None
        if not is_plain_text:
            _refuse_bad_label(fields)
            turns[:0] = reader.system_turn(fields, turns[0][0])
            tools = read_tools(fields)
        silent = take_zero_weight(fields)
    messages = [message for message, _ in turns]
    weighted = [weighted and not silent for _, weighted in turns]
    return Conversation(messages, weighted, tools, is_plain_text, reader.unread, reader.converted)


def take_zero_weight(fields: Fields) -> bool:
    """Of a whole row, only "do not train" is clear. Any other value is listed as not read."""
    flags = fields.among(WEIGHT_KEYS)
    silent = [key for key in flags if as_boolean(fields.peek(key)) == (not WEIGHT_KEYS[key])]
    fields.take(*silent)
    return bool(silent)


def is_read(key: str) -> bool:
    """Whether the value of a row's key is ever looked at, so that a table can skip the others."""
    return key.strip().lower() in _ROW_KEYS


def text_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def tool_calls(message: Message) -> list[dict[str, Any]]:
    return list(message.get("tool_calls", ()))


def _choose_format(fields: Fields) -> tuple[str, ...]:
    # In a CSV file that mixes formats, the columns of the other formats are empty strings.
    def filled(keys: tuple[str, ...]) -> list[bool]:
        return [fields.peek(key) not in (None, "") for key in keys]

    def rank(keys: tuple[str, ...]) -> tuple[bool, bool, bool]:
        return filled(keys)[0], keys in MAIN_FORMATS, all(filled(keys))

    given = set(fields.among(_CHAT_KEYS))
    present = filter(given.issuperset, MAIN_FORMATS + _OTHER_FORMATS)
    if started := [keys for keys in present if any(filled(keys))]:
        return max(started, key=rank)
    # Beside half of a chat, "text" is more likely its prompt than a document to learn.
    return ("text",) if "text" in fields and not any(filled(tuple(_CHAT_KEYS))) else ()


class TurnReader(ValueReader):
    """Reads the messages of one row."""

    def turns(self, fields: Fields, row_format: tuple[str, ...]) -> Iterator[Turn]:
        match row_format:
            case ("text",):
                yield text_message("user", self.text(fields.take("text"), '"text"')), True
            case (key,):
                yield from self._messages(fields.take(key), key)
            case (prompt, reply):
                yield from self._history(fields.take("history") or [])
                yield from self._exchange(fields, prompt, reply)

    def system_turn(self, fields: Fields, first: Message) -> Iterator[Turn]:
        """The row's system prompt. If the messages have another, it is left unread."""
        if first["role"] == "system":
            fields.take(*(key for key in _SYSTEM_KEYS if fields.peek(key) == first["content"]))
        elif system := self.text(fields.take(*_SYSTEM_KEYS) or "", '"system"'):
            yield text_message("system", system), True

    def _history(self, value: Any) -> Iterator[Turn]:
        if holds_messages(history := as_list(value, '"history"')):
            yield from self._messages(history, "history")
            return
        for pair in history:
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise BadRow(f'"history" must hold [question, answer] pairs, not {preview(pair)}')
            yield text_message("user", self.text(pair[0], '"history"')), True
            yield text_message("assistant", self._reply(pair[1], '"history"')), True

    def _exchange(self, fields: Fields, prompt_key: str, reply_key: str) -> Iterator[Turn]:
        prompt, reply = fields.take(prompt_key), fields.take(reply_key)
        # CSV holds message lists as JSON; both cells must be, or neither counts.
        with suppress(BadRow):
            lists = [unwrap_json(value, "") for value in (prompt, reply)]
            if prompt_key != "instruction" and all(map(holds_messages, lists)):
                prompt, reply = lists
        if holds_messages(prompt):
            for message, weighted in self._messages(prompt, prompt_key):
                yield message, weighted and message["role"] != "assistant"
        else:
            yield text_message("user", self._question(fields, prompt_key, reply_key, prompt)), True
        if holds_messages(reply):
            yield from self._messages(reply, reply_key)
        else:
            yield text_message("assistant", self._reply(reply, f'"{reply_key}"')), True

    def _question(self, fields: Fields, prompt_key: str, reply_key: str, prompt: Any) -> str:
        """The prompt, and the text that goes with it, joined by blank lines."""
        parts = [self.text(prompt, f'"{prompt_key}"')]
        keys = ["input", "context"]
        if (prompt_key, reply_key) not in MAIN_FORMATS:
            keys += PROMPT_KEYS
        elif prompt_key == "instruction":
            parts.append(self.text(_or_empty(fields.take("input", "context")), '"input"'))
        for key in keys:
            # A prompt is often made from the other columns, which must not be said twice.
            value = fields.peek(key)
            if isinstance(value, str | int | float) and not isinstance(value, bool):  # noqa: SIM102
                if not any(str(value).strip() in part for part in parts):
                    parts.append(self.text(fields.take(key), f'"{key}"'))
        return "\n\n".join(filter(str.strip, parts)) if parts[1:] else parts[0]

    def _reply(self, value: Any, what: str) -> str:
        if isinstance(value, list) and len(value) > 1 and all(isinstance(v, str) for v in value):
            raise BadRow(
                f"{what} is a list of {len(value)} answers, as in preference data, which "
                "fine-tuning cannot learn from; keep the best one, or give each a row of its own"
            )
        return self.text(value, what)

    def _messages(self, value: Any, key: str) -> Iterator[Turn]:
        for number, raw in enumerate(as_list(value, f'"{key}"'), 1):
            try:
                with self.fields(raw, "message") as fields:
                    message = self._message(fields)
                    weighted = _read_weight(fields, message["role"])
            except BadRow as problem:
                raise BadRow(f"message {number}: {problem}") from None
            yield message, weighted

    def _message(self, fields: Fields) -> Message:
        speaker = fields.take("role", "from")
        spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
        if spelling not in _ROLES:
            raise BadRow(f"the role is {preview(speaker)}; use system, user, assistant or tool")
        role, content = _ROLES[spelling], fields.take(*CONTENT_KEYS)
        calls = fields.take(*CALL_KEYS) or []
        if spelling in _CALL_ROLES and not calls:
            content, calls = None, content
        calls = unwrap_json(calls, "the tool call")
        calls = [calls] if isinstance(calls, Mapping) else as_list(calls, '"tool_calls"')
        if calls and role != "assistant":
            raise BadRow(f"only the assistant can call tools, but the role is {preview(speaker)}")
        if content is None and not calls:
            raise BadRow('it has no "content"')
        if role == "tool" and isinstance(content, Mapping | list) and not _holds_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        read, copied = self.text, ["name", "tool_call_id"]
        if role == "assistant":
            _refuse_bad_label(fields)
            read, copied = self._reply, [*copied, *REASONING_KEYS]
        message = text_message(role, read(_or_empty(content), '"content"'))
        message |= {key: self.text(fields.take(key), f'"{key}"') for key in copied if key in fields}
        if calls:
            message["tool_calls"] = [self._tool_call(call) for call in calls]
        return message

    def _tool_call(self, raw: Any) -> dict[str, Any]:
        with self.fields(raw, "tool call") as fields:
            fields.take("type")
            call_id, nested = fields.take("id"), fields.take("function")
            if nested:
                with self.fields(nested, "tool call") as inner:
                    function = _read_function(inner, raw)
            else:
                function = _read_function(fields, raw)
        call = {"type": "function", "function": function}
        return call if call_id is None else {"id": self.text(call_id, '"id"'), **call}


def _read_function(fields: Fields, call: Any) -> dict[str, Any]:
    name = fields.take("name")
    if not isinstance(name, str) or not name:
        raise BadRow(f'a tool call needs a function\'s "name", but it is {preview(call)}')
    what = f"the arguments of {preview(name)}"
    arguments = fields.take("arguments") or fields.take("parameters") or fields.take("args") or {}
    if not isinstance(arguments := unwrap_json(arguments, what), Mapping):
        raise BadRow(f"{what} must be a JSON object, not {preview(arguments)}")
    return {"name": name, "arguments": dict(arguments)}


def _read_weight(fields: Fields, role: str) -> bool:
    """False if any of a message's flags keeps it out of the loss."""
    weighted = True
    for key in fields.among(WEIGHT_KEYS):
        value, trains = fields.peek(key), WEIGHT_KEYS[key]
        if value == "":
            continue
        if (flag := as_boolean(value)) is None:
            raise BadRow(f'"{key}" must be 0 or 1, or false or true, not {preview(value)}')
        weighted &= flag == trains
        # Only --train-on makes a target of another role, so a flag that asks for it is not read.
        if flag != trains or role == "assistant" or key == "weight":
            fields.take(key)
    return weighted


def _refuse_bad_label(fields: Fields) -> None:
    """KTO's files label each reply as good or bad."""
    for key in fields.among(_LABEL_KEYS):
        if (good := as_boolean(fields.peek(key))) is False:
            raise BadRow(
                f'"{key}" is {preview(fields.peek(key))}, which marks a bad reply in preference '
                "data, and fine-tuning would teach it; keep only the rows with good replies, or "
                "remove the key if it means something else"
            )
        if good:
            fields.take(key)


def _refuse_unread_choice(fields: Fields, turns: list[Turn]) -> None:
    """DPO's files hold a better and a worse reply. Some also end their messages with the better."""
    last = turns[-1][0] if turns else None
    for key in fields.among(CHOSEN_KEYS):
        chosen = fields.peek(key)
        if chosen == "" or as_boolean(chosen):
            continue
        with suppress(BadRow):
            chosen = as_list(chosen, "")
        chosen = chosen[-1] if isinstance(chosen, list) and chosen else chosen
        text = Fields(chosen).take("content", "value") if isinstance(chosen, Mapping) else chosen
        if not (last and last["role"] == "assistant" and last["content"] == text):
            raise BadRow(
                f'"{key}" marks preference data, which `megatron-lite dpo` (finetune_dpo.py) '
                'learns from; for SFT on the chosen reply, make it the last of "messages" or the '
                f'"completion", and remove "{key}"'
            )


def read_tools(fields: Fields) -> Tools:
    tools = []
    for tool in as_list(fields.take("tools", "functions") or [], '"tools"'):
        tool = unwrap_json(tool, "a tool")
        if not isinstance(tool, Mapping):
            raise BadRow(f"a tool must be an object, not {preview(tool)}")
        tools.append(dict(tool) if "function" in tool else {"type": "function", "function": tool})
    return tools or None


def holds_messages(value: Any) -> bool:
    objects = [m for m in value if isinstance(m, Mapping)] if isinstance(value, list) else []
    return any("role" in message or "from" in message for message in objects)


def _holds_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_text_part, value))


def _or_empty(value: Any) -> Any:
    return "" if value is None else value
