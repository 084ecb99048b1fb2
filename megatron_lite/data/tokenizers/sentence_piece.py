"""Megatron's SentencePiece tokenizer types, Llama 2's among them."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers import trained
from megatron_lite.data.tokenizers.base import PROBE, Tokenizer, read_file
from megatron_lite.errors import DataError


class SentencePieceTokenizer(Tokenizer):
    library = "sentencepiece"

    def __init__(self, config: TokenizerConfig) -> None:
        from sentencepiece import SentencePieceProcessor

        super().__init__(config)
        self._model = read_file(config, "--tokenizer-model")
        self._processor = processor = SentencePieceProcessor()
        try:
            processor.LoadFromSerializedProto(self._model)
        except (RuntimeError, ValueError):
            raise DataError(
                f"--tokenizer-model {config.tokenizer_model} is not a SentencePiece model; for a "
                "tokenizer.json, give --tokenizer-type HuggingFaceTokenizer."
            ) from None
        self._is_ours = self._proto().normalizer_spec.name == trained.NORMALIZER_NAME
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
        text = b"".join(map(self._token_bytes, ids)).decode(errors="replace")
        return text.replace(trained.STAND_IN, trained.SPACE_MARK) if self._is_ours else text

    def _token_bytes(self, token: int) -> bytes:
        if token >= self.vocab_size:
            return b""
        piece: str = self._pieces[token]
        if token < len(self._processor) and self._processor.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace(trained.SPACE_MARK, " ").encode()

    def _to_transformers(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        if self._is_ours:
            return trained.to_transformers(self._proto())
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
        return self._pieces, self._processor.encode(PROBE)

    def _write_files(self, folder: Path, config: TokenizerConfig) -> TokenizerConfig:
        (folder / "tokenizer.model").write_bytes(self._model)
        return replace(config, tokenizer_model="tokenizer.model")
