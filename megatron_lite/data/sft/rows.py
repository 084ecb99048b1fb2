"""The shapes of row that users have, all turned into one: OpenAI's messages and tools."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megatron_lite.data.records import parse_json

Message = dict[str, Any]
Turn = tuple[Message, bool]  # and whether its weight is 1

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
    "tool_response": "tool",
    "ipython": "tool",
}
_SHAPES: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT turns whose text is the call, as JSON
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id", *_REASONING)


class BadRow(Exception):
    """What is wrong with a row. Whoever knows the file and line adds them."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # `content` is always text, and a call's `arguments` an object
    weighted: list[bool]  # False for a message that the row keeps out of the loss
    tools: list[dict[str, Any]] | None = None


def read_conversation(row: Mapping[str, Any]) -> Conversation:
    """Recognise the shape of a row by its keys. Raises `BadRow`, and nothing else."""
    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    turns = list(_turns(fields))
    if not turns:
        raise BadRow("the conversation has no messages")
    system = _text(fields.get("system", ""), '"system"')
    if system and turns[0][0]["role"] != "system":
        turns.insert(0, _said("system", system))
    return Conversation([turn for turn, _ in turns], [flag for _, flag in turns], _tools(fields))


def reasoning_of(message: Message) -> list[str]:
    """What a message holds as reasoning: under keys of its own, or before a `</think>`."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    texts = [inline, *(message.get(key, "") for key in _REASONING)]
    return [text.strip() for text in texts if text.strip()]


def _turns(fields: dict[str, Any]) -> Iterator[Turn]:
    # In a CSV file that mixes shapes, the columns of the other shapes are empty strings.
    shapes = [keys for keys in _SHAPES if fields.keys() >= set(keys)]
    filled = [keys for keys in shapes if any(fields[key] != "" for key in keys)]
    match max(filled, key=lambda keys: all(fields[key] != "" for key in keys), default=None):
        case (key,):
            yield from _messages(fields[key], key)
        case ("instruction", reply):
            yield from _alpaca(fields, reply)
        case ("prompt", reply):
            yield from _prompt_and_completion(fields["prompt"], fields[reply])
        case None if not shapes:
            raise BadRow(
                'expected the keys "messages", "conversations", "instruction" and "output", or '
                f'"prompt" and "completion", but the row has {_show(sorted(fields))}'
            )


def _alpaca(fields: dict[str, Any], reply: str) -> Iterator[Turn]:
    for pair in _list(fields.get("history") or [], '"history"'):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f'"history" must hold [question, answer] pairs, not {_show(pair)}')
        yield _said("user", _text(pair[0], '"history"'))
        yield _said("assistant", _text(pair[1], '"history"'))
    instruction = _text(fields["instruction"], '"instruction"')
    given = _text(fields.get("input", fields.get("context", "")), '"input"')
    yield _said("user", "\n\n".join(part for part in (instruction, given) if part.strip()))
    yield _said("assistant", _text(fields[reply], f'"{reply}"'))


def _prompt_and_completion(prompt: Any, completion: Any) -> Iterator[Turn]:
    with suppress(BadRow):  # in CSV, lists of messages are JSON; one such text alone is just text
        if all(map(_holds_messages, lists := [_decoded(v, "") for v in (prompt, completion)])):
            prompt, completion = lists
    if _holds_messages(prompt):
        for message, weighted in _messages(prompt, "prompt"):
            yield message, weighted and message["role"] != "assistant"
    else:
        yield _said("user", _text(prompt, '"prompt"'))
    if _holds_messages(completion):
        yield from _messages(completion, "completion")
    else:
        yield _said("assistant", _text(completion, '"completion"'))


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, Mapping) and "role" in m for m in value)


def _said(role: str, content: str) -> Turn:
    return {"role": role, "content": content}, True


def _messages(value: Any, key: str) -> Iterator[Turn]:
    for number, given in enumerate(_list(value, f'"{key}"'), 1):
        try:
            yield _message(given)
        except BadRow as problem:
            raise BadRow(f"message {number}: {problem}") from None


def _message(given: Any) -> Turn:
    if not isinstance(given, Mapping):
        raise BadRow(f"a message must be an object, not {_show(given)}")
    fields = {key.lower(): value for key, value in given.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if spelling not in _ROLES:
        raise BadRow(f"the role is {_show(speaker)}; use system, user, assistant or tool")
    role, content = _ROLES[spelling], fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call") or []
    if spelling in _CALL_ROLES and not calls:
        content, calls = None, content
    calls = _decoded(calls, "the tool call")
    calls = [calls] if isinstance(calls, Mapping) else _list(calls, '"tool_calls"')
    if calls and role != "assistant":
        raise BadRow(f"only the assistant can call tools, but the role is {_show(speaker)}")
    if content is None and not calls:
        raise BadRow('it has no "content"')
    if role == "tool" and isinstance(content, Mapping | list) and not _holds_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message, _ = _said(role, "" if content is None else _text(content, '"content"'))
    message |= {key: _text(fields[key], f'"{key}"') for key in _PASSED_ON if key in fields}
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    weight = fields.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f'"weight" must be 0 or 1, not {_show(weight)}')
    return message, bool(weight)


def _call(given: Any) -> dict[str, Any]:
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not name:
        raise BadRow(f'a tool call needs a function\'s "name", but it is {_show(given)}')
    what = f"the arguments of {_show(name)}"
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {}, what)
    if not isinstance(arguments, Mapping):
        raise BadRow(f"{what} must be a JSON object, not {_show(arguments)}")
    call = {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}
    return call if given.get("id") is None else {"id": _text(given["id"], '"id"'), **call}


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]] | None:
    tools = []
    for tool in _list(fields.get("tools") or fields.get("functions") or [], '"tools"'):
        tool = _decoded(tool, "a tool")
        if not isinstance(tool, Mapping):
            raise BadRow(f"a tool must be an object, not {_show(tool)}")
        tools.append(dict(tool) if "function" in tool else {"type": "function", "function": tool})
    return tools or None


def _holds_parts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_text_part, value))


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)  # the answer 42, from a table that gave its column a type
    if isinstance(value, list) and all(isinstance(p, str) or _is_text_part(p) for p in value):
        return "".join(part if isinstance(part, str) else part["text"] for part in value)
    raise BadRow(f"{what} must be text or a list of text parts, not {_show(value)}")


def _list(value: Any, what: str) -> list[Any]:
    value = _decoded(value, what)
    if not isinstance(value, list | tuple):
        raise BadRow(f"{what} must be a list, not {_show(value)}")
    return list(value)


def _decoded(value: Any, what: str) -> Any:
    """CSV cells, ShareGPT's tools and OpenAI's arguments hold JSON in a string, at times twice."""
    while isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError as error:
            raise BadRow(f"{what}, {_show(value)}: {str(error).removesuffix('.')}") from None
    return value


def _show(value: Any) -> str:
    text = "missing" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
