"""Encodes an SFT row as token ids and a loss mask, and counts the rows cut, dropped or skipped."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import Config, SftConfig
from megatron_lite.data.batch import NO_TARGET, Sample
from megatron_lite.data.records import parse_object
from megatron_lite.data.sft.rows import BadRow, Conversation, read_conversation
from megatron_lite.data.sft.template import (
    IDENTITY_TEMPLATE,
    ChatTemplate,
    drops_reasoning,
    plain_template,
)
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import ConfigError, DataError

TOKEN_DTYPE = np.dtype([("id", "<i4"), ("target", "?"), ("opens_segment", "?")])
TokenArray = NDArray[np.void]

_CHARACTERS_PER_TOKEN = 32  # far more than in any real text


class UnparsedRow(Protocol):
    """A file's `Record`, or an item of a user's validation set."""

    @property
    def where(self) -> str: ...

    def parse(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class RowCounts:
    """Statistics of encoded rows, which add up over a file or a set."""

    rows: int = 0
    tokens: int = 0
    targets: int = 0
    cut: int = 0  # truncated to the length limit
    dropped: int = 0  # left with no target within that limit
    partly_rendered: int = 0  # the template left out their tools or a message
    reasoning_dropped: int = 0  # target turns, not rows, whose reasoning the template drops
    bad: int = 0
    first_bad: str = ""

    def __add__(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["first_bad"] = self.first_bad or other.first_bad
        return replace(self, **sums)

    def describe(self, limit: int) -> str:
        text = (
            f"{self.rows:,} rows, {self.tokens:,} tokens, {self.targets:,} targets; "
            f"{self.cut:,} rows cut to {limit:,} tokens, {self.dropped:,} dropped with no target"
        )
        if self.partly_rendered:
            text += (
                f"; the chat template leaves out the tool definitions or a message of "
                f"{self.partly_rendered:,} rows"
            )
        if self.reasoning_dropped:
            text += (
                f"; the chat template leaves out the reasoning of {self.reasoning_dropped:,} "
                "earlier turns"
            )
        if self.bad:
            text += f"; {self.bad:,} bad rows skipped, the first being {self.first_bad}"
        return text


@dataclass(frozen=True)
class EncodedRow:
    tokens: TokenArray | None  # None for a row that is dropped or skipped
    counts: RowCounts


@dataclass(frozen=True)
class ConversationEncoder:
    """Renders, tokenizes and masks rows. It is picklable, so that workers can run it."""

    tokenizer: Any  # from transformers, with its chat template
    limit: int  # the most tokens in a row
    settings: SftConfig

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer) -> Self:
        assert isinstance(config.recipe, SftConfig)
        return cls(tokenizer.huggingface(), config.training.seq_length, config.recipe)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def prompt_format(self) -> str | None:
        return self.settings.sft_tokenizer_prompt_format

    @property
    def train_on(self) -> str:
        return "all" if self.prompt_format == "default" else self.settings.train_on

    def describe(self) -> dict[str, Any]:
        """The settings that a row's tokens depend on, besides the vocabulary, keyed by flag."""
        template = json.dumps(self.tokenizer.chat_template, sort_keys=True).encode()
        return {
            "--seq-length": self.limit,
            "--sft-tokenizer-prompt-format": self.prompt_format,
            "--train-on": self.train_on,
            "--chat-template": hashlib.sha256(template).hexdigest()[:16],
        }

    def encode(self, row: UnparsedRow) -> EncodedRow:
        """Encode a row. A bad one raises `DataError`, or is counted under --skip-bad-rows."""
        try:
            return self._encode(read_conversation(row.parse()))
        except BadRow as error:
            problem = f"{row.where}: {error}."
        except DataError as error:
            problem = str(error)
        if not self.settings.skip_bad_rows:
            raise DataError(f"{problem} To leave out such rows, give --skip-bad-rows.")
        return EncodedRow(None, RowCounts(rows=1, bad=1, first_bad=problem))

    def _encode(self, conversation: Conversation) -> EncodedRow:
        parts = _split_at_system_messages(conversation) if self.prompt_format else [conversation]
        segments = [self._encode_segment(part) for part in parts]
        whole = np.concatenate([tokens for tokens, _ in segments])
        tokens = whole[: self.limit]
        if not (targets := int(np.count_nonzero(tokens["target"]))):
            return EncodedRow(None, RowCounts(rows=1, dropped=1))
        counts = RowCounts(
            rows=1,
            tokens=len(tokens),
            targets=targets,
            cut=int(len(whole) > self.limit),
            partly_rendered=max(lost.partly_rendered for _, lost in segments),
            reasoning_dropped=sum(lost.reasoning_dropped for _, lost in segments),
        )
        return EncodedRow(tokens, counts)

    def _encode_segment(self, conversation: Conversation) -> tuple[TokenArray, RowCounts]:
        """One conversation's tokens, up to one past the limit, and what the template left out."""
        rendering = self.template.render(conversation)
        ids, offsets = self._tokenize(rendering.text)
        tokens = np.zeros(len(ids), TOKEN_DTYPE)
        if not ids:
            return tokens, RowCounts()
        starts, ends = np.array(offsets).T
        everything = self.train_on == "all"
        target = np.full(len(ids), everything)
        turns = self._span_turns(conversation)
        for start, end in self.template.spans(rendering, turns, ends.max()):
            first, last = np.searchsorted(ends, start, "right"), np.searchsorted(starts, end)
            # A token that straddles the start counts if it holds more than white space of the turn.
            if first < last and starts[first] < start:
                first += not rendering.text[start : ends[first]].strip()
            target[first:last] = not everything
        target[0] = False  # no earlier token predicts it
        tokens["id"], tokens["target"], tokens["opens_segment"][0] = ids, target, True
        replies = self._replies(conversation)
        return tokens, RowCounts(
            partly_rendered=int(self.template.leaves_out(rendering)),
            reasoning_dropped=sum(drops_reasoning(rendering, conversation, t) for t in replies),
        )

    def _span_turns(self, conversation: Conversation) -> list[int]:
        """The turns that are targets or, under --train-on all, the turns that are not."""
        if self.train_on == "all":
            return [turn for turn, weighted in enumerate(conversation.weighted) if not weighted]
        return self._replies(conversation)

    def _replies(self, conversation: Conversation) -> list[int]:
        """The assistant's messages that are targets."""
        replies = [i for i, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        chosen = replies[-1:] if self.train_on == "last-turn" else replies
        return [turn for turn in chosen if conversation.weighted[turn]]

    def _tokenize(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        # The template has already written the special tokens, BOS included.
        encode, wanted = self.tokenizer.backend_tokenizer.encode, self.limit + 1
        # Tokenize only the start of a huge row, provided that it reaches well past the limit.
        enough = 2 * wanted + 64
        encoding = encode(text[: enough * _CHARACTERS_PER_TOKEN], add_special_tokens=False)
        if len(text) > enough * _CHARACTERS_PER_TOKEN and len(encoding) < enough:
            encoding = encode(text, add_special_tokens=False)
        return encoding.ids[:wanted], encoding.offsets[:wanted]


def with_template(config: Config, tokenizer: Tokenizer) -> tuple[Tokenizer, str]:
    """Return the tokenizer with the chat template to train with, and the template's name."""
    assert isinstance(config.recipe, SftConfig)
    given = config.tokenizer.chat_template
    if config.recipe.sft_tokenizer_prompt_format == "identity":
        return tokenizer.with_chat_template(IDENTITY_TEMPLATE), "identity, which adds nothing"
    hf = tokenizer.huggingface()
    if given and hf.chat_template:
        return tokenizer.with_chat_template(_template_from_json(hf.chat_template, given)), given
    if hf.chat_template:
        return tokenizer, "the tokenizer's own"
    if given:
        raise ConfigError(f"--chat-template {given} is empty; write a Jinja template into it.")
    adds_bos = hf.bos_token is not None and hf.encode("a")[:1] == [hf.bos_token_id]
    name = "the plain default, as the tokenizer has none"
    return tokenizer.with_chat_template(plain_template(adds_bos)), name


def _template_from_json(text: str, path: str) -> str:
    """The template in a `chat_template.json` or `tokenizer_config.json`; any other text as is."""
    try:
        template = parse_object(text).get("chat_template")
    except ValueError:
        return text
    for named in template if isinstance(template, list) else ():
        if isinstance(named, dict) and named.get("name") == "default":
            template = named.get("template")
    if not (template and isinstance(template, str)):
        raise ConfigError(
            f'--chat-template {path} is JSON with no template under "chat_template"; give a Jinja '
            "file, such as the model's chat_template.jinja."
        )
    return template


def as_sample(tokens: TokenArray) -> Sample:
    """Shift targets into labels. No segment starts with a target, so no label crosses segments."""
    ids = tokens["id"].astype(np.int64)
    labels = np.append(np.where(tokens["target"], ids, NO_TARGET)[1:], NO_TARGET)
    starts = np.flatnonzero(tokens["opens_segment"])
    lengths = np.diff(starts, append=len(ids))
    positions = np.arange(len(ids)) - np.repeat(starts, lengths)
    return Sample(ids, labels, positions, tuple(lengths.tolist()))


def _split_at_system_messages(conversation: Conversation) -> Iterator[Conversation]:
    """In Megatron's files, each system message opens another conversation on the same line."""
    messages, weighted = conversation.messages, conversation.weighted
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] == "system"]
    for start, end in pairwise([*starts, len(messages)]):
        yield Conversation(messages[start:end], weighted[start:end], conversation.tools)
