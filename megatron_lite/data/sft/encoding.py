"""Encodes an SFT row as token ids and a loss mask, and counts all that it drops or changes."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import Config, SftConfig
from megatron_lite.data.batch import NO_TARGET, Sample
from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.omissions import count_omissions
from megatron_lite.data.sft.rows import Conversation, is_read, read_conversation, tool_calls
from megatron_lite.data.sft.sandbox import RunawayTemplate
from megatron_lite.data.sft.stops import StopTokens
from megatron_lite.data.sft.template import ChatTemplate, Span, any_of
from megatron_lite.data.sft.token_spans import SpanTokenizer, Tokens
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.errors import DataError

TOKEN_DTYPE = np.dtype([("id", "<i4"), ("target", "?"), ("opens_segment", "?")])
TokenArray = NDArray[np.void]


class UnparsedRow(Protocol):
    """A file's `Record`, or an item of a user's validation set."""

    @property
    def where(self) -> str: ...

    def parse(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class EncodedRow:
    tokens: TokenArray | None  # None for a row that is dropped or skipped
    counts: RowCounts


@dataclass(frozen=True)
class ConversationEncoder:
    """Renders, tokenizes and masks rows. It is picklable, so that workers can run it."""

    unit: ClassVar[str] = "conversation"  # what a row is, and what it `needs`, for messages
    needs: ClassVar[str] = (
        "an assistant turn whose weight is not 0, and that starts within --seq-length"
    )
    is_read = staticmethod(is_read)

    tokenizer: Any  # from transformers, with its chat template
    limit: int  # the most tokens in a row
    settings: SftConfig
    tool_fault: str | None = None  # why the template cannot be trusted with tool calls

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer) -> Self:
        assert isinstance(config.recipe, SftConfig)
        return cls(tokenizer.huggingface(), config.training.seq_length, config.recipe)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def stops(self) -> StopTokens:
        return StopTokens.of(self.template)

    @cached_property
    def _tokens(self) -> SpanTokenizer:
        return SpanTokenizer(self.tokenizer, self.limit + 1)  # one more shows that a row is cut

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        return any_of([*(token.content for token in added if token.special), *self.stops.tokens])

    @property
    def prompt_format(self) -> str | None:
        return self.settings.sft_tokenizer_prompt_format

    @property
    def _is_identity(self) -> bool:
        return self.prompt_format == "identity"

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
            return self.encode_fields(row.parse())
        except RunawayTemplate as error:
            raise RunawayTemplate(f"{row.where}: {error}") from None
        except BadRow as error:
            problem = f"{row.where}: {error}."
        except DataError as error:
            problem = str(error)
        if not self.settings.skip_bad_rows:
            raise DataError(f"{problem} To leave out such rows, give --skip-bad-rows.")
        return EncodedRow(None, RowCounts(rows=1, bad=1, first_bad=problem))

    def encode_fields(self, row: Mapping[str, Any]) -> EncodedRow:
        return self.encode_conversation(read_conversation(row))

    def encode_conversation(self, conversation: Conversation) -> EncodedRow:
        """Raises `BadRow` if the template cannot render it."""
        if self.tool_fault and any(map(tool_calls, conversation.messages)):
            raise BadRow(self.tool_fault)
        if conversation.is_plain_text:
            segments = [self._encode_plain_text(conversation)]
        elif self.prompt_format:
            segments = list(map(self._encode_chat, _split_at_system_messages(conversation)))
        else:
            segments = [self._encode_chat(conversation)]
        whole = np.concatenate([tokens for tokens, _ in segments])
        tokens = whole[: self.limit]
        read = RowCounts(rows=1, unread=conversation.unread, converted=int(conversation.converted))
        if not (targets := int(np.count_nonzero(tokens["target"]))):
            return EncodedRow(None, replace(read, dropped=1))
        counts = replace(
            sum((counts for _, counts in segments), read).of_one_row(),
            tokens=len(tokens),
            targets=targets,
            cut=int(len(whole) > self.limit),
        )
        return EncodedRow(tokens, counts)

    def _encode_plain_text(self, conversation: Conversation) -> tuple[TokenArray, RowCounts]:
        """A document, as in pretraining. It may be a chat that is already rendered."""
        text, bos = conversation.messages[0]["content"], self._tokens.bos
        is_trained = conversation.weighted[0] and bool(text.strip())
        ending = "" if self.stops.ends(text.rstrip()) else self.stops.eos
        tokens = self._tokens.tokenize(bos + text.removeprefix(bos) + ending)
        counts = RowCounts(plain_text=1, control_text=int(self._has_control_text(conversation)))
        return token_array(tokens, np.full(len(tokens.ids), is_trained)), counts

    def _encode_chat(self, given: Conversation) -> tuple[TokenArray, RowCounts]:
        """One conversation's tokens, up to one past the limit, and what was left out or changed."""
        conversation, rendering = given, self.template.render(given)
        if not self._is_identity:
            conversation = self.stops.undouble(given, rendering)
            rendering = rendering if conversation == given else self.template.render(conversation)
        text, replies = rendering.text, self._replies(conversation)
        tokens = self._tokens.tokenize(text)
        if not tokens.ids:
            return np.zeros(0, TOKEN_DTYPE), RowCounts()
        turns = self._span_turns(conversation)
        spans = list(self.template.spans(rendering, turns, tokens.ends.max()))
        if not self._is_identity:
            text, spans = self.stops.close(rendering, conversation, spans, replies)
            tokens = tokens if text == rendering.text else self._tokens.tokenize(text)
        merged = [span for span in spans if _merges_with_header(tokens, conversation, span)]
        if cuts := [span.start for span in merged if self._prompt_ends_at(tokens, span)]:
            tokens = self._tokens.tokenize(text, cuts)

        target = np.full(len(tokens.ids), self.train_on == "all")
        for span in spans:
            first, last = tokens.covering(span.start, span.end)
            first += tokens.straddles(first, span.start) and span not in merged
            target[first:last] = conversation.weighted[span.turn]

        trained = [text[s.start : s.end] for s in spans if s.ends_turn and s.turn in replies]
        undoubled = sum(a != b for a, b in zip(given.messages, conversation.messages, strict=True))
        has_control_text = self._has_control_text(given)
        indented = any(text[span.start].isspace() for span in merged)
        return token_array(tokens, target), replace(
            count_omissions(self.template, rendering, conversation, replies),
            undoubled=undoubled,
            unterminated=sum(not self._ends_with_token(r) for r in trained if self._is_identity),
            control_text=int(has_control_text),
            outlast_a_stop=int(
                not has_control_text and any(map(self.stops.is_outlasted_by, trained))
            ),
            corrected=int(bool(cuts or undoubled) or indented or any(s.corrected for s in spans)),
        )

    def _prompt_ends_at(self, tokens: Tokens, span: Span) -> bool:
        """Whether no token may cross a span's start: generation tokenizes its prompt alone."""
        if self.train_on == "all":
            return False
        first, _ = tokens.covering(span.start, span.end)
        is_tag = self.template.added_token.match(tokens.text, tokens.starts[first])
        return self.template.prompt_ends_at_span or bool(is_tag)

    def _ends_with_token(self, reply: str) -> bool:
        return any(match.end() == len(reply) for match in self._control_token.finditer(reply))

    def _has_control_text(self, conversation: Conversation) -> bool:
        if self._is_identity:  # there the rows hold the control tokens by design
            return False
        values = (value for message in conversation.messages for value in message.values())
        return any(self._control_token.search(str(v)) for v in (*values, conversation.tools))

    def _span_turns(self, conversation: Conversation) -> list[int]:
        """The turns that are targets or, under --train-on all, that are not or may need a stop."""
        if self.train_on != "all":
            return self._replies(conversation)
        silent = [turn for turn, weighted in enumerate(conversation.weighted) if not weighted]
        needs_replies = self.stops.are_added or self.stops.earlier_only
        return sorted(silent + self._replies(conversation)) if needs_replies else silent

    def _replies(self, conversation: Conversation) -> list[int]:
        """The assistant's messages that are targets."""
        replies = [i for i, m in enumerate(conversation.messages) if m["role"] == "assistant"]
        chosen = replies[-1:] if self.train_on == "last-turn" else replies
        return [turn for turn in chosen if conversation.weighted[turn]]


def _merges_with_header(tokens: Tokens, conversation: Conversation, span: Span) -> bool:
    """Whether a token starts before a span, and holds more of it than the template's spacing."""
    first, _ = tokens.covering(span.start, span.end)
    if not tokens.straddles(first, span.start):
        return False
    content = conversation.messages[span.turn]["content"][:16]
    held = tokens.text[span.start : tokens.ends[first]]
    return bool(held.strip() or (content and tokens.text.startswith(content, span.start)))


def token_array(tokens: Tokens, target: NDArray[np.bool_]) -> TokenArray:
    array = np.zeros(len(tokens.ids), TOKEN_DTYPE)
    array["id"], array["target"] = tokens.ids, target
    array["target"][:1] = False  # no earlier token predicts it
    array["opens_segment"][:1] = True
    return array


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
