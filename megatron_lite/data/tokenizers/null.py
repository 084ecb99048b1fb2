"""Megatron's NullTokenizer: the text is the token ids, separated by spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers.base import Tokenizer
from megatron_lite.errors import ConfigError, DataError


class NullTokenizer(Tokenizer):
    library = "none"

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        if not config.vocab_size:
            raise ConfigError("--tokenizer-type NullTokenizer needs --vocab-size.")
        if config.add_special_tokens:
            raise ConfigError("--add-special-tokens cannot be used with NullTokenizer.")
        self.vocab_size, eod = config.vocab_size, config.null_tokenizer_eod_id
        self.eod = self.vocab_size - 1 if eod is None else eod
        if not 0 <= self.eod < self.vocab_size:
            raise ConfigError(
                f"--null-tokenizer-eod-id {self.eod} is outside --vocab-size {self.vocab_size}; "
                f"give an id from 0 to {self.vocab_size - 1}, or a larger vocabulary."
            )

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            batch = [list(map(int, text.split())) for text in texts]
        except ValueError as error:
            raise DataError(f"NullTokenizer reads space-separated integers ({error}).") from None
        for ids in filter(None, batch):
            for extreme in (min(ids), max(ids)):
                if not 0 <= extreme < self.vocab_size:
                    raise DataError(f"id {extreme} is outside --vocab-size {self.vocab_size}.")
        return batch

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def _to_transformers(self) -> Any:
        raise ConfigError(
            "NullTokenizer has no text, so it cannot render chats or be exported; give a "
            "--tokenizer-type with a vocabulary, such as HuggingFaceTokenizer."
        )

    def _vocabulary(self) -> Mapping[str, int]:
        return {"last": self.vocab_size - 1}

    def _rules(self) -> object:
        return None

    def _fingerprint_data(self) -> object:
        return self.vocab_size
