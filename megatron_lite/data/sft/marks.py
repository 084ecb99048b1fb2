"""Numbered marks in a conversation's messages, which show where a template puts each of them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from megatron_lite.data.sft.rows import Message, Tools, tool_calls

# Marks are made of digits, which survive `tojson`, `trim` and changes of case.
MARK = re.compile(r"~90417356~(\d+)\.(\d+)~")
TAG = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
_WORD_OR_TAG = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
# Where marks go in the content, in the order tried: later ones disturb a template less.
PLACEMENTS = ("around", "after", "inside")


class Marker(NamedTuple):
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
    markers: list[Marker]

    @cached_property
    def offsets(self) -> dict[str, int]:
        """The offset of each mark's first use."""
        return {marker.mark: marker.offset for marker in reversed(self.markers)}

    @cached_property
    def positions(self) -> dict[int, list[int]]:
        """For each rendered message, its indices in `markers`. Only a mark's first use counts."""
        first = {marker.mark: at for at, marker in reversed(list(enumerate(self.markers)))}
        positions: dict[int, list[int]] = {}
        for at in sorted(first.values()):
            positions.setdefault(self.markers[at].message, []).append(at)
        return positions

    def runs(self, turn: int) -> list[tuple[int, int]]:
        """The first and last marker of each stretch of a message that no other interrupts."""
        runs: list[tuple[int, int]] = []
        for at in self.positions[turn]:
            if runs and all(m.message == turn for m in self.markers[runs[-1][1] : at]):
                runs[-1] = runs[-1][0], at
            else:
                runs.append((at, at))
        return runs

    def written(self, turn: int, at: int) -> Message:
        """A marked message with only the content and calls that the text has up to marker `at`."""
        marks = {marker.mark for marker in self.markers[: at + 1] if marker.message == turn}
        message = self.marked[turn]
        calls = enumerate(tool_calls(message), 2)
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        if shown := [call for slot, call in calls if mark_text(turn, slot) in marks]:
            kept["tool_calls"] = shown
        return kept if mark_text(turn, 1) in marks else kept | {"content": ""}

    def next_message(self, at: int) -> Marker | None:
        """The first marker after `at` of another message. A template may repeat a call's name."""
        later = (self.markers[n] for n in range(at + 1, len(self.markers)))
        return next((m for m in later if m.message != self.markers[at].message), None)

    def text_after(self, at: int) -> str:
        """The text from marker `at` to the next message's."""
        following = self.next_message(at)
        return self.text[self.markers[at].offset : following.offset if following else None]

    def text_around(self, turn: int) -> str:
        """A message's text, with the template's text between it and its neighbours."""
        if not (positions := self.positions.get(turn)):
            return ""
        start = self.markers[positions[0] - 1].offset if positions[0] else 0
        last = positions[-1]
        return self.text[start : self.markers[last].offset] + self.text_after(last)

    def trims(self, turn: int, content: str) -> bool:
        """Whether the text lacks white space that a message's content starts or ends with."""
        if content == content.strip() or mark_text(turn, 1) not in self.offsets:
            return False
        around = self.text_around(turn)
        return content not in around and content.strip() in around


def mark_text(message: int, slot: int) -> str:
    """Slot 0 is at the start of the content, 1 later in it, and the rest follow calls' names."""
    return f"~90417356~{message}.{slot}~"


def add_marks(message: Message, index: int, placement: str) -> Message:
    """Copy a message with marks added, inside the outer white space that templates may trim."""
    content, calls = message["content"], tool_calls(message)
    marked = dict(message)
    if calls:
        marked["tool_calls"] = [
            edit_call(call, name=call["function"]["name"] + mark_text(index, slot))
            for slot, call in enumerate(calls, 2)
        ]
    if content.strip() or not (calls or placement == "inside"):
        end = len(content.rstrip())
        start = min(end, len(content) - len(content.lstrip()))
        if placement == "inside":
            start = end = (start + end) // 2
        opening = mark_text(index, 0) if placement == "around" else ""
        parts = content[:start], opening, content[start:end], mark_text(index, 1), content[end:]
        marked["content"] = "".join(parts)
    return marked


def edit_call(call: dict[str, Any], **function: str) -> dict[str, Any]:
    return call | {"function": call["function"] | function}


def find_markers(marked_text: str) -> Iterator[Marker]:
    removed = 0
    for match in MARK.finditer(marked_text):
        yield Marker(match[0], int(match[1]), match.start() - removed)
        removed += len(match[0])


def after_mark(mark: str, text: str) -> str | None:
    _, found, rest = text.partition(mark)
    return MARK.sub("", rest) if found else None


def common_prefix(one: str, other: str) -> str:
    """The common prefix, in whole words and tags: `<think>` and `<tool_call>` share nothing."""
    if other.startswith(one):
        return one
    end = 0
    for ours, theirs in zip(_WORD_OR_TAG.finditer(one), _WORD_OR_TAG.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        end = ours.end()
    return one[:end]


def common_suffix(one: str, other: str) -> str:
    """The common suffix, in whole words and tags."""
    ours, theirs = _WORD_OR_TAG.findall(one), _WORD_OR_TAG.findall(other)
    shared: list[str] = []
    while ours and theirs and ours[-1] == theirs.pop():
        shared.append(ours.pop())
    return "".join(reversed(shared))
