"""Megatron's tokenizer types behind one interface.

Only the Hugging Face type, and `Tokenizer.huggingface`, import transformers.
"""

from collections.abc import Callable

from megatron_lite.arguments.tokenizer import HUGGING_FACE_TYPES
from megatron_lite.config import TokenizerConfig
from megatron_lite.data.tokenizers.base import Tokenizer
from megatron_lite.data.tokenizers.fast import GPT2BPETokenizer, HuggingFaceTokenizer, TikTokenizer
from megatron_lite.data.tokenizers.null import NullTokenizer
from megatron_lite.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megatron_lite.errors import ConfigError

__all__ = ["HUGGING_FACE_TYPES", "Tokenizer", "load_tokenizer"]

_TOKENIZER_TYPES: dict[str, Callable[[TokenizerConfig], Tokenizer]] = {
    "GPT2BPETokenizer": GPT2BPETokenizer,
    "GPTSentencePieceTokenizer": SentencePieceTokenizer,
    "HuggingFaceTokenizer": HuggingFaceTokenizer,
    "Llama2Tokenizer": SentencePieceTokenizer,
    "NullTokenizer": NullTokenizer,
    "SentencePieceTokenizer": SentencePieceTokenizer,
    "SFTTokenizer": HuggingFaceTokenizer,
    "TikTokenizer": TikTokenizer,
}


def load_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.tokenizer_type not in _TOKENIZER_TYPES:
        raise ConfigError(
            f"--tokenizer-type {config.tokenizer_type} is not supported; "
            f"choose from {', '.join(_TOKENIZER_TYPES)}."
        )
    return _TOKENIZER_TYPES[config.tokenizer_type](config)
