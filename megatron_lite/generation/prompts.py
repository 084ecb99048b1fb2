"""Prompts: text that is continued as it is, or a conversation that awaits its next reply."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_lite.data.readers import read_records
from megatron_lite.data.records import Record
from megatron_lite.data.sft.fields import BadRow, ValueReader, is_missing, preview
from megatron_lite.data.sft.rows import Message, Tools, read_conversation
from megatron_lite.data.sft.sandbox import RunawayTemplate
from megatron_lite.data.sft.template import ChatTemplate
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.tokenizers.null import NullTokenizer
from megatron_lite.errors import DataError

MAX_PROMPTS = 100_000  # in a file: every rank holds them all
_CHARACTERS_PER_TOKEN = 32  # far more than in any real text

_CHAT_KEYS = {"messages", "conversations", "conversation"}
_QUESTION_KEYS = {"instruction", "question", "query", "problem"}
_REPLY_KEYS = {"output", "completion", "response", "solution", "answer"}


@dataclass(frozen=True)
class Prompt:
    text: str  # after any chat template
    ids: tuple[int, ...]
    is_chat: bool = False


class PromptTooLong(BadRow):
    """A prompt leaves the model no position for a new token."""


class PromptEncoder:
    """Tokenizes prompts as training tokenizes text and chats. Its methods raise `BadRow`."""

    def __init__(self, tokenizer: Tokenizer, max_positions: int) -> None:
        self._tokenizer, self.max_positions = tokenizer, max_positions
        self._template: ChatTemplate | None = None

    def text(self, text: str) -> Prompt:
        """With any BOS that the tokenizer adds. An empty text starts after an end of document."""
        tokenizer = self._tokenizer
        try:
            ids = self._encode(text, lambda text: tokenizer.encode_batch([text])[0])
        except DataError as error:  # NullTokenizer's
            raise BadRow(str(error).removesuffix(".")) from None
        ids = ids[:-1] if self._appends_eod else ids
        return self._checked(Prompt(text, tuple(ids or [tokenizer.eod])))

    def chat(self, messages: list[Message], tools: Tools = None) -> Prompt:
        """The template writes every special token, so the tokenizer adds none."""
        text, backend = self.check_template().generation_prompt(messages, tools), self._transformers
        ids = self._encode(
            text, lambda text: backend.backend_tokenizer.encode(text, add_special_tokens=False).ids
        )
        return self._checked(Prompt(text, tuple(ids or [self._tokenizer.eod]), is_chat=True))

    @property
    def has_template(self) -> bool:
        has_text = not isinstance(self._tokenizer, NullTokenizer)
        return has_text and bool(self._transformers.chat_template)

    def check_template(self) -> ChatTemplate:
        if not self.has_template:
            raise BadRow(
                "a conversation needs a chat template, and this model's tokenizer has none; give "
                "plain text to continue, or --chat-template FILE"
            )
        self._template = self._template or ChatTemplate(self._transformers)
        return self._template

    @cached_property
    def _transformers(self) -> Any:
        return self._tokenizer.huggingface()

    @cached_property
    def _appends_eod(self) -> bool:
        """Some tokenizers end every text, after which a model would start another."""
        probes = self._tokenizer.encode_batch(["0", "1"])
        return all(ids[-1:] == [self._tokenizer.eod] for ids in probes)

    def _encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Refuses a huge text by its start alone."""
        start = text[: (self.max_positions + 64) * _CHARACTERS_PER_TOKEN]
        if start != text and len(encode(start)) > self.max_positions + 1:
            raise self._too_long(f"{len(text):,} characters")
        return encode(text)

    def _checked(self, prompt: Prompt) -> Prompt:
        if len(prompt.ids) >= self.max_positions:
            raise self._too_long(f"{len(prompt.ids):,} tokens")
        return prompt

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {size}, and the model has {self.max_positions:,} positions for the "
            f"prompt and the new text together; shorten it to under {self.max_positions:,} tokens"
        )


def read_prompts(
    path: str, tokenizer: Tokenizer, max_positions: int, say: Callable[[str], None]
) -> list[Prompt]:
    """A file's prompts: the lines of a text file, or rows in any format that fine-tuning reads."""
    encoder = PromptEncoder(tokenizer, max_positions)
    prompts: list[Prompt] = []
    unread: Counter[str] = Counter()
    for record in read_records(path):
        if len(prompts) == MAX_PROMPTS:
            raise DataError(f"{record.where}: the file has over {MAX_PROMPTS:,} prompts; split it.")
        try:
            prompt, left = _read_row(_parse(record), encoder)
        except RunawayTemplate as error:
            raise RunawayTemplate(f"{record.where}: {error}") from None
        except BadRow as error:
            raise DataError(f"{record.where}: {error}.") from None
        prompts.append(prompt)
        unread.update(left)
    if not prompts:
        raise DataError(f"{path} has no prompts; write one on each line.")
    if empty := sum(not prompt.text for prompt in prompts):
        say(f"{path}: {empty:,} of {len(prompts):,} prompts are empty, and start a new document")
    if unread:
        keys = (key.replace("{}", f"{count:,}") for key, count in unread.most_common(10))
        say(f"{path}: keys that are not read: {', '.join(keys)}")
    return prompts


def _parse(record: Record) -> dict[str, Any]:
    if isinstance(record.content, str) and not record.content.startswith("{"):
        raise BadRow(
            f'a prompt must be a JSON object, such as {{"prompt": "..."}}, and this one is '
            f"{preview(record.content)}; for a prompt on each line, end the file's name in .txt"
        )
    return record.parse()


def _read_row(row: Mapping[str, Any], encoder: PromptEncoder) -> tuple[Prompt, Mapping[str, int]]:
    """The row's prompt, and the keys that were not read."""
    if (whole := _as_conversation(row, encoder)) is not None:
        chat = read_conversation(whole)
        messages = list(chat.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not messages:
            raise BadRow("the conversation has no message to reply to")
        return encoder.chat(messages, chat.tools), chat.unread
    reader = ValueReader()
    with reader.fields(row, "row") as fields:
        if (text := fields.take("prompt", "text")) is None:
            keys = sorted(fields.unread())
            found = f"values only for {preview(keys)}" if keys else "no values"
            raise BadRow(
                'expected "prompt" or "text" to continue, or "messages" or "instruction" to reply '
                f"to, but the row has {found}"
            )
        text = reader.text(text, "the prompt")
    return encoder.text(text), reader.unread


def _as_conversation(row: Mapping[str, Any], encoder: PromptEncoder) -> dict[str, Any] | None:
    """The row as fine-tuning reads it, with a blank for a reply that it lacks. None if it is text.

    So a validation file serves as prompts, each of which is rendered as it is in training.
    """
    fields = {k.strip().lower(): v for k, v in row.items() if not is_missing(v) and v != ""}
    chosen, prompt = fields.pop("chosen", None), fields.get("prompt")
    fields.pop("rejected", None)
    if fields.keys() & _CHAT_KEYS:
        return fields
    if prompt is None and isinstance(chosen, list):
        return fields | {"messages": chosen}
    has_reply = bool(fields.keys() & _REPLY_KEYS)
    if prompt is None:
        is_chat = bool(fields.keys() & _QUESTION_KEYS) or (has_reply and "input" in fields)
    else:
        is_turn = has_reply or chosen is not None or "system" in fields
        is_chat = isinstance(prompt, list) or (is_turn and encoder.has_template)
    if not is_chat:
        return None
    return fields if has_reply else fields | {"response": " "}
