"""The interface of every tokenizer type, with its fingerprints and its saved files.

A tokenizer keeps its files in memory, because the checkpoint that they came from may be pruned
before the next one is saved.
"""

import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers.hf_files import write_tokenizer
from megatron_lite.data.tokenizers.long_text import encode_in_windows
from megatron_lite.errors import ConfigError, DataError

# Its token ids are part of the fingerprints that checkpoints store, so it must never change.
PROBE = "It's 1999.25:  na\u00efve \ufb01sh,\tCAPITALS\n\n  x[i] += f(\u65e5\u672c) \U0001f600"


class Tokenizer(ABC):
    """Encodes and decodes text, saves itself in checkpoints, and converts to transformers."""

    library: ClassVar[str]  # the rules of two libraries cannot be compared
    vocab_size: int  # added tokens included
    eod: int
    pad: int | None = None  # None also where the pad token doubles as another special token

    def __init__(self, config: TokenizerConfig) -> None:
        self._config = config
        self._digests: dict[int, str] = {}
        self._source_files: dict[str, bytes] = {}  # of a Hugging Face folder
        self._chat_template = _read_template(config) if config.chat_template else None

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text as a pretraining document, without the end-of-document token."""

    def encode_long(self, text: str) -> NDArray[np.int32]:
        """The ids that `encode_batch` gives a text, in a small multiple of the text's memory."""
        return encode_in_windows(self._encode_array, text, self._may_join)

    def _encode_array(self, text: str) -> NDArray[np.int32]:
        return np.array(self.encode_batch([text])[0], np.int32)

    def _may_join(self, overlap: str) -> bool:
        return True

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens spelled out."""

    def ids_of(self, tokens: Sequence[str]) -> list[int]:
        """The ids of tokens that are in the vocabulary, as the added ones are."""
        vocabulary = self._vocabulary() if tokens else {}
        return [vocabulary[token] for token in tokens]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that maps text to ids, independent of the files it was read from."""
        return _digest([self.eod, self.vocabulary_digest(), self.rules_digest])

    def vocabulary_digest(self, size: int | None = None) -> str:
        """A hash of the tokens, or of those with ids below `size`."""
        size = self.vocab_size if size is None else size
        if size not in self._digests:  # a blend asks once for each of its datasets
            tokens = sorted((i, token) for token, i in self._vocabulary().items() if i < size)
            self._digests[size] = _digest(tokens)
        return self._digests[size]

    @cached_property
    def rules_digest(self) -> str:
        """A hash of the normalizer, the pre-tokenizer, and the merges or scores."""
        return _digest(self._rules())

    @property
    def short_fingerprint(self) -> str:
        """A hash of the vocabulary and of one text's ids, which release 0.1.0 checks on loading."""
        return _digest([self.eod, self._fingerprint_data()])

    @property
    def flags(self) -> str:
        """The flags that name this tokenizer, for messages."""
        config = self._config
        names = ("tokenizer_type", "vocab_file", "merge_file", "tokenizer_model", "vocab_size")
        values = {name: getattr(config, name) for name in names}
        values["eos_token"] = config.eos_token
        values["add_special_tokens"] = " ".join(config.add_special_tokens)
        if config.tokenizer_type == "TikTokenizer":
            values |= {name: value for name, value in vars(config).items() if "tiktoken" in name}
            values["tiktoken_special_tokens"] = " ".join(config.tiktoken_special_tokens)
        return " ".join(f"--{n.replace('_', '-')} {value}" for n, value in values.items() if value)

    def with_chat_template(self, template: str) -> Self:
        """This tokenizer with another template, which `huggingface` and `save` then carry."""
        changed = copy.copy(self)
        changed._chat_template = template
        return changed

    def huggingface(self) -> Any:
        """The same tokenizer as a transformers one, with the chat template and added tokens."""
        tokenizer = copy.copy(self._transformers)
        if self._chat_template is not None:
            tokenizer.chat_template = self._chat_template
        return tokenizer

    def save_huggingface(self, folder: Path) -> None:
        """Write the files that transformers loads."""
        added = self._config.add_special_tokens
        write_tokenizer(folder, self.huggingface(), self._source_files, added)

    def save(self, folder: str | Path) -> TokenizerConfig:
        """Write self-contained files, and return their config, with paths relative to `folder`."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        blank = replace(self._config, vocab_file=None, merge_file=None, tokenizer_model=None)
        config = self._write_files(folder, blank)
        if self._chat_template is None:
            return config
        (folder / "chat_template.jinja").write_bytes(self._chat_template.encode())
        return replace(config, chat_template="chat_template.jinja")

    @cached_property
    def _transformers(self) -> Any:
        tokenizer = self._to_transformers()
        tokenizer.add_tokens(list(self._config.add_special_tokens), special_tokens=True)
        return tokenizer

    @abstractmethod
    def _to_transformers(self) -> Any: ...

    @abstractmethod
    def _vocabulary(self) -> Mapping[str, int]: ...

    @abstractmethod
    def _rules(self) -> object: ...

    @abstractmethod
    def _fingerprint_data(self) -> object: ...

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        return config


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def required_flag(config: TokenizerConfig, flag: str) -> str:
    if not (value := getattr(config, flag.removeprefix("--").replace("-", "_"))):
        raise ConfigError(f"--tokenizer-type {config.tokenizer_type} needs {flag}.")
    return str(value)


def read_file(config: TokenizerConfig, flag: str, max_bytes: int | None = None) -> bytes:
    path = required_flag(config, flag)
    try:
        if max_bytes and Path(path).stat().st_size > max_bytes:
            raise ConfigError(f"{flag} {path} is over the limit of {max_bytes // 2**20} MiB.")
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read: {error.strerror}.") from None


def _read_template(config: TokenizerConfig) -> str:
    raw = read_file(config, "--chat-template")
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise DataError(f"--chat-template {config.chat_template} is not UTF-8 text.") from None
