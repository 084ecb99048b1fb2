"""Render a conversation with a chat template, and find the assistant's turns in the text.

Searching for a reply fails when the prompt quotes it, and comparing prefixes fails when the
template rewrites earlier turns. So the conversation is rendered a second time, with a numbered mark
in each message. Removing the marks must give the first text back, which proves where each message
went. The text between two marks holds one turn's end and the next turn's header. It is split by
rendering the generation prompt, and the conversation cut off after that turn.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from megatron_lite.data.sft.rows import BadRow, Conversation, Message, Tools, text_message
from megatron_lite.errors import ConfigError

CharSpan = tuple[int, int]

# Marks are made of digits, which survive `tojson`, `trim` and changes of case.
_MARK = re.compile(r"~90417356~(\d+)\.(\d+)~")
_TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
_WORD_OR_TAG = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)
# Where marks go in the content, in the order tried: later ones disturb a template less.
_PLACEMENTS = ("around", "after", "inside")
_ADVICE = "give --chat-template FILE with a template that does"

# A row must give the same tokens on any day. Llama 3 prints this date when it is given none.
# transformers lets us pass no functions to a template, so a macro shadows its `strftime_now`.
_TODAY = datetime(2024, 7, 26, tzinfo=UTC)
_DATE_CODES = [*"aAbBcdDeFHIjmMpSTxXyYzZ", "-d", "-m"]
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', '{_TODAY:%{c}}')" for c in _DATE_CODES)
    + " }}{% endmacro %}\n"
)

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PROBE_FUNCTION = {"name": "probed_tool", "description": "Probes.", "parameters": _NO_PARAMETERS}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]

IDENTITY_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def plain_template(with_bos: bool) -> str:
    """For a tokenizer with no template of its own. It needs no special token but the EOS."""
    return ("{{ bos_token }}" if with_bos else "") + (
        "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
        "{% for message in messages %}"
        "{{ message.role | capitalize }}:\n{{ message.content or '' }}"
        "{% for call in message.tool_calls or [] %}"
        "{{ '\\n' if message.content or not loop.first }}Call: {{ call.function | tojson }}"
        "{% endfor %}"
        "{{ eos_token if message.role == 'assistant' }}\n"
        "{% endfor %}"
        "{% if add_generation_prompt %}Assistant:\n{% endif %}"
    )


@dataclass(frozen=True)
class _ToolCallStyle:
    """How a template expects tool calls: the value of empty content, and the arguments' type."""

    no_content: str | None
    arguments_as_text: bool

    def apply(self, message: Message) -> Message:
        if not (calls := _tool_calls(message)):
            return message
        if self.arguments_as_text:
            texts = (json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in calls)
            calls = [_edit_call(c, arguments=text) for c, text in zip(calls, texts, strict=True)]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


_CALL_STYLES = tuple(_ToolCallStyle(empty, text) for empty in ("", None) for text in (False, True))


@dataclass(frozen=True)
class _Marker:
    """A mark, its message's index, and its offset in the unmarked text."""

    mark: str
    message: int
    offset: int


@dataclass(frozen=True)
class Rendering:
    """A rendered conversation, with the marks that locate its messages in `text`."""

    text: str
    marked: list[Message]
    tools: Tools
    markers: list[_Marker]

    @cached_property
    def marks(self) -> set[str]:
        return {marker.mark for marker in self.markers}

    @cached_property
    def positions(self) -> dict[int, list[int]]:
        """For each rendered message, its indices in `markers`. Only a mark's first use counts."""
        first = {marker.mark: at for at, marker in reversed(list(enumerate(self.markers)))}
        positions: dict[int, list[int]] = {}
        for at in sorted(first.values()):
            positions.setdefault(self.markers[at].message, []).append(at)
        return positions

    def text_around(self, turn: int) -> str:
        """A message's text, with the template's text between it and its neighbours."""
        if not (positions := self.positions.get(turn)):
            return ""
        start = self.markers[positions[0] - 1].offset if positions[0] else 0
        following = self.markers[positions[-1] + 1 : positions[-1] + 2]
        return self.text[start : following[0].offset if following else None]


class ChatTemplate:
    """A transformers tokenizer's chat template, which transformers runs in its sandbox."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, added)) or "(?!)")
        # The text between turns is usually one of a few strings, so each is analysed only once.
        self._boundary_cache: dict[tuple[str, str, str], int] = {}
        self._call_style: _ToolCallStyle | None = None
        self._question = question = self._minimal_chat()
        self._has_generation_prompt = self._render(question, prompt=True) != self._render(question)
        self.terminator = self._find_terminator(question)
        self._call_style = self._find_call_style(question)

    def render(self, conversation: Conversation) -> Rendering:
        messages, tools = conversation.messages, conversation.tools
        text = self._render(messages, tools)
        for placement in _PLACEMENTS:
            marked = [_add_marks(m, index, placement) for index, m in enumerate(messages)]
            try:
                marked_text = self._render(marked, tools)
            except BadRow:
                continue
            if _MARK.sub("", marked_text) == text:
                rendering = Rendering(text, marked, tools, list(_find_markers(marked_text)))
                self._check_tool_turns(rendering)
                return rendering
        raise BadRow(f"the chat template does not copy the messages' text as it is; {_ADVICE}")

    def leaves_out(self, rendering: Rendering) -> bool:
        """Whether the text lacks the row's tool definitions or a message, such as the system's."""
        given = {_mark_text(index, 1) for index, m in enumerate(rendering.marked) if m["content"]}
        return bool(given - rendering.marks or (rendering.tools and not self._renders_tools))

    def unknown_terminator(self) -> str | None:
        """The tag that ends a reply, if it is not a token of the vocabulary."""
        mark = _mark_text(0, 0)
        ending = _after_mark(mark, self._render([*self._question, text_message("assistant", mark)]))
        tag = None if self.terminator else _TAG.search(ending or "")
        return tag[0] if tag and tag[0] not in self._tokenizer.get_vocab() else None

    def spans(self, rendering: Rendering, turns: Sequence[int], before: int) -> Iterator[CharSpan]:
        """Yield each turn's characters: what the model generates, or another role's content.

        It stops at the first assistant turn that starts at or after the offset `before`.
        """
        for turn in turns:
            if turn not in rendering.positions:
                raise BadRow(f"the chat template does not render message {turn + 1}; {_ADVICE}")
            first, last = rendering.positions[turn][0], rendering.positions[turn][-1]
            if rendering.marked[turn]["role"] != "assistant":
                yield rendering.markers[first].offset, rendering.markers[last].offset
            elif (start := self._turn_start(rendering, turn, first)) < before:
                yield start, self._turn_end(rendering, turn, last)
            else:
                return

    def _turn_start(self, rendering: Rendering, turn: int, at: int) -> int:
        """The offset where an assistant turn starts: the end of its generation prompt."""
        marker = rendering.markers[at]
        previous = rendering.markers[at - 1] if at else None
        if previous is not None and turn:
            gap = rendering.text[previous.offset : marker.offset]
            key = ("start", rendering.marked[turn - 1]["role"], gap)
            if key in self._boundary_cache:
                return previous.offset + self._boundary_cache[key]
            prompt = self._prompt(rendering.marked[:turn], rendering.tools)
            if (header := _after_mark(previous.mark, prompt)) is not None:
                return previous.offset + self._cache_boundary(key, len(_common_prefix(header, gap)))
        if marker.mark == _mark_text(turn, 0):
            return marker.offset
        raise BadRow(f"the start of message {turn + 1} cannot be found in the rendered chat")

    def _turn_end(self, rendering: Rendering, turn: int, at: int) -> int:
        """The offset just past the token that ends an assistant turn."""
        marker, following = rendering.markers[at], rendering.markers[at + 1 : at + 2]
        gap = rendering.text[marker.offset : following[0].offset if following else None]
        if self.terminator and gap.startswith(self.terminator):
            return marker.offset + len(self.terminator)
        key = ("end", "calls" if "tool_calls" in rendering.marked[turn] else "", gap)
        if key in self._boundary_cache:
            return marker.offset + self._boundary_cache[key]
        cut_off = self._render(rendering.marked[: turn + 1], rendering.tools)
        if (ending := _after_mark(marker.mark, cut_off)) is None:
            raise BadRow(f"the end of message {turn + 1} cannot be found in the rendered chat")
        shared = _common_prefix(ending, gap)
        if self.terminator and self.terminator in shared:
            length = shared.index(self.terminator) + len(self.terminator)
        elif self._special.match(ending, len(shared)) and (
            token := self._special.match(gap, len(shared))
        ):
            length = token.end()  # the last turn of a chat ends with another token than the rest
        else:
            length = len(shared.rstrip())
        return marker.offset + self._cache_boundary(key, length)

    def _cache_boundary(self, key: tuple[str, str, str], length: int) -> int:
        if len(key[-1]) < 256 and len(self._boundary_cache) < 1024:
            self._boundary_cache[key] = length
        return length

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        if self._has_generation_prompt:
            return self._render(messages, tools, prompt=True)
        # With no generation prompt, the header is whatever the template puts before a reply.
        reply = _mark_text(len(messages), 0)
        answered = [*messages, text_message("assistant", reply)]
        return self._render(answered, tools).partition(reply)[0]

    def _render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        style = self._call_style or _CALL_STYLES[0]
        return self._apply([style.apply(message) for message in messages], tools, prompt)

    def _apply(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools)
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=_FIXED_DATE + template if "strftime_now" in template else template,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template fails with {type(error).__name__}: {error}") from None
        return text

    def _minimal_chat(self) -> list[Message]:
        """The shortest start of a conversation that the template accepts."""
        question = [text_message("user", "Question")]
        for opening in (question, [text_message("system", "Rules"), *question]):
            try:
                self._render(opening)
                self._render([*opening, text_message("assistant", "Reply"), *question], prompt=True)
            except BadRow as error:
                problem = error
            else:
                return opening
        raise ConfigError(f"{problem}. Give --chat-template FILE with a template that works.")

    def _find_terminator(self, question: list[Message]) -> str | None:
        """The special token that ends a reply, whether the chat goes on or not."""
        mark = _mark_text(0, 0)
        answered = [*question, text_message("assistant", mark)]
        last = _after_mark(mark, self._render(answered))
        earlier = _after_mark(mark, self._render([*answered, question[-1]]))
        tokens: list[str] = self._special.findall(_common_prefix(last or "", earlier or ""))
        eos: str | None = self._tokenizer.eos_token
        return eos if eos in tokens else next(iter(tokens), None)

    def _find_call_style(self, question: list[Message]) -> _ToolCallStyle | None:
        """The first style that renders a call as JSON, or None if none renders arguments."""
        function = {"name": "f", "arguments": {"probed_key": "probed_value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        turn = text_message("assistant", "") | {"tool_calls": [call]}
        texts = {}
        for style in _CALL_STYLES:
            with suppress(BadRow):
                texts[style] = self._apply([*question, style.apply(turn)], _PROBE_TOOLS, False)
        shown = [style for style, text in texts.items() if "probed_value" in text]
        if not texts:
            return _CALL_STYLES[0]  # a row with a call will get the template's own error
        return min(shown, key=lambda style: "'probed_key': " in texts[style], default=None)

    def _check_tool_turns(self, rendering: Rendering) -> None:
        for index, message in enumerate(rendering.marked):
            names = {_mark_text(index, slot) for slot, _ in enumerate(_tool_calls(message), 2)}
            is_result = message["role"] == "tool" and message["content"]
            if names and not (self._call_style and names <= rendering.marks):
                what = "tool calls"
            elif is_result and index not in rendering.positions:
                what = "tool result"
            else:
                continue
            raise BadRow(
                f"the chat template would drop the {what} of message {index + 1}; give "
                "--chat-template FILE with one that renders tools, as examples/chatml_tools.jinja "
                "does"
            )

    @cached_property
    def _renders_tools(self) -> bool:
        try:
            return "probed_tool" in self._render(self._question, _PROBE_TOOLS)
        except BadRow:
            return True  # a template that rejects tools has read them


def drops_reasoning(rendering: Rendering, conversation: Conversation, turn: int) -> bool:
    """Whether the template drops a turn's reasoning. That is an error only in the last turn."""
    thoughts = conversation.reasoning(turn)
    drops = any(thought not in rendering.text_around(turn) for thought in thoughts)
    if drops and turn == len(conversation.messages) - 1:
        raise BadRow(
            f"the chat template would drop the reasoning of message {turn + 1}; give "
            "--chat-template FILE with one that renders it, or take it out of the row"
        )
    return drops


def _tool_calls(message: Message) -> list[dict[str, Any]]:
    return list(message.get("tool_calls", ()))


def _edit_call(call: dict[str, Any], **function: str) -> dict[str, Any]:
    return call | {"function": call["function"] | function}


def _mark_text(message: int, slot: int) -> str:
    """Slot 0 is at the start of the content, 1 later in it, and the rest follow calls' names."""
    return f"~90417356~{message}.{slot}~"


def _add_marks(message: Message, index: int, placement: str) -> Message:
    """Copy a message with marks added, inside the outer white space that templates may trim."""
    content, calls = message["content"], _tool_calls(message)
    marked = dict(message)
    if calls:
        marked["tool_calls"] = [
            _edit_call(call, name=call["function"]["name"] + _mark_text(index, slot))
            for slot, call in enumerate(calls, 2)
        ]
    if content.strip() or not (calls or placement == "inside"):
        end = len(content.rstrip())
        start = min(end, len(content) - len(content.lstrip()))
        if placement == "inside":
            start = end = (start + end) // 2
        opening = _mark_text(index, 0) if placement == "around" else ""
        parts = content[:start], opening, content[start:end], _mark_text(index, 1), content[end:]
        marked["content"] = "".join(parts)
    return marked


def _find_markers(marked_text: str) -> Iterator[_Marker]:
    removed = 0
    for match in _MARK.finditer(marked_text):
        yield _Marker(match[0], int(match[1]), match.start() - removed)
        removed += len(match[0])


def _after_mark(mark: str, text: str) -> str | None:
    _, found, rest = text.partition(mark)
    return _MARK.sub("", rest) if found else None


def _common_prefix(one: str, other: str) -> str:
    """The common prefix, in whole words and tags: `<think>` and `<tool_call>` share nothing."""
    if other.startswith(one):
        return one
    end = 0
    for ours, theirs in zip(_WORD_OR_TAG.finditer(one), _WORD_OR_TAG.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        end = ours.end()
    return one[:end]
