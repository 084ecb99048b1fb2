"""The types that run on the `tokenizers` library: GPT-2's BPE, tiktoken and Hugging Face."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import tiktoken_vocabulary
from megatron_lite.data.tokenizers.base import PROBE, Tokenizer, read_file, required_flag
from megatron_lite.data.tokenizers.hf_files import (
    fetch_tokenizer,
    is_bare_file,
    read_bare_file,
    read_tokenizer,
)
from megatron_lite.errors import DataError
from megatron_lite.formats import hub

MAX_BARE_FILE_BYTES = 2**28


class _FastTokenizer(Tokenizer):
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
            self.encode_batch([PROBE]),  # shows what the post-processor adds
        ]

    def _fingerprint_data(self) -> object:
        vocabulary = self._backend.get_vocab()
        return sorted(vocabulary, key=lambda t: (vocabulary[t], t)), self.encode_batch([PROBE])[0]


class GPT2BPETokenizer(_FastTokenizer):
    EOD = "<|endoftext|>"

    def __init__(self, config: TokenizerConfig) -> None:
        from tokenizers import Tokenizer as Backend
        from tokenizers import decoders, models, pre_tokenizers

        super().__init__(config)
        self._vocab = read_file(config, "--vocab-file")
        self._merges = read_file(config, "--merge-file")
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


class TikTokenizer(_FastTokenizer):
    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        self._file = read_file(config, "--tokenizer-model", tiktoken_vocabulary.MAX_FILE_BYTES)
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


class HuggingFaceTokenizer(_FastTokenizer):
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
        name = required_flag(self._config, "--tokenizer-model")
        eos = self._config.eos_token
        if is_bare_file(name):
            content = read_file(self._config, "--tokenizer-model", MAX_BARE_FILE_BYTES)
            tokenizer, self._source_files = read_bare_file(content, name, eos)
        else:
            source = hub.find_model("--tokenizer-model", name)
            source = hub.with_listing(source, lambda warning: print(warning, file=sys.stderr))
            tokenizer, self._source_files = read_tokenizer(fetch_tokenizer(source), name, eos)
        return tokenizer

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        self.save_huggingface(folder)
        return replace(config, tokenizer_model=".", eos_token=None)  # the files now name it

    def __getstate__(self) -> dict[str, Any]:
        # Workers only encode, so spare them the seconds that importing transformers takes.
        return {name: value for name, value in vars(self).items() if name != "_transformers"}


def _without_defaults(value: Any) -> Any:
    """Drop the settings that are off, which versions of `tokenizers` spell in several ways."""
    if isinstance(value, dict):
        return {k: _without_defaults(v) for k, v in value.items() if v and k != "trim_offsets"}
    return list(map(_without_defaults, value)) if isinstance(value, list) else value
