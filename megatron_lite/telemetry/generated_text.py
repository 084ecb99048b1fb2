"""Prompts and generated text as the log and HTML pages show them. Either can hold anything."""

import html
import re
from collections.abc import Mapping
from typing import Any

from megatron_lite.data.batch_text import printable

MAX_PROMPT_CHARACTERS = 400  # in the log, which shows a longer prompt's end

_ENDINGS = {
    "max_new_tokens": " (cut off at --eval-max-new-tokens)",
    "max_positions": " (cut off: the model has no more positions)",
    "not_finite": " (stopped: the model's logits are not finite)",
}
# Log parsers, ours among them, find a line's fields anywhere in it, after any launcher's prefix.
# Each of these characters would let a text pass for one of the log's own lines.
_LOG_SYNTAX = re.compile(
    r"(?<=[ \d])\||(?<=Etpt)/|(?<=loaded) (?=checkpoint)|(?<=megatron_lite) (?=\d)"
    r"|(?<=kernels):|(?<=training is done)\]|(?<=training step)\]|(?<=lm loss):"
)


def quoted(text: str) -> str:
    """The text as a Python string literal on one line, which no log parser takes for its own."""
    return _LOG_SYNTAX.sub(lambda match: f"\\x{ord(match[0]):02x}", repr(text))


def log_lines(record: Mapping[str, Any], ending: str, number: int, count: int) -> str:
    """The two lines of a `generation` record, whose text has this finish reason."""
    prompt = record["prompt"][-MAX_PROMPT_CHARACTERS:]
    return (
        f" generation {number}/{count} at step {record['iteration']}, "
        f"prompt: {'...' * (prompt != record['prompt'])}{quoted(prompt)}\n"
        f"   text: {quoted(record['text'])}{_ENDINGS.get(ending, '')}"
    )


def preformatted(text: str) -> str:
    """The text as a `<pre>` element on one line, which Markdown passes through as it is."""
    # A browser drops a newline that directly follows the tag.
    return "<pre>" + f"\n{html.escape(printable(text))}".replace("\n", "&#10;") + "</pre>"
