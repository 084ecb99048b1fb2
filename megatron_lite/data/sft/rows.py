"""Converts OpenAI, ShareGPT, Alpaca and prompt-completion rows to OpenAI's messages and tools."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_lite.arguments.parser import shorten
from megatron_lite.data.records import parse_json

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None  # the definitions of the functions that the model may call
_Turn = tuple[Message, bool]  # a message, and whether its weight is 1

_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT turns whose text is the call, as JSON
_ROLE_SPELLINGS = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", *_CALL_ROLES),
    "tool": ("tool", "function", "observation", "function_response", "tool_response", "ipython"),
}
_ROLES = {spelling: role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings}
_ROW_FORMATS: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_COPIED_KEYS = ("name", "tool_call_id", *_REASONING_KEYS)


class BadRow(Exception):
    """A row cannot be used. The caller adds the file and line to the message."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # `content` is always text, and a call's `arguments` an object
    weighted: list[bool]  # for each message; False keeps it out of the loss
    tools: Tools = None

    def reasoning(self, turn: int) -> list[str]:
        """A message's reasoning texts: from its reasoning keys, or before a `</think>`."""
        message = self.messages[turn]
        inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
        texts = [inline, *(message.get(key, "") for key in _REASONING_KEYS)]
        return [text.strip() for text in texts if text.strip()]


def read_conversation(row: Mapping[str, Any]) -> Conversation:
    """Recognise a row's format by its keys, and convert it. Raises only `BadRow`."""
    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    turns = list(_read_turns(fields))
    if not turns:
        raise BadRow("the conversation has no messages")
    system = _as_text(fields.get("system", ""), '"system"')
    if system and turns[0][0]["role"] != "system":
        turns.insert(0, (text_message("system", system), True))
    messages, weighted = map(list, zip(*turns, strict=True))
    return Conversation(messages, weighted, _read_tools(fields))


def text_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _read_turns(fields: dict[str, Any]) -> Iterator[_Turn]:
    # In a CSV file that mixes formats, the columns of the other formats are empty strings.
    formats = [keys for keys in _ROW_FORMATS if fields.keys() >= set(keys)]
    filled = [keys for keys in formats if any(fields[key] != "" for key in keys)]
    match max(filled, key=lambda keys: all(fields[key] != "" for key in keys), default=None):
        case (key,):
            yield from _read_messages(fields[key], key)
        case ("instruction", reply):
            yield from _alpaca(fields, reply)
        case ("prompt", reply):
            yield from _prompt_and_completion(fields["prompt"], fields[reply])
        case None if not formats:
            raise BadRow(
                'expected the keys "messages", "conversations", "instruction" and "output", or '
                f'"prompt" and "completion", but the row has {_preview(sorted(fields))}'
            )


def _alpaca(fields: dict[str, Any], reply: str) -> Iterator[_Turn]:
    for pair in _as_list(fields.get("history") or [], '"history"'):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f'"history" must hold [question, answer] pairs, not {_preview(pair)}')
        yield text_message("user", _as_text(pair[0], '"history"')), True
        yield text_message("assistant", _as_text(pair[1], '"history"')), True
    instruction = _as_text(fields["instruction"], '"instruction"')
    context = _as_text(fields.get("input", fields.get("context", "")), '"input"')
    question = "\n\n".join(part for part in (instruction, context) if part.strip())
    yield text_message("user", question), True
    yield text_message("assistant", _as_text(fields[reply], f'"{reply}"')), True


def _prompt_and_completion(prompt: Any, completion: Any) -> Iterator[_Turn]:
    with suppress(BadRow):  # CSV holds message lists as JSON; both cells must be, or neither counts
        if all(map(_holds_messages, lists := [_unwrap_json(v, "") for v in (prompt, completion)])):
            prompt, completion = lists
    if _holds_messages(prompt):
        for message, weighted in _read_messages(prompt, "prompt"):
            yield message, weighted and message["role"] != "assistant"
    else:
        yield text_message("user", _as_text(prompt, '"prompt"')), True
    if _holds_messages(completion):
        yield from _read_messages(completion, "completion")
    else:
        yield text_message("assistant", _as_text(completion, '"completion"')), True


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, Mapping) and "role" in m for m in value)


def _read_messages(value: Any, key: str) -> Iterator[_Turn]:
    for number, raw in enumerate(_as_list(value, f'"{key}"'), 1):
        try:
            yield _read_message(raw)
        except BadRow as problem:
            raise BadRow(f"message {number}: {problem}") from None


def _read_message(raw: Any) -> _Turn:
    if not isinstance(raw, Mapping):
        raise BadRow(f"a message must be an object, not {_preview(raw)}")
    fields = {key.lower(): value for key, value in raw.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if spelling not in _ROLES:
        raise BadRow(f"the role is {_preview(speaker)}; use system, user, assistant or tool")
    role, content = _ROLES[spelling], fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if spelling in _CALL_ROLES and not calls:
        content, calls = None, content
    calls = _unwrap_json(calls, "the tool call")
    calls = [calls] if isinstance(calls, Mapping) else _as_list(calls, '"tool_calls"')
    if calls and role != "assistant":
        raise BadRow(f"only the assistant can call tools, but the role is {_preview(speaker)}")
    if content is None and not calls:
        raise BadRow('it has no "content"')
    if role == "tool" and isinstance(content, Mapping | list) and not _holds_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = text_message(role, "" if content is None else _as_text(content, '"content"'))
    message |= {key: _as_text(fields[key], f'"{key}"') for key in _COPIED_KEYS if key in fields}
    if calls:
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    weight = fields.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f'"weight" must be 0 or 1, not {_preview(weight)}')
    return message, bool(weight)


def _read_tool_call(raw: Any) -> dict[str, Any]:
    function = (raw.get("function") or raw) if isinstance(raw, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not name:
        raise BadRow(f'a tool call needs a function\'s "name", but it is {_preview(raw)}')
    what = f"the arguments of {_preview(name)}"
    arguments = _unwrap_json(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, Mapping):
        raise BadRow(f"{what} must be a JSON object, not {_preview(arguments)}")
    call = {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    return call if raw.get("id") is None else {"id": _as_text(raw["id"], '"id"'), **call}


def _read_tools(fields: dict[str, Any]) -> Tools:
    tools = []
    for tool in _as_list(fields.get("tools") or fields.get("functions") or [], '"tools"'):
        tool = _unwrap_json(tool, "a tool")
        if not isinstance(tool, Mapping):
            raise BadRow(f"a tool must be an object, not {_preview(tool)}")
        tools.append(dict(tool) if "function" in tool else {"type": "function", "function": tool})
    return tools or None


def _holds_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_text_part, value))


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)  # such as the answer 42 in a numeric column
    if isinstance(value, list) and all(isinstance(p, str) or _is_text_part(p) for p in value):
        return "".join(part if isinstance(part, str) else part["text"] for part in value)
    raise BadRow(f"{what} must be text or a list of text parts, not {_preview(value)}")


def _as_list(value: Any, what: str) -> list[Any]:
    value = _unwrap_json(value, what)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} must be a list, not {_preview(value)}")
    return list(value)


def _unwrap_json(value: Any, what: str) -> Any:
    """Decode JSON in a string, repeatedly: CSV cells, tools and arguments may be encoded twice."""
    while isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise BadRow(f"{what}, {_preview(value)}: {str(error).removesuffix('.')}") from None
    return value


def _preview(value: Any) -> str:
    return shorten("missing" if value is None else repr(value))
