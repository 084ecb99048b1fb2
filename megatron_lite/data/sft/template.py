"""Render a conversation with a chat template, and find the assistant's turns in the text.

Searching for a reply fails when the prompt quotes it, and comparing prefixes fails when the
template rewrites earlier turns. So the conversation is rendered a second time, with a numbered mark
in each message. Removing the marks must give the first text back, which proves where each message
went. The text between two marks holds one turn's end and the next turn's header. It is split by
rendering the generation prompt, and the conversation cut off after that turn.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.marks import (
    MARK,
    PLACEMENTS,
    TAG,
    Rendering,
    add_marks,
    after_mark,
    common_prefix,
    common_suffix,
    edit_call,
    find_markers,
    mark_text,
)
from megatron_lite.data.sft.rows import (
    REASONING_KEYS,
    Conversation,
    Message,
    Tools,
    text_message,
    tool_calls,
)
from megatron_lite.data.sft.sandbox import TemplateFailure, render_template
from megatron_lite.errors import ConfigError

_ADVICE = "give --chat-template FILE with a template that does"

_NO_PARAMETERS = {"type": "object", "properties": {}}
_PROBE_FUNCTION = {"name": "probed_tool", "description": "Probes.", "parameters": _NO_PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]


class Span(NamedTuple):
    """The characters of a message. A tool's result may divide a reply into several spans."""

    turn: int
    start: int
    end: int
    ends_turn: bool = True
    corrected: bool = False  # the first release placed it otherwise


@dataclass(frozen=True)
class _ToolCallStyle:
    """How a template expects tool calls: the value of empty content, and the arguments' type."""

    no_content: str | None
    arguments_as_text: bool

    def apply(self, message: Message) -> Message:
        if not (calls := tool_calls(message)):
            return message
        if self.arguments_as_text:
            texts = (json.dumps(c["function"]["arguments"], ensure_ascii=False) for c in calls)
            calls = [edit_call(c, arguments=text) for c, text in zip(calls, texts, strict=True)]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


_CALL_STYLES = tuple(_ToolCallStyle(empty, text) for empty in ("", None) for text in (False, True))


class ChatTemplate:
    """A transformers tokenizer's chat template, with the turn delimiters found by probing it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._named_tokens = dict(tokenizer.special_tokens_map)
        self.eos: str = tokenizer.eos_token
        self.added_token = any_of(tokenizer.get_added_vocab())
        # The text between turns is usually one of a few strings, so each is analysed only once.
        self._boundary_cache: dict[tuple[str, str, str], int] = {}
        self._call_style: _ToolCallStyle | None = None
        self.question = question = self._minimal_chat()
        self._has_generation_prompt = self._render(question, prompt=True) != self._render(question)

        # What follows a question and a reply, where the chat ends and where it goes on.
        mark = mark_text(0, 0)
        asked = [*question[:-1], text_message("user", mark)]
        replied = [*question, text_message("assistant", mark)]
        after_question, self._after_reply, after_earlier_reply, to_reply = (
            after_mark(mark, self._render(messages).partition(mark_text(1, 0))[0]) or ""
            for messages in (
                asked,
                replied,
                [*replied, text_message("user", mark_text(1, 0))],
                [*asked, text_message("assistant", mark_text(1, 0))],
            )
        )
        tokens = self.added_token.findall(common_prefix(self._after_reply, after_earlier_reply))
        self._terminator: str | None = self.eos if self.eos in tokens else next(iter(tokens), None)

        # Some templates end every chat with the generation prompt, asked for or not.
        self._trailer = self._unprompted = ""
        if not self._has_generation_prompt and to_reply.startswith(after_question):
            ending = common_suffix(after_question, self._after_reply)
            self._trailer = self._header_in(ending, after_earlier_reply)
            self._unprompted = to_reply.removeprefix(after_question) if self._trailer else ""
        self.prompt_ends_at_span = bool(
            self._has_generation_prompt or self._trailer or "" != to_reply == after_question
        )
        """False where a reply's span starts later than the prompt ends, as after "[/INST] "."""
        self._call_style = self._find_call_style(question)

    def render(self, conversation: Conversation) -> Rendering:
        messages, tools = conversation.messages, conversation.tools
        for placement in PLACEMENTS:
            marked = [add_marks(m, index, placement) for index, m in enumerate(messages)]
            try:
                text, marked_text = self._apply([messages, marked], tools)
            except BadRow:
                self._render(messages, tools)  # raises unless the marks were at fault
                continue
            if MARK.sub("", marked_text) == text:
                rendering = Rendering(text, marked, tools, list(find_markers(marked_text)))
                self._check_tool_turns(rendering)
                return rendering
        raise BadRow(f"the chat template does not copy the messages' text as it is; {_ADVICE}")

    def generation_prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """The text that a model continues with its reply, as it was trained to."""
        if self.prompt_ends_at_span:
            return self._render(messages, tools, prompt=True)
        return self._prompt(messages, tools).rstrip(" ")  # the reply's first token has the space

    def leaves_out(self, rendering: Rendering) -> bool:
        """Whether the text lacks the row's tool definitions or a message, such as the system's."""
        given = {mark_text(index, 1) for index, m in enumerate(rendering.marked) if m["content"]}
        lacks_message = given - rendering.offsets.keys()
        return bool(lacks_message or (rendering.tools and not self._renders_tools))

    def unknown_terminator(self) -> str | None:
        """The tag that ends a reply, if it is not a token of the vocabulary."""
        ending = self._after_reply.removesuffix(self._trailer)
        tag = None if self._terminator else TAG.search(ending)
        return tag[0] if tag and tag[0] not in self._tokenizer.get_vocab() else None

    def spans(self, rendering: Rendering, turns: Sequence[int], before: int) -> Iterator[Span]:
        """Yield each turn's characters: what the model generates, or another role's content.

        It stops at the first assistant turn that starts at or after the offset `before`.
        """
        for turn in turns:
            if turn not in rendering.positions:
                raise BadRow(f"the chat template does not render message {turn + 1}; {_ADVICE}")
            runs = rendering.runs(turn)
            if rendering.marked[turn]["role"] != "assistant":
                first, last = rendering.markers[runs[0][0]], rendering.markers[runs[-1][1]]
                yield Span(turn, first.offset, last.offset)
                continue
            for first_at, last_at in runs:
                if first_at == runs[0][0]:
                    start = self._turn_start(rendering, turn, first_at)
                else:
                    start = self._start_after_result(rendering, turn, first_at)
                if start >= before:
                    return
                is_last = last_at == runs[-1][1]
                end, corrected = self._turn_end(rendering, turn, last_at, is_last)
                if self._unprompted and rendering.text.endswith(self._unprompted, 0, start):
                    start, corrected = start - len(self._unprompted), True
                ends_turn = is_last and not _runs_into_next_reply(rendering, last_at)
                yield Span(turn, start, end, ends_turn, corrected or len(runs) > 1)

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
            if (header := after_mark(previous.mark, prompt)) is not None:
                return previous.offset + self._cache_boundary(key, len(common_prefix(header, gap)))
        if marker.mark == mark_text(turn, 0):
            return marker.offset
        raise BadRow(f"the start of message {turn + 1} cannot be found in the rendered chat")

    def _start_after_result(self, rendering: Rendering, turn: int, at: int) -> int:
        """The offset where a turn goes on, after the template has put a tool's result into it."""
        previous, marked = rendering.markers[at - 1], rendering.marked
        so_far = [*marked[:turn], rendering.written(turn, at - 1)]
        so_far += marked[turn + 1 : previous.message + 1]
        closing = after_mark(previous.mark, self._render(so_far, rendering.tools, prompt=True))
        if closing is None:
            raise BadRow(f"the rest of message {turn + 1} cannot be found in the rendered chat")
        return previous.offset + len(common_prefix(closing, rendering.text_after(at - 1)))

    def _turn_end(self, rendering: Rendering, turn: int, at: int, whole: bool) -> tuple[int, bool]:
        """The offset just past the token that ends a turn, or its part up to marker `at`.

        Also returns `Span.corrected`.
        """
        marker, gap, terminator = rendering.markers[at], rendering.text_after(at), self._terminator
        if terminator and gap.startswith(terminator):
            return marker.offset + len(terminator), False
        message = rendering.marked[turn] if whole else rendering.written(turn, at)
        key = ("end", "calls" if "tool_calls" in message else "", gap)
        if key in self._boundary_cache:
            return marker.offset + self._boundary_cache[key], False
        cut_off = self._render([*rendering.marked[:turn], message], rendering.tools)
        if (ending := after_mark(marker.mark, cut_off)) is None:
            raise BadRow(f"the end of message {turn + 1} cannot be found in the rendered chat")
        # A call's arguments may quote the terminator.
        quoted = str(tool_calls(message)[-1:]).count(terminator) if terminator else 0
        length = self._closing_length(ending.removesuffix(self._trailer), gap, quoted)
        repeats_mark = any(
            m.offset < marker.offset + length for m in rendering.markers[at + 1 : at + 2]
        )
        if repeats_mark or length != self._closing_length(ending, gap, 0):
            return marker.offset + length, True
        return marker.offset + self._cache_boundary(key, length), False

    def _closing_length(self, ending: str, gap: str, quoted: int) -> int:
        """How much of the `gap` after a turn is its own, given its `ending` as a chat's last."""
        shared, terminator = common_prefix(ending, gap), self._terminator
        if terminator and shared.count(terminator) > quoted:
            return len(shared) - len(shared.split(terminator, quoted + 1)[-1])
        if self.added_token.match(ending, len(shared)) and (
            token := self.added_token.match(gap, len(shared))
        ):
            return token.end()  # the last turn of a chat ends with another token than the rest
        return len(shared.rstrip())

    def _header_in(self, ending: str, after_earlier_reply: str) -> str:
        """The next reply's header, within the text that ends a chat whoever spoke last."""
        ending = ending.lstrip()
        if ending.rstrip() in after_earlier_reply:
            return ""
        opening = self._render(self.question).removeprefix(self._named_tokens.get("bos_token", ""))
        token = self.added_token.match(ending)
        if token and token[0] in after_earlier_reply and not opening.lstrip().startswith(token[0]):
            return ending[token.end() :]  # that token closes turns, and does not open them
        line = ending.partition("\n")[0]
        is_closing_line = not token and f"{line}\n" in after_earlier_reply
        return ending.removeprefix(line) if is_closing_line else ending

    def _cache_boundary(self, key: tuple[str, str, str], length: int) -> int:
        if len(key[-1]) < 256 and len(self._boundary_cache) < 1024:
            self._boundary_cache[key] = length
        return length

    def _prompt(self, messages: list[Message], tools: Tools) -> str:
        if self._has_generation_prompt:
            return self._render(messages, tools, prompt=True)
        # With no generation prompt, the header is whatever the template puts before a reply.
        reply = mark_text(len(messages), 0)
        answered = [*messages, text_message("assistant", reply)]
        return self._render(answered, tools).partition(reply)[0]

    def _render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        return self._apply([messages], tools, prompt)[0]

    def _apply(
        self,
        chats: list[list[Message]],
        tools: Tools,
        prompt: bool = False,
        style: _ToolCallStyle | None = None,
    ) -> list[str]:
        """What `apply_chat_template` gives for each chat, but within the sandbox's limits."""
        style = style or self._call_style or _CALL_STYLES[0]
        shared = {"tools": tools, "documents": None, "add_generation_prompt": prompt}
        styled = ([_for_template(style.apply(message)) for message in chat] for chat in chats)
        variables = [self._named_tokens | shared | {"messages": chat} for chat in styled]
        try:
            return render_template(self._tokenizer.get_chat_template(tools=tools), *variables)
        except (TemplateFailure, ValueError) as error:  # the latter: no template is the default
            raise BadRow(f"the chat template fails with {error}") from None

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

    def _find_call_style(self, question: list[Message]) -> _ToolCallStyle | None:
        """The first style that renders a call as JSON, or None if none renders arguments."""
        function = {"name": "f", "arguments": {"probed_key": "probed_value"}}
        call = {"id": "123456789", "type": "function", "function": function}
        turn = text_message("assistant", "") | {"tool_calls": [call]}
        texts = {}
        for style in _CALL_STYLES:
            with suppress(BadRow):
                texts[style] = self._apply([[*question, turn]], PROBE_TOOLS, style=style)[0]
        shown = [style for style, text in texts.items() if "probed_value" in text]
        if not texts:
            return _CALL_STYLES[0]  # a row with a call will get the template's own error
        return min(shown, key=lambda style: "'probed_key': " in texts[style], default=None)

    def _check_tool_turns(self, rendering: Rendering) -> None:
        for index, message in enumerate(rendering.marked):
            names = {mark_text(index, slot) for slot, _ in enumerate(tool_calls(message), 2)}
            is_result = message["role"] == "tool" and message["content"]
            if names and not (self._call_style and names <= rendering.offsets.keys()):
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
            return "probed_tool" in self._render(self.question, PROBE_TOOLS)
        except BadRow:
            return True  # a template that rejects tools has read them


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of some tokens. Those of white space alone are left out."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _runs_into_next_reply(rendering: Rendering, at: int) -> bool:
    """Whether the template joins a reply and the next into one turn, as Gemma 4's may."""
    following = rendering.next_message(at)
    if following is None or rendering.marked[following.message]["role"] != "assistant":
        return False
    return not rendering.text_after(at).strip()


def _for_template(message: Message) -> Message:
    """As transformers passes a message: with no nulls, and reasoning under its usual names."""
    if len(message) == 2 and message["content"] is not None:  # just a role and its text
        return message
    given = {key: value for key, value in message.items() if value is not None}
    for key in REASONING_KEYS:
        if key in given:
            return {"thinking": given[key], **given, "reasoning_content": given[key]}
    return given
