"""The tokens that end a template's replies: found on probe chats, trained, and exported as stops.

Most templates close a reply with a token. Some do not, as GLM's and Falcon's, and a model that was
trained on just their replies would never stop. There the next role's marker is trained if it is a
token, and otherwise an EOS is put after the reply.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.marks import Rendering, mark_text
from megatron_lite.data.sft.rows import Conversation, Message, text_message, tool_calls
from megatron_lite.data.sft.template import PROBE_TOOLS, ChatTemplate, Span, any_of

PROBE_PROMPT = "Zyxq kjwv vwuj"  # the text of every probe message that is not the assistant's
PROBE_ARGUMENT = "probed_value"


def probe_conversations(template: ChatTemplate) -> list[Conversation]:
    """Probe chats with every kind of reply, final or not. A template may reject some."""
    opening = [message | {"content": PROBE_PROMPT} for message in template.question]
    user, reply = opening[-1], text_message("assistant", "Reply.")
    link = {"name": "probed_tool", "tool_call_id": "123456789"}
    function = {"name": link["name"], "arguments": {"key": PROBE_ARGUMENT}}
    calls = [{"id": link["tool_call_id"], "type": "function", "function": function}]
    call = text_message("assistant", "") | {"tool_calls": calls}
    result = text_message("tool", PROBE_PROMPT) | link
    chats: list[list[Message]] = [
        [*opening, reply],
        [*opening, reply, user, reply],
        [text_message("system", PROBE_PROMPT), user, reply],
        [*opening, call],
        [*opening, call, result, reply],
        [*opening, call, result, reply, user, reply],
        [*opening, reply | {"tool_calls": calls}, result, reply],
    ]
    return [
        Conversation(chat, [True] * len(chat), PROBE_TOOLS if any(map(tool_calls, chat)) else None)
        for chat in chats
    ]


class _Ending(NamedTuple):
    """How a probe's reply ends."""

    is_call: bool
    is_last: bool
    closer: str  # the token that the template ends it with, if any
    marker: str  # the token after it, with the white space before that


@dataclass(frozen=True)
class StopTokens:
    tokens: tuple[str, ...]  # every target reply ends with one of these, or with the EOS
    eos: str
    are_added: bool  # the template does not close every reply itself
    earlier_only: tuple[str, ...]  # those that close no chat's last reply
    _after_text: str  # what to put after a last reply that the template leaves open
    _after_call: str

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        endings = list(_probe_endings(template))
        if not any(ending.closer for ending in endings if not ending.is_call):
            # Where text has no terminator, a call's last token is only its closing tag.
            endings = [ending._replace(closer="") for ending in endings]
        unclosed = [ending for ending in endings if not ending.closer]
        after_text, after_call = (
            next((e.marker for e in unclosed if e.marker and e.is_call == calls), template.eos)
            for calls in (False, True)
        )
        used = [
            (e.closer or (after_call if e.is_call else after_text).lstrip(), e.is_last)
            for e in endings
        ]
        tokens = tuple(dict.fromkeys(token for token, _ in used))
        earlier_only = tuple(token for token in tokens if (token, True) not in used)
        return cls(tokens, template.eos, bool(unclosed), earlier_only, after_text, after_call)

    @cached_property
    def _all(self) -> tuple[str, ...]:
        return (*self.tokens, self.eos)

    @cached_property
    def _next_stop(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{any_of(self._all).pattern})")

    def ends(self, text: str) -> bool:
        return text.endswith(self._all)

    def is_outlasted_by(self, reply: str) -> bool:
        """Whether a reply continues past an `earlier_only` token, as gpt-oss's reasoning does."""
        return any(token in reply[:-1] for token in self.earlier_only)

    def close(
        self,
        rendering: Rendering,
        conversation: Conversation,
        spans: Sequence[Span],
        replies: Sequence[int],
    ) -> tuple[str, list[Span]]:
        """The text and the spans, changed so that each of `replies` ends with a stop token."""
        text, closed = rendering.text, []
        pieces, copied, shift = [], 0, 0
        for span in spans:
            start, end, added = span.start, span.end, ""
            if span.ends_turn and span.turn in replies and not self.ends(text[start:end]):
                end, added = self._ending(rendering, conversation, span)
                pieces += [text[copied:end], added]
                copied, span = end, span._replace(corrected=True)
            closed.append(span._replace(start=start + shift, end=end + shift + len(added)))
            shift += len(added)
        return "".join(pieces) + text[copied:], closed

    def _ending(
        self, rendering: Rendering, conversation: Conversation, span: Span
    ) -> tuple[int, str]:
        """Where a reply that the template leaves open ends, and what to insert there."""
        text, end, message = rendering.text, span.end, conversation.messages[span.turn]
        if following := self._next_stop.match(text, end):
            return following.end(), ""
        spacing = message["content"].removeprefix(message["content"].rstrip())
        if rendering.offsets.get(mark_text(span.turn, 1)) == end and text.startswith(spacing, end):
            end += len(spacing)
        if span.turn < len(conversation.messages) - 1:
            return end, self.eos
        return end, self._after_call if tool_calls(message) else self._after_text

    def undouble(self, conversation: Conversation, rendering: Rendering) -> Conversation:
        """Remove a terminator from the end of any message that is going to get one anyway."""
        messages = list(conversation.messages)
        for turn, message in enumerate(conversation.messages):
            content = message["content"]
            if self.ends(content.rstrip()) and turn in rendering.positions:
                after = rendering.text_after(rendering.positions[turn][-1]).lstrip()
                doubled = [token for token in self._all if after.startswith(token)]
                if message["role"] == "assistant":
                    doubled += self._all if self.are_added else self.tokens
                messages[turn] = message | {"content": _without_endings(content, doubled)}
        return replace(conversation, messages=messages)


def stop_tokens(tokenizer: Any, data_state: dict[str, Any] | None) -> list[str]:
    """The tokens that end replies: those that a run recorded, or else its template's."""
    if data_state and "stop_tokens" in data_state:
        return list(data_state["stop_tokens"])
    tokens = StopTokens.of(ChatTemplate(tokenizer)).tokens if tokenizer.chat_template else ()
    too_early = reasoning_closers(tokenizer)
    return [token for token in tokens if token not in too_early]


def reasoning_closers(tokenizer: Any) -> list[str]:
    """The stop tokens that also close a reply's reasoning, as gpt-oss's `<|end|>` does."""
    if not tokenizer.chat_template:
        return []
    template, thought, answer = ChatTemplate(tokenizer), "Probed thought.", "Probed answer."
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
    chat = [*template.question, text_message("assistant", answer) | reasoning]
    between = ""
    with suppress(BadRow):
        text = template.render(Conversation(chat, [True] * len(chat), None)).text
        between = text.partition(thought)[2].rpartition(answer)[0]
    return [token for token in StopTokens.of(template).earlier_only if token in between]


def _without_endings(text: str, tokens: Sequence[str]) -> str:
    end = len(text)
    while True:
        last = end
        while last and text[last - 1].isspace():
            last -= 1
        if not (token := next((t for t in tokens if text.endswith(t, 0, last)), None)):
            return text[:end]
        end = last - len(token)


def _probe_endings(template: ChatTemplate) -> Iterator[_Ending]:
    token = template.added_token
    for conversation in probe_conversations(template):
        messages = conversation.messages
        replies = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
        with suppress(BadRow):
            rendering = template.render(conversation)
            text = rendering.text
            for span in list(template.spans(rendering, replies, len(text) + 1)):
                if not span.ends_turn:
                    continue
                is_last, rest = span.turn == len(messages) - 1, text[span.end :]
                found = token.finditer(text, span.start, span.end)
                closer = next((match[0] for match in found if match.end() == span.end), "")
                next_token = token.match(rest, len(rest) - len(rest.lstrip()))
                marker = rest[: next_token.end()] if next_token and not is_last else ""
                yield _Ending(bool(tool_calls(messages[span.turn])), is_last, closer, marker)
