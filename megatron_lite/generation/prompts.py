"""Prompts: text that is continued as it is, or a conversation that awaits its next reply."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import Message, Tools
from megatron_lite.data.sft.template import ChatTemplate, any_of
from megatron_lite.data.sft.token_spans import adds_bos
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.tokenizers.null import NullTokenizer
from megatron_lite.errors import DataError
from megatron_lite.generation.prompt_rows import PromptRow, naming_row, prompt_rows

_CHARACTERS_PER_TOKEN = 32  # far more than in any real text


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
        """Encode plain text, with any BOS that the tokenizer adds. An empty text becomes an EOD."""
        tokenizer = self._tokenizer
        try:
            ids = self._encode(text, lambda text: tokenizer.encode_batch([text])[0])
        except DataError as error:  # NullTokenizer's
            raise BadRow(str(error).removesuffix(".")) from None
        ids = ids[:-1] if self._appends_eod else ids
        return self._checked(Prompt(text, tuple(ids or [tokenizer.eod])))

    def chat(self, messages: list[Message], tools: Tools = None) -> Prompt:
        """Encode a conversation. The template writes every special token itself."""
        text, backend = self.check_template().generation_prompt(messages, tools), self._transformers
        ids = self._encode(
            text, lambda text: backend.backend_tokenizer.encode(text, add_special_tokens=False).ids
        )
        return self._checked(Prompt(text, tuple(ids or [self._tokenizer.eod]), is_chat=True))

    def row(self, row: PromptRow) -> Prompt:
        if not isinstance(row.content, str):
            return self.chat(row.content, row.tools)
        if row.is_rendered and self.has_template and adds_bos(self._transformers):
            return self.text(row.content.removeprefix(self._transformers.bos_token))
        return self.text(row.content)

    def rendered_start(self) -> re.Pattern[str] | None:
        """Matches a text that starts with a control token. None if there is no chat template."""
        if not self.has_template:
            return None
        added = self._transformers.backend_tokenizer.get_added_tokens_decoder().values()
        return re.compile(rf"\A\s*(?:{any_of(t.content for t in added if t.special).pattern})")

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
        """Whether the tokenizer appends an EOD, after which a model would start another text."""
        probes = self._tokenizer.encode_batch(["0", "1"])
        return all(ids[-1:] == [self._tokenizer.eod] for ids in probes)

    def _encode(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """`encode(text)`, but a huge text is refused after tokenizing only its start."""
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
    for where, row in prompt_rows(path, encoder.rendered_start(), say):
        with naming_row(where):
            prompts.append(encoder.row(row))
        unread.update(row.unread)
    if empty := sum(not prompt.text for prompt in prompts):
        say(f"{path}: {empty:,} of {len(prompts):,} prompts are empty, and start a new document")
    if unread:
        keys = (key.replace("{}", f"{count:,}") for key, count in unread.most_common(10))
        say(f"{path}: keys that are not read: {', '.join(keys)}")
    return prompts
