"""Megatron's tokenizer types behind one interface.

A tokenizer keeps its files in memory, because the checkpoint that they came from may be pruned
before the next one is saved. Only the Hugging Face type, and `huggingface()`, import transformers.
"""

import copy
import hashlib
import json
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import TokenizerConfig
from megatron_lite.data import tiktoken_vocabulary
from megatron_lite.data.hf_tokenizer_files import fetch_tokenizer, read_tokenizer, write_tokenizer
from megatron_lite.data.long_text import encode_in_windows
from megatron_lite.errors import ConfigError, DataError
from megatron_lite.formats import hub

HUGGING_FACE_TYPES = ("HuggingFaceTokenizer", "SFTTokenizer")

# Its token ids are part of the fingerprints that checkpoints store, so it must never change.
_PROBE = "It's 1999.25:  na\u00efve \ufb01sh,\tCAPITALS\n\n  x[i] += f(\u65e5\u672c) \U0001f600"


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


class _NullTokenizer(Tokenizer):
    """Megatron's NullTokenizer: the text is the token ids, separated by spaces."""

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


class _SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, config: TokenizerConfig) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(config)
        self._model = _read_file(config, "--tokenizer-model")
        self._processor = processor = SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(self._model)
        except (RuntimeError, ValueError):
            raise DataError(
                f"--tokenizer-model {config.tokenizer_model} is not a SentencePiece model; for a "
                "tokenizer.json, give its folder and --tokenizer-type HuggingFaceTokenizer."
            ) from None
        builtin = processor.id_to_piece(list(range(len(processor))))
        self._pieces = list(dict.fromkeys([*builtin, *config.add_special_tokens]))
        self.vocab_size, self.eod = len(self._pieces), processor.eos_id()
        if self.eod < 0:
            raise DataError(
                f"--tokenizer-model {config.tokenizer_model} has no end-of-sequence piece to end "
                "documents with; train it with an eos_id."
            )
        if processor.pad_id() not in (-1, self.eod, processor.bos_id(), processor.unk_id()):
            self.pad = processor.pad_id()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if self._config.add_special_tokens:  # SentencePiece itself would split them
            backend = self._transformers.backend_tokenizer
            return [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self._processor.encode(text) for text in texts]

    def encode_long(self, text: str) -> NDArray[np.int32]:
        trainer = self._proto().trainer_spec
        if trainer.model_type != trainer.UNIGRAM:
            return super().encode_long(text)
        # Close choices fall by the rounding of a score that is summed from the start of the text.
        if self._config.add_special_tokens or not hasattr(self._processor, "encode_as_numpy"):
            return self._encode_array(text)
        return np.asarray(self._processor.encode_as_numpy(text), np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        # SentencePiece's own decoder drops control tokens, and a leading space.
        return b"".join(map(self._token_bytes, ids)).decode(errors="replace")

    def _token_bytes(self, token: int) -> bytes:
        if token >= self.vocab_size:
            return b""
        piece: str = self._pieces[token]
        if token < len(self._processor) and self._processor.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def _to_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        with tempfile.TemporaryDirectory() as folder:
            self._write_files(Path(folder), self._config)
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        if self.pad is not None:
            tokenizer.add_special_tokens({"pad_token": self._pieces[self.pad]})
        return tokenizer

    def _vocabulary(self) -> Mapping[str, int]:
        return {piece: i for i, piece in enumerate(self._pieces)}

    def _proto(self) -> Any:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        return ModelProto.FromString(self._model)

    def _rules(self) -> object:
        model = self._proto()
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        return [
            [trainer.model_type, trainer.byte_fallback, trainer.treat_whitespace_as_suffix],
            [normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces],
            [normalizer.escape_whitespaces, normalizer.precompiled_charsmap.hex()],
            [(piece.score, piece.type) for piece in model.pieces],
        ]

    def _fingerprint_data(self) -> object:
        return self._pieces, self._processor.encode(_PROBE)

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        (folder / "tokenizer.model").write_bytes(self._model)
        return replace(config, tokenizer_model="tokenizer.model")


class _FastTokenizer(Tokenizer):
    """Base of the tokenizers that run on the `tokenizers` library."""

    library = "tokenizers"
    _backend: Any

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _may_join(self, overlap: str) -> bool:
        """Unigram breaks ties by the rounding of a whole word's score, so it needs whole words."""
        backend = self._backend
        if type(backend.model).__name__ != "Unigram":
            return True
        text = backend.normalizer.normalize_str(overlap) if backend.normalizer else overlap
        return bool(backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(text)[2:])

    def _vocabulary(self) -> Mapping[str, int]:
        return dict(self._backend.get_vocab())

    def _rules(self) -> object:
        parts = json.loads(self._backend.to_str())
        model = parts["model"]
        vocabulary, merges = model.pop("vocab"), model.pop("merges", [])
        matching = ("lstrip", "rstrip", "single_word", *["normalized"] * bool(parts["normalizer"]))
        return [
            _without_defaults([parts["normalizer"], parts["pre_tokenizer"], model]),
            [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
            # The last digit of a score can change when its JSON is read and written again.
            [round(score, 6) for _, score in vocabulary] if model["type"] == "Unigram" else [],
            [(t["id"], flag) for t in parts["added_tokens"] for flag in matching if t[flag]],
            self.encode_batch([_PROBE]),  # shows what the post-processor adds
        ]

    def _fingerprint_data(self) -> object:
        vocabulary = self._backend.get_vocab()
        return sorted(vocabulary, key=lambda t: (vocabulary[t], t)), self.encode_batch([_PROBE])[0]


class _GPT2BPETokenizer(_FastTokenizer):
    EOD = "<|endoftext|>"

    def __init__(self, config: TokenizerConfig) -> None:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        super().__init__(config)
        self._vocab = _read_file(config, "--vocab-file")
        self._merges = _read_file(config, "--merge-file")
        try:
            vocabulary = json.loads(self._vocab)
            lines = self._merges.decode("utf-8-sig").splitlines()
            pairs = [m.split() for m in lines if m.strip() and not m.startswith("#version")]
            merges = [(left, right) for left, right in pairs]
            self._backend = Backend(models.BPE(vocabulary, merges))
        except Exception as error:  # the library raises nothing narrower
            raise DataError(
                f"--vocab-file {config.vocab_file} and --merge-file {config.merge_file} are not a "
                f"vocab.json and its merges.txt: {error}"
            ) from None
        if self.EOD not in vocabulary:
            raise DataError(f"--vocab-file {config.vocab_file} has no {self.EOD} to end documents.")
        self._backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self._backend.decoder = decoders.ByteLevel()
        self._backend.add_special_tokens([self.EOD, *config.add_special_tokens])
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        self.eod = vocabulary[self.EOD]

    def _to_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        special = dict.fromkeys(["bos_token", "eos_token", "unk_token"], self.EOD)
        return PreTrainedTokenizerFast(tokenizer_object=self._backend, **special)

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        (folder / "vocab.json").write_bytes(self._vocab)
        (folder / "merges.txt").write_bytes(self._merges)
        return replace(config, vocab_file="vocab.json", merge_file="merges.txt")


class _TikTokenizer(_FastTokenizer):
    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        self._file = _read_file(config, "--tokenizer-model", tiktoken_vocabulary.MAX_FILE_BYTES)
        self._backend = tiktoken_vocabulary.build_backend(self._file, config)
        special = tiktoken_vocabulary.special_tokens(config)
        roles = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "pad": "<pad>"}
        self._roles = {f"{role}_token": token for role, token in roles.items() if token in special}
        self.vocab_size, self.eod = self._backend.get_vocab_size(), special.index("</s>")
        self.pad = special.index("<pad>") if "<pad>" in special else None

    def _to_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast(tokenizer_object=self._backend, **self._roles)

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        (folder / "tiktoken.json").write_bytes(self._file)
        return replace(config, tokenizer_model="tiktoken.json")


class _HuggingFaceTokenizer(_FastTokenizer):
    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        tokenizer = self._transformers
        self._backend = tokenizer.backend_tokenizer
        # A tokenizer.json may carry these settings, and would then cut or pad every document.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        self.eod = tokenizer.eos_token_id
        roles = tokenizer.special_tokens_map
        if roles.get("pad_token") not in [t for role, t in roles.items() if role != "pad_token"]:
            self.pad = tokenizer.pad_token_id

    def _to_transformers(self) -> Any:
        name = _required_flag(self._config, "--tokenizer-model")
        source = hub.find_model("--tokenizer-model", name)
        source = hub.with_listing(source, lambda warning: print(warning, file=sys.stderr))
        tokenizer, self._source_files = read_tokenizer(fetch_tokenizer(source), name)
        return tokenizer

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        self.save_huggingface(folder)
        return replace(config, tokenizer_model=".")

    def __getstate__(self) -> dict[str, Any]:
        # Workers only encode, so spare them the seconds that importing transformers takes.
        return {name: value for name, value in vars(self).items() if name != "_transformers"}


_TOKENIZER_TYPES: dict[str, Callable[[TokenizerConfig], Tokenizer]] = {
    "GPT2BPETokenizer": _GPT2BPETokenizer,
    "GPTSentencePieceTokenizer": _SentencePieceTokenizer,
    "HuggingFaceTokenizer": _HuggingFaceTokenizer,
    "Llama2Tokenizer": _SentencePieceTokenizer,
    "NullTokenizer": _NullTokenizer,
    "SentencePieceTokenizer": _SentencePieceTokenizer,
    "SFTTokenizer": _HuggingFaceTokenizer,
    "TikTokenizer": _TikTokenizer,
}


def load_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.tokenizer_type not in _TOKENIZER_TYPES:
        raise ConfigError(
            f"--tokenizer-type {config.tokenizer_type} is not supported; "
            f"choose from {', '.join(_TOKENIZER_TYPES)}."
        )
    return _TOKENIZER_TYPES[config.tokenizer_type](config)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _without_defaults(value: Any) -> Any:
    """Drop the settings that are off, which versions of `tokenizers` spell in several ways."""
    if isinstance(value, dict):
        return {k: _without_defaults(v) for k, v in value.items() if v and k != "trim_offsets"}
    return list(map(_without_defaults, value)) if isinstance(value, list) else value


def _required_flag(config: TokenizerConfig, flag: str) -> str:
    if not (value := getattr(config, flag.removeprefix("--").replace("-", "_"))):
        raise ConfigError(f"--tokenizer-type {config.tokenizer_type} needs {flag}.")
    return str(value)


def _read_file(config: TokenizerConfig, flag: str, max_bytes: int | None = None) -> bytes:
    path = _required_flag(config, flag)
    try:
        if max_bytes and Path(path).stat().st_size > max_bytes:
            raise ConfigError(f"{flag} {path} is over the limit of {max_bytes // 2**20} MiB.")
        return Path(path).read_bytes()
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read: {error.strerror}.") from None


def _read_template(config: TokenizerConfig) -> str:
    raw = _read_file(config, "--chat-template")
    try:
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise DataError(f"--chat-template {config.chat_template} is not UTF-8 text.") from None
