"""What was read of a file's rows, and all that was left out or changed, for start-up to print."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

_MOST_KEYS = 200  # a file may use ids as keys; those past this many are counted together
_OTHER_KEYS = "{} more"
_REMARKS = {
    "equal": "{} pairs dropped as their sides are equal",
    "cut_equal": "{} pairs dropped as cutting made their sides equal",
    "untemplated": "{} pairs are plain text, which goes through no template",
    "plain_text": '{} rows are "text", trained on every token with no template',
    "partly_rendered": "the chat template leaves out the tool definitions or a message of {} rows",
    "reasoning_dropped": "the chat template leaves out the reasoning of {} earlier turns",
    "trimmed": "the chat template trims the white space around a message of {} rows",
    "empty_replies": "{} empty replies, which teach the model to say nothing",
    "unterminated": "{} replies end with no special token, and the format adds none",
    "control_text": "{} rows have a control token in their text, where it acts as that token",
    "undoubled": "{} messages end with the template's own terminator, which is not doubled",
    "converted": "{} rows have a fraction or a list of strings that was turned into text",
}


@dataclass(frozen=True)
class RowCounts:
    """Statistics of encoded rows, which add up over a file or a set."""

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    cut: int = 0  # truncated to the length limit
    dropped: int = 0  # left with no target within that limit
    # `_REMARKS` says what each of these counts.
    equal: int = 0
    cut_equal: int = 0
    untemplated: int = 0
    plain_text: int = 0
    partly_rendered: int = 0
    reasoning_dropped: int = 0
    trimmed: int = 0
    empty_replies: int = 0
    unterminated: int = 0
    control_text: int = 0
    undoubled: int = 0
    converted: int = 0
    outlast_a_stop: int = 0  # rows with a reply that goes on after `StopTokens.earlier_only`
    corrected: int = 0  # rows whose tokens or targets the first release found otherwise
    unread: Mapping[str, int] = field(default_factory=dict)  # by `unread_key`
    bad: int = 0
    first_bad: str = ""

    def __add__(self, other: Self) -> Self:
        theirs = vars(other)
        sums = {name: n + theirs[name] for name, n in vars(self).items() if isinstance(n, int)}
        unread = dict(self.unread)
        for key, count in other.unread.items():
            listed = key if key in unread or len(unread) < _MOST_KEYS else _OTHER_KEYS
            unread[listed] = unread.get(listed, 0) + count
        return type(self)(**sums, unread=unread, first_bad=self.first_bad or other.first_bad)

    def of_one_row(self) -> Self:
        """The sum over the conversations on one line, with each count of rows at most 1."""
        names = ("partly_rendered", "trimmed", "control_text", "outlast_a_stop", "corrected")
        capped: dict[str, Any] = {name: 1 for name in names if getattr(self, name) > 1}
        return replace(self, **capped) if capped else self

    def describe(self, limit: int) -> str:
        clauses = [
            f"{self.rows:,} rows, {self.tokens:,} tokens, {self.targets:,} targets",
            f"{self.cut:,} rows cut to {limit:,} tokens, {self.dropped:,} dropped with no target",
        ]
        for name, remark in _REMARKS.items():
            if count := getattr(self, name):
                clauses.append(_with_count(remark, count))
        if self.unread:
            keys = ", ".join(_with_count(key, count) for key, count in self.unread.items())
            clauses.append(f"keys that were not read: {keys}")
        if self.bad:
            clauses.append(f"{self.bad:,} bad rows skipped, the first being {self.first_bad}")
        return "; ".join(clauses)


def _with_count(text: str, count: int) -> str:
    before, _, after = text.rpartition("{}")  # a user's key, which comes first, may hold braces
    return f"{before}{count:,}{after}"
